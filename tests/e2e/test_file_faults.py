"""The shared filesystem lags, fills up, or leaves a file cut short."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.cut import unreachable
from tests.harness.factory import Factory
from tests.harness.lab import Lab
from tests.harness.waiting import eventually

NODES = "login", "n1", "n2"
SMALL, SMALL_FOR_ETCD = Path("/mnt"), Path("/srv")
LAG = 4
ON_CUE = "until [ -e /tmp/cue ]; do sleep 0.2; done"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Lab:
    """A lab in which all nodes have the same small filesystem at SMALL."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m,mode=777", "small", disk], check=True)
        try:
            lab = module_make.lab("SchedulerParameters=batch_sched_delay=0")
            for node in NODES:
                lab.run("mount", "--bind", disk, SMALL, user="root", node=node)
        finally:
            subprocess.run(["umount", disk], check=True)
    return lab


@pytest.fixture(scope="module")
def small(module_make: Factory, site: Lab) -> Cluster:
    """etcd has a small filesystem of its own, so that the two can fill up separately."""
    site.run("mount", "-t", "tmpfs", "-o", "size=300m,mode=777", "small", SMALL_FOR_ETCD, user="root")
    cluster = module_make.cluster(lab=site, home=SMALL / "hpk", start=False)
    site.sh(f"umask 77; mkdir -p {cluster.state} {SMALL_FOR_ETCD}/etcd; ln -s {SMALL_FOR_ETCD}/etcd {cluster.state}")
    cluster.up()
    return cluster


def pod_file(cluster: Cluster, pod: str, name: str) -> Path:
    return cluster.state / "pods" / cluster.pod(pod)["metadata"]["uid"] / name


def exit_code(cluster: Cluster, pod: str) -> int:
    return cluster.wait_phase(pod, "Failed")["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]


def wait_for_warning(cluster: Cluster, pod: str, words: str) -> None:
    def warned() -> bool:
        return any(event["type"] == "Warning" and words in event["message"] for event in cluster.events(pod))

    eventually(warned, what=f"a warning about {pod} that says {words!r}")


@contextlib.contextmanager
def full(lab: Lab, disk: Path) -> Iterator[None]:
    """What others free meanwhile is taken too."""
    try:
        with lab.spawn("sh", "-c", f"while :; do cat /dev/zero >>{disk}/filler; sleep 0.2; done") as filler:
            filler.stderr.readline()
            yield
    finally:
        lab.run("rm", disk / "filler")


def numbers(count: int) -> str:
    return "".join(f"{number}\n" for number in range(1, count + 1))


def test_a_full_disk_is_named_and_loses_nothing(small: Cluster) -> None:
    small.apply(pod_manifest("ending", f"{ON_CUE}; seq 50000; exit 3"), pod_manifest("bystander"))
    small.wait_ready("ending"), small.wait_ready("bystander")
    with full(small.lab, SMALL):
        small.exec("ending", "touch /tmp/cue", check=False)
        wait_for_warning(small, "ending", "No space left on device")
        small.apply(pod_manifest("new", "echo ran"))
        wait_for_warning(small, "new", "No space left on device")
        assert small.exec("bystander", "echo alive") == "alive"
    assert exit_code(small, "ending") == 3
    assert small.logs("ending") == numbers(50000)
    small.wait_phase("new", "Succeeded")
    assert small.logs("new") == "ran\n"
    assert small.pod("bystander")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_full_disk_that_stops_etcd_is_named_and_loses_nothing(small: Cluster) -> None:
    small.apply(pod_manifest("unseen", f"{ON_CUE}; seq 50000; exit 3"))
    small.wait_ready("unseen")
    with full(small.lab, SMALL), full(small.lab, SMALL_FOR_ETCD):
        small.exec("unseen", "touch /tmp/cue", check=False)
        large = {"metadata": {"generateName": "large"}, "data": {"text": "x" * 1_000_000}}
        with pytest.raises(AssertionError):
            for _ in range(100):
                small.api("/api/v1/namespaces/default/configmaps?timeout=5s", "POST", large)
        eventually(lambda: "full" in (status := small.hpk("status", check=False)).stdout + status.stderr)
    assert exit_code(small, "unseen") == 3
    assert small.logs("unseen") == numbers(50000)


def test_files_that_are_cut_short_are_not_misread(small: Cluster) -> None:
    names = "plan.json", "report.json", "job.json", "logs/main.0.0.log"
    script = f"seq 3; sleep 1; echo cut off; {ON_CUE}; echo after; exit 4"
    pods = {name.split("/")[0].removesuffix(".json"): name for name in names}
    small.apply(*(pod_manifest(pod, script) for pod in pods))
    for pod in pods:
        eventually(lambda pod=pod: "cut off" in small.logs(pod))
    jobs = {pod: small.job_id(pod) for pod in pods}
    paths = [pod_file(small, pod, name) for pod, name in pods.items()]
    small.down("--keep-running")
    small.run("truncate", "--size=-3", *paths)
    small.up({"pods.file_lag": 3})  # how long a reader hopes that damage is only lateness
    wait_for_warning(small, "report", "report.json is damaged")
    for pod in pods:
        eventually(lambda pod=pod: small.exec(pod, "echo alive"))
        small.exec(pod, "touch /tmp/cue", check=False)
    for pod in pods:
        assert exit_code(small, pod) == 4 and small.job_id(pod) == jobs[pod]
        middle = f"[hpk: output is missing here: {paths[-1]} is damaged]" if pod == "logs" else "cut off"
        assert small.logs(pod) == f"{numbers(3)}{middle}\nafter\n"


def test_files_that_appear_late_lose_nothing(module_make: Factory, site: Lab) -> None:
    """Each node caches names, missing names and lengths for some seconds, as an NFS client does."""
    cluster = module_make.cluster({"pods.log_size": "8Ki", "pods.log_files": 50}, lab=site)
    caching = f"allow_other,attr_timeout={LAG},entry_timeout={LAG},negative_timeout={LAG}"
    for node in NODES:
        site.run("bindfs", "-o", caching, cluster.home, cluster.home, user="root", node=node)
    cluster.apply(
        pod_manifest("brief", "echo brief; exit 5"),
        pod_manifest("chatty", "for i in $(seq 0 9); do seq $((i * 2000 + 1)) $((i * 2000 + 2000)); sleep 1; done"),
        pod_manifest(
            "polite", "trap 'echo goodbye; exit' TERM; echo hello; sleep 600 & wait", terminationGracePeriodSeconds=60
        ),
    )
    assert exit_code(cluster, "brief") == 5
    assert cluster.logs("brief") == "brief\n"
    cluster.wait_for("chatty", lambda pod: pod["status"]["phase"] != "Pending")
    assert cluster.logs("chatty", "--follow") == numbers(20000)
    cluster.wait_phase("chatty", "Succeeded")
    assert cluster.logs("chatty", "--tail=1") == "20000\n"
    cluster.wait_ready("polite")
    with cluster.spawn("kubectl", "logs", "--follow", "polite") as follower:
        assert follower.stdout.readline() == "hello\n"
        cluster.kubectl("delete", "pod", "polite")
        assert follower.stdout.read() == "goodbye\n"
    with unreachable(cluster):  # the late files are now all that there is
        cluster.apply(pod_manifest("unlinked", "echo begun; sleep 2; echo ended; exit 6"))
        assert exit_code(cluster, "unlinked") == 6
        assert cluster.logs("unlinked") == "begun\nended\n"
