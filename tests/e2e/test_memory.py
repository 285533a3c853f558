"""Memory limits on a node whose scratch is a tmpfs, where the kernel calls every mapped file shared memory."""

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.lab import CHECKOUT, REGISTRY

MAP = """
import mmap, os, sys, time
path, seconds = sys.argv[1:]
file = os.open(path, os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 200 << 20)
pages = mmap.mmap(file, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
time.sleep(float(seconds))
os._exit(0)
"""
# The file that each container maps, for how many seconds, and how it must end.
MAPPERS = {
    "empty-dir": ("/disk/new", 3, "Completed"),
    "writable-layer": ("/new", 3, "Completed"),
    "short": ("/disk/program", 0, "Completed"),
    "short-in-host-path": ("/host/program", 0, "Completed"),
    "memory-empty-dir": ("/memory/new", 600, "OOMKilled"),
}


@pytest.fixture(scope="module")
def ends(module_make):
    cluster = module_make.cluster({"runtime.scratch": "/dev/shm"})
    lab, image = cluster.lab, "parity/python:1"
    lab.run("python3", CHECKOUT / "tests/parity/images", lab.images, "--python", "--push", REGISTRY, user="root")
    volumes = [
        {"name": "disk", "emptyDir": {}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
        {"name": "host", "hostPath": {"path": str(cluster.home / "programs")}},
    ]

    def container(name, image, *command):
        mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
        limits = {"limits": {"memory": "48Mi"}}
        return {"name": name, "image": image, "command": command, "volumeMounts": mounts, "resources": limits}

    write = container(
        "write", BUSYBOX, "sh", "-c", "dd if=/dev/zero bs=1M count=200 | tee /disk/program >/host/program"
    )
    burst = container("burst", BUSYBOX, "dd", "if=/dev/zero", "of=/dev/null", "bs=400M", "count=1")
    mappers = [
        container(name, image, "python", "-Sc", MAP, path, str(wait)) for name, (path, wait, _) in MAPPERS.items()
    ]
    containers = [*mappers, burst | {"volumeMounts": burst["volumeMounts"][1:2]}]
    cluster.apply(pod_manifest("mapped", initContainers=[write], containers=containers, volumes=volumes))
    statuses = cluster.wait_phase("mapped", "Failed")["status"]["containerStatuses"]
    return {status["name"]: status["state"]["terminated"]["reason"] for status in statuses}


@pytest.mark.parametrize("name", MAPPERS)
def test_mapped_files_count_only_in_a_memory_volume(ends, name):
    assert ends[name] == MAPPERS[name][2]


def test_a_short_burst_is_still_caught(ends):
    assert ends["burst"] == "OOMKilled"
