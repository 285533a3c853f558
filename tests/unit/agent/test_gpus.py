"""How a pod's GPUs are divided, and which files stand for them."""

import pytest

from hpk.agent.runtime import gpus
from hpk.agent.runtime.interface import NotReadyError
from hpk.model.plan import Container, Plan

NVIDIA, ELF_64, ELF_32 = "nvidia.com/gpu", b"\x7fELF\x02", b"\x7fELF\x01"


def plan_of(*wishes, resource=NVIDIA):
    containers = (
        Container(f"c{n}", role, "Never", "", gpus={resource: count}) for n, (role, count) in enumerate(wishes)
    )
    return Plan("uid", "default", "pod", "pod", tuple(containers))


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    """A node with no driver, whatever this machine has."""
    for name, vendor in gpus.VENDORS.items():
        bare = gpus.Vendor(**vars(vendor) | {"control": "", "devices": (), "programs": (), "files": ()})
        monkeypatch.setitem(gpus.VENDORS, name, bare)
        monkeypatch.setenv(vendor.variable, "4,5,6")
    monkeypatch.setattr(gpus, "LIBRARY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))


def visible(plan, env=()):
    return [gpus.visible_devices(plan, c).environment(dict(env))["CUDA_VISIBLE_DEVICES"] for c in plan.containers]


@pytest.mark.parametrize(
    ("wishes", "expected"),
    [
        ([("init", 3), ("main", 1), ("main", 2)], ["4,5,6", "4", "5,6"]),
        ([("sidecar", 1), ("init", 2), ("main", 1)], ["4", "5,6", "5"]),
        ([("main", 2), ("main", 2), ("main", 9)], ["4,5", "6,4", "5,6,4"]),  # flags have asked for fewer
    ],
)
def test_containers_that_run_together_get_different_gpus(wishes, expected):
    assert visible(plan_of(*wishes)) == expected


@pytest.mark.parametrize(("wish", "expected"), [("0", "5"), ("1, 0", "6,5"), ("all", "5,6"), ("", ""), ("-1", "")])
def test_pods_own_variable_counts_among_its_gpus(wish, expected):
    assert visible(plan_of(("main", 1), ("main", 2)), {"CUDA_VISIBLE_DEVICES": wish})[1] == expected


def test_job_without_gpus_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "NoDevFiles")
    plan = plan_of(("main", 1))
    with pytest.raises(NotReadyError, match="asks for a GPU"):
        gpus.gpu_access(plan, plan.containers[0], tmp_path)


def test_only_the_drivers_64_bit_libraries_are_bound(monkeypatch, tmp_path):
    cached = {"i386/libcuda.so.1": ELF_32, "x/libcuda.so.1": ELF_64, "x/libcudart.so.12": ELF_64, "x/libc.so.6": ELF_64}
    on_path = {"module/libnvidia-ml.so.1": ELF_64, "module/libcuda.so.1": ELF_64, "stubs/libcuda.so": ELF_64}
    for name, content in (cached | on_path).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "cache").write_text("".join(f"\0{tmp_path / name}\0" for name in cached))
    monkeypatch.setenv("HPK_LIBRARY_PATH", f"{tmp_path}/stubs::{tmp_path}/module")
    plan = plan_of(("main", 1))
    access = gpus.gpu_access(plan, plan.containers[0], tmp_path / "root")
    assert {bind.target: bind.source for bind in access.binds} == {
        "/usr/local/nvidia/lib64/libcuda.so.1": f"{tmp_path}/x/libcuda.so.1",
        "/usr/local/nvidia/lib64/libnvidia-ml.so.1": f"{tmp_path}/module/libnvidia-ml.so.1",
    }
    assert access.environment({"LD_LIBRARY_PATH": "/own"})["LD_LIBRARY_PATH"] == "/own:/usr/local/nvidia/lib64"


def test_gres_conf_names_the_jobs_devices(monkeypatch, tmp_path):
    for number in range(3):
        (tmp_path / f"card{number}").touch()
    (tmp_path / "gres.conf").write_text(
        f"NodeName=other[1-9] Name=gpu File={tmp_path}/card2\n# Name=gpu File=/dev/null\nName=mps File=/dev/null\n"
        f"nodename=n[01-04] Name=gpu Type=a File={tmp_path}/card[0-2]  # three\n"
    )
    monkeypatch.setenv("SLURMD_NODENAME", "n03")
    monkeypatch.setenv("SLURM_STEP_GPUS", "1,2")
    plan = plan_of(("main", 1))
    assert [bind.source for bind in gpus.gpu_access(plan, plan.containers[0], tmp_path).binds] == [f"{tmp_path}/card1"]
