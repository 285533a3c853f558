"""A cluster of the last release is upgraded to this checkout, and everything in it goes on."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import BUSYBOX, MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.installing import PACKAGED, as_alice
from tests.harness.lab import ROOT, Lab
from tests.harness.waiting import eventually

RELEASE = "9c25e0d6342cd87b27cb688bc8387f364586a046"
IMPORTED = "only-imported:1"
POOL = "old-pool"
TEMPLATE_VALUES = """
    pod_folder step agent launcher mpi prologue scratch parent site_apptainer apptainer apptainer_environment cni
    machine library_path job.name job.flags job.time job.time_is_fixed job.deadline job.grace job.tasks job.nodes
    job.gpus job.gpu_count job.millicores job.pool_memory job.own_flags job.annotations job.warnings
"""
TEMPLATE = "\n".join(
    [
        "#!/bin/bash",
        *(f": {{{{ {value} }}}}" for value in TEMPLATE_VALUES.split()),
        "echo {{ agent }} >{{ pod_folder }}/agent-command",
        '{% include "job.sh.j2" %}\n',
    ]
)
OBJECTS = """
apiVersion: v1
kind: Secret
metadata: {name: secret}
stringData: {word: sesame}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Service
metadata: {name: running}
spec: {selector: {app: running}, ports: [{port: 8080}]}
"""
SERVE = "mkdir /tmp/www; hostname >/tmp/www/index.html; httpd -p 8080 -h /tmp/www"
UNTIL_CUE = "until [ -e /tmp/cue ]; do sleep 1; done"
OLD_AND_RUNNING = "running", "silent", "pooled"


@pytest.fixture(scope="module")
def folder(module_make: Factory, lab: Lab) -> Path:
    """Has the release in release/, installed into home/ by its own launcher, and the working tree in source/."""
    folder = lab.shared_folder(f"upgrade-{os.getpid()}")
    module_make.callback(shutil.rmtree, folder)
    for name in ("release", "source"):
        (folder / name).mkdir()
    archive = subprocess.run(["git", "-c", f"safe.directory={ROOT}", "archive", RELEASE], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's whole history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder / "release"], input=archive.stdout, check=True)
    subprocess.run(["cp", "-a", *PACKAGED, "requirements-dev.txt", folder / "source"], cwd=ROOT, check=True)
    subprocess.run(["chown", "-R", "alice:", folder], check=True)
    install(folder, "release")
    shutil.copy(folder / "home/bin/hpk", folder / "release-command")
    return folder


@pytest.fixture
def old(folder: Path, lab: Lab) -> Iterator[Cluster]:
    """A cluster of the release with one of everything. The tests share a home, since an install takes long."""
    home = folder / "home"
    shutil.copy(folder / "release-command", home / "bin/hpk")
    cluster = Cluster(lab, home=home, env={"PATH": f"{home}/bin:{lab.out('printenv', 'PATH')}"})
    try:
        cluster.put("site.sh.j2", TEMPLATE)
        cluster.hpk("up", *flags(cluster))
        populate(cluster)
        yield cluster
    finally:
        cluster.hpk("delete", "--yes", check=False)
        shutil.rmtree(home / "images", ignore_errors=True)


def install(folder: Path, source: str) -> str:
    """The lab has no network, so the launcher installs from outside it."""
    pins = folder / source / "requirements-dev.txt"
    return as_alice(folder, f"{source}/launch --install", HPK_HOME=folder / "home", PIP_CONSTRAINT=pins)


def flags(cluster: Cluster) -> list[str]:
    return set_flags({**MIRROR, "runtime.template": str(cluster.home / "site.sh.j2"), "pools.idle": "1h"})


def pod(name: str, script: str, job_flags: str = "", image: str = BUSYBOX) -> dict:
    """Has the Secret and the claim. It runs in the pool, unless it has flags for a job of its own."""
    annotations = {"slurm-job.hpk.io/flags": job_flags} if job_flags else {"slurm-job.hpk.io/pool": POOL}
    volumes = [
        {"name": "secret", "secret": {"secretName": "secret"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
    ]
    manifest = pod_manifest(name, script, annotations, volumes=volumes)
    mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
    manifest["spec"]["containers"][0] |= {"image": image, "volumeMounts": mounts}
    return manifest


def populate(cluster: Cluster) -> None:
    cluster.hpk("image", "import", cluster.lab.images / "parity_layers_1.tar", IMPORTED)
    cluster.hpk("pool", "start", f"--name={POOL}", "--cpus-per-task=2", "--mem=1G")
    cluster.apply(
        OBJECTS,
        pod("finished", "echo kept >/data/file; echo finished", "--nodelist=n1"),
        pod("running", f"{SERVE}; echo before; {UNTIL_CUE}; echo after", "--nodelist=n1"),
        # This one opens no socket before the upgrade, so its agent has yet to import what handles one.
        pod("silent", f"echo before; {UNTIL_CUE}; echo after", "--nodelist=n1"),
        pod("pooled", f"{SERVE}; echo before; {UNTIL_CUE}; echo after"),
        pod("queued", "cat /secret/word", "--begin=now+1hour"),
    )
    cluster.wait_phase("finished", "Succeeded")
    for name in OLD_AND_RUNNING:
        cluster.wait_ready(name)
    cluster.job_id("queued")


def identities(cluster: Cluster) -> dict[str, tuple]:
    """What would differ if a pod had been started again."""
    found = {"queued": (cluster.job_id("queued"),)}
    for name in OLD_AND_RUNNING:
        status = cluster.wait_ready(name)["status"]
        container = status["containerStatuses"][0]
        found[name] = cluster.job_id(name), status["podIP"], container["restartCount"], container["state"]
    return found


def files_of(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*") if "__pycache__" not in path.parts}


def version_of(cluster: Cluster, name: str) -> str:
    """The folder of the home whose Python runs the pod's agent, as the site's template recorded it."""
    command = cluster.state / "pods" / cluster.pod(name)["metadata"]["uid"] / "agent-command"
    return Path(command.read_text().split()[0]).relative_to(cluster.home).parts[0]


def assert_reaches(cluster: Cluster, client: str, server: str, host: str = "") -> None:
    url = f"http://{host or cluster.pod(server)['status']['podIP']}:8080"
    eventually(lambda: cluster.exec(client, f"timeout 20 wget -qO- {url}") == server, what=f"{client} to get {url}")


def assert_everything_goes_on(cluster: Cluster, before: dict[str, tuple]) -> None:
    assert identities(cluster) == before
    cluster.run("timeout", 60, "scontrol", "update", f"JobId={cluster.job_id('queued')}", "StartTime=now")
    cluster.apply(
        pod("near", f"{SERVE}; {UNTIL_CUE}", "--nodelist=n1"),
        pod("far", f"{SERVE}; {UNTIL_CUE}", "--nodelist=n2"),
        pod("new-pooled", "cat /secret/word /data/file", image=IMPORTED),
    )
    assert cluster.pod("finished")["status"]["phase"] == "Succeeded"
    assert cluster.logs("finished") == "finished\n"

    cluster.wait_phase("new-pooled", "Succeeded")
    assert cluster.logs("new-pooled") == "sesamekept\n"
    assert cluster.job_id("new-pooled").split(".")[0] == cluster.job_id("pooled").split(".")[0]

    cluster.wait_ready("near"), cluster.wait_ready("far")
    assert_reaches(cluster, "silent", "far")
    cluster.exec("silent", f"({SERVE}) </dev/null >/dev/null 2>&1")
    for new in ("near", "far"):
        assert_reaches(cluster, new, "running", host="running")
        for name in OLD_AND_RUNNING:
            assert_reaches(cluster, name, new)
            assert_reaches(cluster, new, name)

    cluster.wait_phase("queued", "Succeeded")
    assert cluster.logs("queued") == "sesame"
    assert [version_of(cluster, name) for name in ("queued", "far", "new-pooled")] == ["venv", "versions", "versions"]

    assert identities(cluster) == before
    for name in OLD_AND_RUNNING:
        assert cluster.exec(name, "cat /secret/word /data/file") == "sesamekept"
        cluster.exec(name, "touch /tmp/cue", check=False)
    for name in OLD_AND_RUNNING:
        cluster.wait_phase(name, "Succeeded")
        assert cluster.logs(name) == "before\nafter\n"


def test_launch_while_the_cluster_runs(folder: Path, old: Cluster) -> None:
    before, release = identities(old), files_of(old.home / "venv")
    install(folder, "source")
    versions = files_of(old.home / "versions")
    old.run(folder / "source/launch", *flags(old))
    assert files_of(old.home / "venv") == release
    assert files_of(old.home / "versions") == versions, "the same source was installed twice"

    # `hpk up` leaves a running control plane alone, so the release's serves the new command until it is restarted.
    old.apply(pod("meanwhile", "echo meanwhile"))
    old.wait_phase("meanwhile", "Succeeded")
    assert old.logs("meanwhile") == "meanwhile\n"
    assert old.exec("running", "echo alive") == "alive"
    assert POOL in old.hpk("pool", "list").stdout

    old.down("--keep-running")
    old.hpk("up", *flags(old))
    assert_everything_goes_on(old, before)


def test_down_keep_running_and_then_launch(folder: Path, old: Cluster) -> None:
    before = identities(old)
    old.down("--keep-running")
    install(folder, "source")
    old.run(folder / "source/launch", *flags(old))
    assert_everything_goes_on(old, before)
