"""GPUs, with stand-ins: the lab's devices are /dev/null, and the driver is a library and a program built here."""

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest

# The node gets NVIDIA's devices, a driver in its loader's cache, and nvidia-smi on the path.
DRIVER = """
mkdir -p /run/driver/bin && cd /run/driver
for device in nvidiactl nvidia-uvm nvidia0 nvidia1; do mknod -m 666 /dev/$device c 1 3; done
echo 'const char *cuVersion(void) { return "stand-in"; }' |
    gcc -xc - -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.550.1
printf '#!/bin/sh\necho "sees $CUDA_VISIBLE_DEVICES"' >bin/nvidia-smi && chmod +x bin/nvidia-smi
ldconfig -n . && ldconfig -X -i -C cache /run/driver
mount --bind cache /etc/ld.so.cache
mount --bind bin /usr/local/bin
"""
AMD = "mkdir /dev/dri; for device in kfd dri/renderD128; do mknod -m 666 /dev/$device c 1 3; done"
SHOW = (
    "echo ${CUDA_VISIBLE_DEVICES-none} ${ROCR_VISIBLE_DEVICES-none} $(ls /dev /dev/dri 2>&- | grep -E 'gpu|nv|kfd|ren')"
)
NVIDIA_DEVICES = "nvidia-uvm nvidia0 nvidia1 nvidiactl"


def container(name, limits=None, script=SHOW):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-c", script], "resources": {"limits": limits or {}}}


def on(node, flags=""):
    return {"slurm-job.hpk.io/flags": f"--nodelist={node} {flags}"}


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab()
    lab.sh(DRIVER, node="n1", user="root")
    lab.sh(AMD, node="n2", user="root")
    cluster = module_make.cluster(lab=lab)
    one = {"nvidia.com/gpu": 1}
    containers = [container("first", one), container("plain"), container("second", one, f"{SHOW}; sleep 3600")]
    cluster.apply(
        pod_manifest(
            "shared", "", on("n1"), initContainers=[container("init", {"nvidia.com/gpu": 2})], containers=containers
        ),
        pod_manifest("amd", "", on("n2"), containers=[container("main", {"amd.com/gpu": 2})]),
    )
    cluster.wait_for("shared", lambda pod: "running" in pod["status"]["containerStatuses"][2]["state"])
    return cluster


def test_containers_divide_the_jobs_gpus(site):
    assert site.logs("shared", "-c", "init").strip() == f"0,1 none gpu0 gpu1 {NVIDIA_DEVICES}"
    assert site.logs("shared", "-f", "-c", "first").strip() == f"0 none gpu0 {NVIDIA_DEVICES}"
    assert site.exec("shared", SHOW, "-c", "second") == f"1 none gpu1 {NVIDIA_DEVICES}"


def test_container_without_a_limit_sees_none(site):
    assert site.logs("shared", "-f", "-c", "plain").strip() == "none none"


def test_container_finds_the_hosts_driver(site):
    assert site.exec("shared", "nvidia-smi", "-c", "second") == "sees 1"
    site.exec("shared", "grep -q cuVersion $LD_LIBRARY_PATH/libcuda.so.1", "-c", "second")


def test_amd(site):
    site.wait_phase("amd", "Succeeded")
    assert site.logs("amd").strip() == "none 0,1 gpu0 gpu1 kfd renderD128"


def test_gpus_asked_for_by_flags_alone_go_to_the_main_container(site):
    site.apply(pod_manifest("flags", f"{SHOW}; true", on("n2", "--gres=gpu:2")))
    site.wait_phase("flags", "Succeeded")
    assert site.logs("flags").strip() == "none 0,1 gpu0 gpu1 kfd renderD128"
