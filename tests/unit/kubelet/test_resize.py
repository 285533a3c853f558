"""Resizing in place, and the checks on a pod that no scheduler has seen."""

import pytest

from hpk.model.plan import Share
from tests.unit.backends.bench import simulated
from tests.unit.kubelet.site import Site
from tests.unit.kubelet.test_planner import run
from tests.unit.pods import container

MIB = 1 << 20


def sized(cpu="100m", memory="200Mi"):
    return container(resources={"requests": {"cpu": cpu}, "limits": {"memory": memory}})


async def resize(site, **amounts):
    pod = site.api.pods["p"]
    site.api._store(pod | {"spec": pod["spec"] | {"containers": [sized(**amounts)]}})
    await site.wait()


def pending(site):
    return [each["reason"] for each in site.status("p")["conditions"] if each["type"] == "PodResizePending"]


@simulated
async def test_a_job_bounds_a_resize_also_after_the_kubelet_restarts(tmp_path):
    site = Site(tmp_path)
    site.api.create("p", sized())
    await site.restart()
    await run(site, "p")
    await resize(site, cpu="1", memory="100Mi")
    assert (site.plan("p").containers[0].memory_limit, pending(site)) == (100 * MIB, [])
    for too_much in {"cpu": "1001m"}, {"memory": "201Mi"}:
        await resize(site, **too_much)
        for _ in range(2):
            assert (site.plan("p").containers[0].memory_limit, pending(site)) == (100 * MIB, ["Infeasible"])
            await site.restart()
            await site.wait()
    await resize(site)
    assert (site.plan("p").containers[0].memory_limit, pending(site)) == (200 * MIB, [])
    assert site.plan("p").share == Share(1000, 264 * MIB)
    assert len(site.slurm.of("p")) == 1
    await site.crash()


@pytest.mark.parametrize(
    ("spec", "taint", "reason"),
    [
        ({"nodeSelector": {"zone": "a"}}, "NoSchedule", None),
        ({"nodeSelector": {"zone": "b"}}, "NoSchedule", "NodeAffinity"),
        ({"nodeSelector": {"zone": "b"}, "restartPolicy": "Always"}, "NoSchedule", "NodeAffinity"),
        ({}, "NoExecute", "TaintToleration"),
        ({"tolerations": [{"key": "k", "operator": "Exists"}]}, "NoExecute", None),
    ],
)
@simulated
async def test_a_pod_that_names_the_node_must_match_it(tmp_path, spec, taint, reason):
    site = Site(tmp_path)
    about = {"name": "hpk-kubelet", "labels": {"zone": "a"}}
    site.api.objects["nodes"]["hpk-kubelet"] = {"metadata": about, "spec": {"taints": [{"key": "k", "effect": taint}]}}
    site.api.create("p", **spec)
    await site.restart()
    await site.wait(90)
    assert len(site.slurm.of("p")) == (0 if reason else 1)
    assert not reason or (site.status("p")["phase"], site.status("p")["reason"]) == ("Failed", reason)
    await site.crash()
