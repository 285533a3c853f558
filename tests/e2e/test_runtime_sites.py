"""Sites that allow less. One cluster serves all the tests, each of which takes something more from its nodes."""

from pathlib import Path

import pytest

from tests.harness import site_apptainer
from tests.harness.cluster import BUSYBOX, on, pod_manifest
from tests.harness.lab import CHECKOUT
from tests.harness.waiting import eventually
from tests.images import tiny

# The kernel does not take an overlay as the upper layer of another, just as it does not take NFS.
UNFIT_SCRATCH = """mkdir /run/l /run/u /run/w /run/scratch; chmod 1777 /run/u
mount -t overlay -o lowerdir=/run/l,upperdir=/run/u,workdir=/run/w unfit /run/scratch"""
PROJECT_GROUP = "cp /etc/group /run/group; echo project:x:4321:alice >>/run/group; mount --bind /run/group /etc/group"
PROJECT = "mkdir -p /run/storage; install -d -g 4321 -m 2770 /run/storage/project; ln -s storage/project /run/project"
ROOT_KIND = "echo x >/etc/new; rm /bin/vi; awk '$2 == \"/\" {print $3}' /proc/mounts"
SETTINGS = {
    "runtime.prologue": f"export PATH=$PATH:{site_apptainer.APPTAINER.rpartition('/')[0]} PYTHONHOME=/nowhere",
    "runtime.apptainer": "apptainer",
    "runtime.scratch": "/run/scratch/$USER/with space, and: marks",
}


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab()
    site_apptainer.install(lab, then='ln -s "$tools/bin/squashfuse_ll" "$prefix/libexec/apptainer/bin"')
    for node in ("login", "n1", "n2"):
        lab.sh(f"{PROJECT_GROUP}; {PROJECT}", node=node, user="root")
    lab.sh(UNFIT_SCRATCH, node="n1", user="root")
    lab.sh("mkdir -m 1777 /run/scratch; chmod 600 /dev/fuse", node="n2", user="root")
    return module_make.cluster(SETTINGS, lab=lab)


def outputs(site, **pods):
    site.apply(*(pod_manifest(name, ROOT_KIND, on(node)) for name, node in pods.items()))
    return [site.wait_phase(name, "Succeeded") and site.logs(name).strip() for name in pods]


def test_project_storage_is_open_through_a_supplementary_group(site):
    mounts = [{"name": "v", "mountPath": "/v", "subPath": "mine"}]
    writer = {"image": BUSYBOX, "volumeMounts": mounts}
    containers = [
        writer | {"name": f"u{uid}", "command": ["touch", f"/v/{uid}"], "securityContext": {"runAsUser": uid}}
        for uid in (0, 5)
    ]
    volumes = [{"name": "v", "hostPath": {"path": "/run/project", "type": "Directory"}}]
    site.apply(pod_manifest("project", "", on("n2"), containers=containers, volumes=volumes))
    site.wait_phase("project", "Succeeded")
    assert site.lab.sh("cd /run/project/mine; stat -c '%n %U %G' *", node="n2") == "0 alice project\n5 alice project"


def test_roots_fall_back_without_the_kernels_overlay_or_fuse(site):
    assert outputs(site, fuse="n1", unpacked="n2") == ["fuse.fuse-overlayfs", "overlay"]
    site.lab.sh("chmod 600 /dev/fuse", node="n1", user="root")
    assert outputs(site, copied="n1") == ["overlay"]


def check_a_large_image(site, name):
    """n2's scratch folder is on a tmpfs."""
    busybox = tiny.file("bin/sh", Path("/bin/busybox").read_bytes(), mode=0o755)
    layer = tiny.tar(tiny.folder("tmp", 0o1777), busybox, tiny.file("large", bytes(130 << 20)))
    site.hpk("image", "import", site.put("large.tar", tiny.Tiny(layer).docker_archive(["large:1"])))
    pod = pod_manifest(name, "echo >/new; echo $PWD $(wc -c </large) >/tmp/said; sleep 3600", on("n2"))
    pod["spec"]["containers"][0] |= {"image": "large:1", "workingDir": "/not/there"}
    site.apply(pod)
    site.wait_ready(name)
    assert eventually(lambda: site.exec(name, "cat /tmp/said")) == f"/not/there {130 << 20}"
    assert int(site.lab.sh("du -sm /run/scratch", node="n2", user="root").split()[0]) < 20
    site.kubectl("delete", "pod", name)


def test_without_fuse_a_large_image_is_not_unpacked_into_memory(site):
    check_a_large_image(site, "elsewhere")


def test_without_user_namespaces_the_sites_apptainer_runs_pods(site):
    for node in ("n1", "n2"):
        site.lab.sh("chmod 666 /dev/fuse", node=node, user="root")
        site.lab.run("python", CHECKOUT / "tests/e2e/runtime/no_user_namespaces.py", node=node, user="root")
    assert site.run("srun", "unshare", "-U", "true", check=False).returncode
    mounts = [{"name": "v", "mountPath": "/v"}]
    first = {"name": "first", "image": BUSYBOX, "command": ["sh", "-c", "hostname >/v/name"], "volumeMounts": mounts}
    script = 'echo $(readlink /proc/1/exe) $(cat /v/name) "$A" $PWD; echo written >/root/file; sleep 3600'
    pod = pod_manifest("plain", script, on("n2"), initContainers=[first], volumes=[{"name": "v", "emptyDir": {}}])
    pod["spec"]["containers"][0] |= {
        "volumeMounts": mounts,
        "env": [{"name": "A", "value": "$b"}],
        "workingDir": "/new",
    }
    ranks = "touch /new /tmp/new; echo $SLURM_PROCID $(hostname)"
    site.apply(pod, pod_manifest("ranks", ranks, on("n[1-2]", "--nodes=2 --ntasks=2")))
    site.wait_ready("plain")
    assert eventually(lambda: site.exec("plain", "cat /root/file")) == "written"
    assert site.logs("plain") == "/bin/busybox plain $b /new\n"
    site.wait_phase("ranks", "Succeeded")
    assert sorted(site.logs("ranks").splitlines()) == ["0 n1", "1 n2"]

    listing = site.lab.out("ps", "-u", "alice", "-ww", "-o", "pid=,args=", node="n2").splitlines()
    site.run("kill", "-KILL", *(line.split()[0] for line in listing if "hpk.agent.main" in line), node="n2")
    site.wait_phase("plain", "Failed")
    left = "ps -u alice -o args= || true; find /run/scratch /dev/shm -name 'hpk-pod.*'"
    for node in ("n1", "n2"):
        eventually(lambda node=node: not site.lab.sh(left, node=node, user="root"))


def test_without_user_namespaces_a_large_image_is_not_unpacked_into_memory(site):
    """It follows the test above, which has closed the user namespaces."""
    check_a_large_image(site, "mounted")
