"""GPUs and fabrics, with stand-ins: the devices are /dev/null, and the driver is a library and a program built here."""

import pytest

from tests.harness.cluster import BUSYBOX, on, pod_manifest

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
FABRIC = """
mkdir /dev/infiniband; for device in infiniband/uverbs0 cxi0; do mknod -m 666 /dev/$device c 1 3; done
mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0; echo 4 >/sys/class/infiniband/mlx5_0/state
"""
# What a centre's module for MPI in containers does.
MODULE = "export APPTAINER_BIND=/run/driver/bin:/opt/site:ro APPTAINERENV_SITE_MPI=cray FI_PROVIDER=cxi UCX_TLS=rc"
DEVICES = "echo $(ls -d /dev/infiniband/* /dev/cxi* /dev/fuse /dev/net/tun 2>&-)"
FABRIC_DEVICES = "/dev/cxi0 /dev/infiniband/uverbs0"
NVIDIA_DEVICES = "nvidia-uvm nvidia0 nvidia1 nvidiactl"


def container(name, limits=None, script=SHOW):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-c", script], "resources": {"limits": limits or {}}}


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab()
    lab.sh(DRIVER + FABRIC, node="n1", user="root")
    lab.sh(f"mkdir -p /run/driver/bin; {AMD}", node="n2", user="root")
    cluster = module_make.cluster({"runtime.prologue": MODULE}, lab=lab)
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


def test_fabric_devices_go_to_the_containers_that_ask_or_have_gpus(site):
    state = "cat /sys/class/infiniband/mlx5_0/state; echo ${FI_PROVIDER-unset}; df -k /dev/shm | awk 'END {print $2}'"
    containers = [
        container("plain", None, DEVICES),
        container("rdma", {"rdma/hca": 1}, f"{DEVICES}; {state}"),
        container("privileged", None, DEVICES) | {"securityContext": {"privileged": True}},
    ]
    site.apply(
        pod_manifest("fabric", "", on("n1"), containers=containers, hostIPC=True),
        pod_manifest("absent", "true", on("n2") | {"slurm-job.hpk.io/fabric": "true"}),
    )
    site.wait_phase("fabric", "Succeeded")
    assert site.exec("shared", DEVICES, "-c", "second") == FABRIC_DEVICES
    assert site.logs("fabric", "-c", "plain").strip() == ""
    assert site.logs("fabric", "-c", "privileged").split() == sorted(
        [*FABRIC_DEVICES.split(), "/dev/fuse", "/dev/net/tun"]
    )
    *seen, shm = site.logs("fabric", "-c", "rdma").splitlines()
    assert seen == [FABRIC_DEVICES, "4", "unset"] and int(shm) > 65536
    site.wait_event("absent", "NoFabric")


def test_ranks_and_a_container_that_runs_once_get_the_sites_mpi(site):
    script = "test -c /dev/cxi0; echo $SITE_MPI $FI_PROVIDER $UCX_TLS $(ls /opt/site)"
    for launch in ("ranks", "once"):
        manifest = pod_manifest(launch, script, on("n1", "--ntasks=2") | {"slurm-job.hpk.io/launch": launch})
        manifest["spec"]["containers"][0]["env"] = [{"name": "UCX_TLS", "value": "own"}]
        site.apply(manifest)
    for launch, count in (("ranks", 2), ("once", 1)):
        site.wait_phase(launch, "Succeeded")
        assert site.logs(launch).splitlines() == ["cray cxi own nvidia-smi"] * count
