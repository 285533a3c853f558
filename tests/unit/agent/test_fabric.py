"""Which containers get the fabric, its entries in sysfs, and what the site's modules set for ranks."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from hpk.agent.runtime.interface import NotReadyError, StartError
from hpk.agent.runtime.mpi import runtime
from hpk.agent.runtime.mpi.site import site_binds, with_site_variables
from hpk.agent.runtime.mpi.steps import default_mpi
from hpk.agent.runtime.node.fabric import sysfs_folders
from hpk.agent.runtime.node.paths import Bind
from hpk.core.podspec.fabric import fabric_choice, with_fabric
from hpk.model.cause import RefusedError
from hpk.model.plan import Container, Image, Parallel, Plan, Security
from tests.unit.pods import container, pod


def planned(name, **fields):
    return Container(name, "main", "Never", "image", **fields)


@pytest.mark.parametrize(
    ("annotation", "for_gpus", "expected"),
    [
        ("", True, "rdma root gpu once"),
        ("", False, "rdma root once"),
        ("'No'", True, "rdma root"),
        ("True", False, "plain rdma root gpu once"),
    ],
)
def test_who_gets_the_fabric(annotation, for_gpus, expected):
    limits = {"plain": 0, "rdma": 1}
    manifest = pod(*(container(name, resources={"limits": {"rdma/hca": n}}) for name, n in limits.items()))
    special = planned("root", security=Security(privileged=True)), planned("gpu", gpus={"nvidia.com/gpu": 1})
    containers = (*map(planned, limits), *special, planned("once"))
    plan = Plan("uid", "ns", "p", "p", containers, parallel=Parallel("once", "once"))
    plan = with_fabric(plan, manifest, fabric_choice({"fabric": annotation}), for_gpus=for_gpus)
    assert [each.name for each in plan.containers if each.fabric] == expected.split()


def test_a_wrong_annotation_is_named():
    with pytest.raises(RefusedError, match="fabric must be true or false, not 'ib0'"):
        fabric_choice({"fabric": "ib0"})


def test_sysfs_folders_include_where_the_links_lead(tmp_path):
    for kind, name in (("infiniband", "mlx5_0"), ("infiniband_verbs", "uverbs0"), ("net", "ib0")):
        (tmp_path / "devices/pci0" / kind / name).mkdir(parents=True)
        (tmp_path / "class" / kind).mkdir(parents=True)
        (tmp_path / "class" / kind / name).symlink_to(f"../../devices/pci0/{kind}/{name}")
    (tmp_path / "class/infiniband_verbs/abi_version").touch()
    kinds = ("infiniband", "infiniband_verbs")
    assert sysfs_folders(tmp_path) == [Path(top, kind) for top in ("class", "devices/pci0") for kind in kinds]


def test_binds_in_each_of_apptainers_forms():
    job = {
        "HPK_SITE_SINGULARITY_BIND": "/ignored",
        "HPK_SITE_APPTAINER_BIND": ",/usr, /etc:/host/etc:ro,nosuid,/var:/v:rw,",
        "HPK_SITE_SINGULARITY_BINDPATH": "/proc",
        "HPK_SITE_APPTAINER_MOUNT": 'type=bind,src=/dev,"dst=/a,b",ro\n',
        "HPK_SITE_APPTAINER_CONTAINLIBS": "/bin/sh",
    }
    assert site_binds(job) == [
        *(Bind("/proc", "/proc"), Bind("/usr", "/usr"), Bind("/etc", "/host/etc", True), Bind("/var", "/v")),
        *(Bind("/dev", "/a,b", True), Bind("/bin/sh", "/.singularity.d/libs/sh", True)),
    ]
    with pytest.raises(NotReadyError, match="'/no/such/mpi'"):
        site_binds({"HPK_SITE_APPTAINER_BIND": "/no/such/mpi"})


def test_the_sites_variables_beat_the_images_and_yield_to_the_pods():
    of_image = {"PATH": "/bin", "LD_LIBRARY_PATH": "/lib", "FI_PROVIDER": "tcp"}
    image = Image("id", "path", 0, env=tuple(f"{name}={value}" for name, value in of_image.items()))
    job = {"FI_PROVIDER": "cxi", "NCCL_DEBUG": "WARN", "TOKEN": "private", "HPK_SITE_SINGULARITYENV_X": "$y"}
    job |= {
        "HPK_SITE_APPTAINERENV_LD_LIBRARY_PATH": "/cray:$LD_LIBRARY_PATH",
        "HPK_SITE_APPTAINERENV_APPEND_PATH": "/z",
    }
    assert with_site_variables(planned("main", image=image, env=of_image | {"NCCL_DEBUG": "INFO"}), job) == {
        "PATH": "/bin:/z",
        "LD_LIBRARY_PATH": "/cray:/lib",
        "FI_PROVIDER": "cxi",
        "NCCL_DEBUG": "INFO",
        "X": "$y",
    }


@pytest.mark.parametrize(
    ("listed", "trial", "kind", "why"),
    [("pmi2 pmix", 0, "pmix", ""), ("pmi2 pmix", 1, "pmi2", "no libpmix"), ("none pmi2", 0, "pmi2", "not offer")],
)
async def test_the_fallback_from_pmix_says_why(listed, trial, kind, why):
    class Launcher:
        async def output(self, argv):
            return (0, listed) if "--mpi=list" in argv else (trial, "no libpmix")

    chosen, warning = await default_mpi((), Launcher())
    assert chosen == kind and why in warning and bool(warning) == bool(why)


async def test_the_pod_is_warned_once_of_the_fallback_and_its_ranks_start_with_pmi2(tmp_path, monkeypatch):
    launcher = SimpleNamespace(output=AsyncMock(return_value=(0, "none pmi2")))
    launch, warnings = AsyncMock(side_effect=StartError("the test ends here")), []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(runtime, "LauncherClient", lambda scratch: launcher)
    monkeypatch.setattr(runtime.ParallelRuntime, "_launch", launch)
    ranks = runtime.ParallelRuntime(Parallel("main"), Mock(scratch=tmp_path, warn=warnings.append))
    for attempt in range(2):
        with pytest.raises(StartError, match="the test ends here"):
            await ranks.start(planned("main"), attempt, None)
        assert "--mpi=pmi2" in launch.call_args.args[1]
    assert [warning.reason for warning in warnings] == ["PmixUnavailable"]
