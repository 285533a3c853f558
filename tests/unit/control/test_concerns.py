"""The sentences with which `hpk status` opens."""

from hpk.commands.concerns import concerns
from hpk.config.cluster import ClusterInfo
from hpk.state.layout import ClusterFolder


def said(tmp_path, *pods, used=0):
    report = {"running": True, "disk": {"problem": ""}, "pods": list(pods)}
    report |= {"core_hours": {"used": 0, "cap": None}, "gpu_hours": {"used": used, "cap": 10}}
    return concerns(ClusterFolder(tmp_path), ClusterInfo.model_construct(), report)


def pending(name, reason, message=""):
    about = {"namespace": "ns", "name": name, "phase": "Pending", "crash_looping": False}
    return about | {"reason": reason, "message": message}


def test_only_pods_that_need_a_hand_are_named(tmp_path):
    usual = [pending("new", ""), pending("a", "ContainerCreating"), pending("b", "SlurmPending", "Priority")]
    assert said(tmp_path, *usual) == []
    stuck = [pending("c", "PodInitializing", "no Secret"), *(pending(f"r{n}", "SlurmRefused", "no") for n in range(5))]
    assert said(tmp_path, *usual, *stuck) == [
        "ns/c cannot start: PodInitializing: no Secret",
        "ns/r0, ns/r1, ns/r2 and 2 more cannot start: SlurmRefused: no",
    ]


def test_a_cap_is_named_from_nine_tenths_on(tmp_path):
    assert said(tmp_path, used=8.9) == []
    (near,), (reached,) = said(tmp_path, used=9), said(tmp_path, used=10)
    assert "9 of its 10 GPU-hours. At the cap" in near and "raise slurm.gpu_hours" in near
    assert "It runs no more jobs with GPUs" in reached
