"""A cluster of the last release is upgraded to this checkout, and everything in it goes on."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import BUSYBOX, MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.installing import install, prepare_upgrade
from tests.harness.lab import Lab
from tests.harness.waiting import eventually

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
    prepare_upgrade(folder)
    install(folder, "release")
    shutil.copy(folder / "home/bin/hpk", folder / "release-command")
    subprocess.run(["cp", "-al", folder / "home/venv", folder / "release-venv"], check=True)
    return folder


@pytest.fixture
def old(folder: Path, lab: Lab) -> Iterator[Cluster]:
    """A cluster of the release with one of everything. The tests share a home, since an install takes long."""
    cluster = release_home(folder, lab)
    try:
        cluster.put("site.sh.j2", TEMPLATE)
        cluster.hpk("up", *flags(cluster))
        populate(cluster)
        yield cluster
    finally:
        cluster.hpk("delete", "--yes", check=False)
        shutil.rmtree(cluster.home / "images", ignore_errors=True)


def release_home(folder: Path, lab: Lab) -> Cluster:
    """Undoes the last test's upgrade."""
    home = folder / "home"
    shutil.copy(folder / "release-command", home / "bin/hpk")
    if not (home / "venv").exists():
        subprocess.run(["cp", "-a", folder / "release-venv", home / "venv"], check=True)
    (home / "config.yaml").unlink(missing_ok=True)
    return Cluster(lab, home=home, env={"PATH": f"{home}/bin:{lab.out('printenv', 'PATH')}"})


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
    versions = files_of(*old.home.glob("versions/[!.]*"))

    # The release's control plane serves the new command until `hpk up` restarts it.
    old.apply(pod("meanwhile", "echo meanwhile"))
    old.wait_phase("meanwhile", "Succeeded")
    assert old.logs("meanwhile") == "meanwhile\n"
    assert old.exec("running", "echo alive") == "alive"
    assert POOL in old.hpk("pool", "list").stdout

    old.run(folder / "source/launch", *flags(old))
    assert files_of(old.home / "venv") == release
    assert files_of(*old.home.glob("versions/[!.]*")) == versions, "the same source was installed twice"
    assert_everything_goes_on(old, before)

    # With the last of its jobs, the release goes. A control plane of this version is left alone.
    kubelet = old.status()["components"]["kubelet"]["pid"]
    eventually(lambda: old.hpk("up") and not (old.home / "venv").exists(), what="the release to be removed")
    assert old.status()["components"]["kubelet"]["pid"] == kubelet


def test_down_keep_running_and_then_launch(folder: Path, old: Cluster) -> None:
    before = identities(old)
    old.down("--keep-running")
    install(folder, "source")
    old.run(folder / "source/launch", *flags(old))
    assert_everything_goes_on(old, before)


@pytest.fixture
def small(folder: Path, lab: Lab) -> Iterator[Cluster]:
    """A home of the release that has yet to be started."""
    cluster = release_home(folder, lab)
    yield cluster
    cluster.hpk("delete", "--yes", check=False)


@pytest.mark.slow
def test_launch_while_the_control_plane_is_a_job(folder: Path, small: Cluster) -> None:
    small.up({}, "--as-job", "--cpus-per-task=1", "--mem=1G")
    small.apply(pod_manifest("running", f"{UNTIL_CUE}; echo after"))
    small.wait_ready("running")
    job = small.status()["job"]
    install(folder, "source")
    small.hpk("up")
    assert small.status()["job"] not in ("", job)
    assert (small.home / "venv").exists()
    small.exec("running", "touch /tmp/cue", check=False)
    small.wait_phase("running", "Succeeded")
    eventually(lambda: not (small.home / "venv").exists(), 240, "the release to be removed, with no command run")


@pytest.mark.slow
def test_a_home_of_the_release_is_copied_and_the_copy_is_moved(folder: Path, small: Cluster, make: Factory) -> None:
    small.up()
    small.apply(OBJECTS, pod("first", "echo kept >/data/file", "--nodelist=n1"))
    small.wait_phase("first", "Succeeded")
    small.down()
    install(folder, "source")
    copy, home = Cluster(small.lab, home=folder / "copy"), folder / "moved home"
    small.run("cp", "-a", small.home, copy.home)
    assert "is a copy of" in copy.run(copy.home / "bin/hpk", "up").stderr
    copy.run(copy.home / "bin/hpk", "down")
    small.run("mv", copy.home, home)
    moved = make.cluster(home=home, env={"PATH": f"{home}/bin:{small.lab.out('printenv', 'PATH')}"})
    moved.apply(pod("second", "cat /data/file; echo changed >/data/file", "--nodelist=n1"))
    moved.wait_phase("second", "Succeeded")
    assert moved.logs("second") == "kept\n"
    assert str(home / "versions") in next(moved.state.glob("owners/*/duties.json")).read_text()
    moved.hpk("delete", "--yes")
    assert next(small.state.glob("volumes/pvc-*/file")).read_text() == "kept\n"
