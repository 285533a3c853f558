"""Pod affinity among pods whose jobs are queued, in the kubelet as a whole."""

import pytest

from tests.unit.backends.bench import simulated
from tests.unit.kubelet.site import Site
from tests.unit.pods import pod

TERM = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}


def rule(kind):
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [TERM]}}


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_replicas_that_repel_each_other_are_queued_one_at_a_time(tmp_path, restart):
    site = Site(tmp_path)
    await site.restart()
    for name in "abc":
        site.api.create(name, affinity=rule("podAntiAffinity"))
    for node, excluded in (("n2", None), ("n1", "n2")):
        await site.wait(90)
        if restart:
            await site.restart()
            await site.wait(90)
        (job,) = (each for each in site.slurm.live() if each.state == "PENDING")
        assert job.flags.get("exclude") == excluded
        job.start(node)
    await site.wait(90)
    (last,) = set("abc") - {job.uid for job in site.slurm.live()}
    assert "anti-affinity" in site.status(last)["message"]
    job.end("CANCELLED")
    await site.wait(300)
    assert site.slurm.of(last)[0].flags["exclude"] == "n2"


@simulated
async def test_replicas_that_attract_each_other_follow_the_first(tmp_path):
    site = Site(tmp_path)
    await site.restart()
    for name in "abc":
        site.api.create(name, affinity=rule("podAffinity"))
    await site.wait(90)
    (first,) = site.slurm.live()
    first.start("n2")
    await site.wait(90)
    assert [job.flags.get("nodelist") for job in site.slurm.live()] == [None, "n2", "n2"]


@simulated
async def test_the_members_of_a_split_gang_do_not_wait_for_each_other(tmp_path):
    site = Site(tmp_path)
    await site.restart()
    labels = {"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": "3"}
    for name in "abc":  # There are only two nodes.
        site.api._store(pod(metadata={"name": name, "uid": name, "labels": labels}, affinity=rule("podAntiAffinity")))
    for node, excluded in (("n2", None), ("n1", "n2")):
        await site.wait(90)
        (job,) = (each for each in site.slurm.live() if each.state == "PENDING")
        assert job.uid in site.api.pods and job.flags.get("exclude") == excluded
        job.start(node)
