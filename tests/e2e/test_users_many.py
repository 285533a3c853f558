"""Pods with many users, in a lab where alice has a subuid range and bob has none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.lab import CHECKOUT, ROOT
from tests.harness.waiting import eventually

CASES = "tests/parity/cases-subuid"
NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in (ROOT / CASES).glob("*/*.sh"))
USERS = "slurm-job.hpk.io/users"
CLAIM = """
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
"""


@pytest.fixture(scope="module")
def site(module_make):
    return module_make.lab(nodes=1, rules="subuid")


@pytest.fixture(scope="module")
def many(module_make, site):
    """A strict umask must not close hpk's own files to the pods' other users."""
    return module_make.cluster({"runtime.users": "many", "runtime.prologue": "umask 077"}, lab=site)


@pytest.fixture(scope="module")
def results(many):
    def run(name):
        command = CHECKOUT / "tests/parity/run", "--timeout=450", "--cases", CHECKOUT / CASES, name
        return many.run(*command, env={"PARITY_WAIT": 150}, check=False, timeout=580)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(NAMES, pool.map(run, NAMES), strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_parity(results, name):
    assert results[name].returncode == 0, results[name].stdout + results[name].stderr


def test_what_other_users_made_is_removed_from_claims_and_scratch(many, site):
    script = """
        cat /etc/hosts /etc/resolv.conf /etc/hostname /var/run/secrets/kubernetes.io/serviceaccount/token >/dev/stdout
        for folder in /data /scratch /tmp; do mkdir -m 700 $folder/own; touch $folder/own/file; done
    """
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("data", "scratch")]
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "scratch", "emptyDir": {}}]
    main = {"name": "main", "image": BUSYBOX, "command": ["sh", "-ec", script], "volumeMounts": mounts}
    many.apply(CLAIM, pod_manifest("writer", containers=[main], volumes=volumes, securityContext={"runAsUser": 1000}))
    many.wait_phase("writer", "Succeeded")
    folder = site.outside(many.get("pv", many.get("pvc", "data")["spec"]["volumeName"])["spec"]["hostPath"]["path"])
    assert (folder / "own/file").stat().st_uid == 100999
    many.kubectl("delete", "pod/writer", "pvc/data")
    eventually(lambda: not folder.exists())
    eventually(lambda: "hpk-pod" not in site.out("ls", "/tmp", node="n1"))


def test_a_pod_can_ask_for_one_user_and_an_id_beyond_the_range_is_named(many):
    context = {"runAsUser": 1000660000}
    many.apply(
        pod_manifest("one", "stat -c %u /etc/passwd", {USERS: " One"}, securityContext=context),
        pod_manifest("beyond", securityContext=context),
    )
    many.wait_phase("one", "Succeeded")
    assert many.logs("one") == "1000660000\n"
    many.wait_for("beyond", lambda pod: "beyond your subuid range, which gives 0 to 65536" in str(pod["status"]))
    many.kubectl("delete", "pod/beyond")


def test_an_image_that_was_stored_without_owners_belongs_to_the_containers_user(many, site):
    """The last release wrote the same file, less the table of owners at its end."""
    many.hpk("image", "pull", "parity/nonroot:1")
    images = many.home / "images/files"
    site.sh(f"rm -f {images}/*-with-owners.sif; for file in {images}/*.sif; do echo >>$file; done")
    main = {"name": "main", "image": "parity/nonroot:1", "command": ["sh", "-ec", "echo >>/home/app/note; id -u"]}
    many.apply(pod_manifest("old", containers=[main]))
    many.wait_phase("old", "Succeeded")
    assert many.logs("old") == "1000\n"


@pytest.mark.slow
def test_doctor_says_who_may_have_many_users_and_a_pod_says_why_it_cannot(module_make, many, site):
    assert "allowed by your subuid range" in many.hpk("doctor", timeout=400).stdout
    bob = module_make.cluster(lab=site, user="bob")
    assert "bob has no range in /etc/subuid" in bob.hpk("doctor", timeout=400).stdout
    bob.kubectl("annotate", "namespace", bob.namespace, f"{USERS}=many")
    bob.apply(pod_manifest("refused"))
    assert "bob has no range in /etc/subuid" in bob.wait_phase("refused", "Failed")["status"]["message"]
