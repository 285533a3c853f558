"""The scheduler, against an API server in memory and on a simulated clock."""

import asyncio
import contextlib
import functools
import random

import pytest

from hpk.controllers.scheduler import SELECTED_NODE, PodScheduler
from tests.unit.clock import simulate
from tests.unit.control.api import MemoryApi

CLAIMS, VOLUMES = "persistentvolumeclaims", "persistentvolumes"
TAINT = {"key": "k", "effect": "NoSchedule"}


def simulated(test):
    return functools.wraps(test)(lambda **arguments: simulate(test(**arguments)))


@contextlib.asynccontextmanager
async def scheduling():
    api = MemoryApi()
    api.add("nodes", {"metadata": {"name": "hpk"}, "spec": {}})
    for name, provisioner in (("static", "kubernetes.io/no-provisioner"), ("late", "example.org/any")):
        late = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
        api.add("storageclasses", {"metadata": {"name": name}, **late})
    task = asyncio.create_task(PodScheduler(api, "hpk").run())
    yield api
    assert not task.done()
    task.cancel()


async def settle():
    await asyncio.sleep(300)


def add_pod(api, name="a", claims=(), **spec):
    volumes = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
    spec = {"schedulerName": "default-scheduler", "volumes": volumes, **spec}
    api.add("pods", {"metadata": {"namespace": "n", "name": name}, "spec": spec})


def add_claim(api, name, storage_class):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    api.add(CLAIMS, {"metadata": {"namespace": "n", "name": name}, "spec": spec | {"storageClassName": storage_class}})


def add_volume(api, name, **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "storageClassName": "static", **spec}
    api.add(VOLUMES, {"metadata": {"name": name}, "spec": spec})


def bind(api, claim, volume):
    """What the controller manager does."""
    api.change(CLAIMS, claim, {"spec": {"volumeName": volume}, "status": {"phase": "Bound"}})


def complaint(api, name="a"):
    (condition,) = api.find("pods", name)["status"]["conditions"]
    assert (condition["type"], condition["status"], condition["reason"]) == ("PodScheduled", "False", "Unschedulable")
    return condition["message"]


@simulated
async def test_a_pod_of_any_size_goes_to_hpks_node_and_to_another_only_if_it_must():
    async with scheduling() as api:
        api.add("nodes", {"metadata": {"name": "elsewhere", "labels": {"zone": "b"}}, "spec": {}})
        add_pod(api, "a", containers=[{"resources": {"requests": {"cpu": "100000"}}}])
        add_pod(api, "b", nodeSelector={"zone": "b"})
        await settle()
        assert sorted(api.bindings) == [("a", "hpk"), ("b", "elsewhere")]
        assert "Successfully assigned n/a to hpk" in api.events("Scheduled")


@simulated
async def test_gated_and_foreign_pods_are_left_alone():
    async with scheduling() as api:
        add_pod(api, "gated", schedulingGates=[{"name": "wait"}])
        add_pod(api, "foreign", schedulerName="other")
        await settle()
        assert not api.writes
        api.change("pods", "gated", {"spec": {"schedulingGates": None}})
        await settle()
        assert api.bindings == [("gated", "hpk")]


@simulated
async def test_the_pods_of_gang_schedulers_are_bound():
    async with scheduling() as api:
        add_pod(api, "a", schedulerName="volcano")
        add_pod(api, "b", schedulerName="renamed")
        api.change("pods", "b", {"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}})
        await settle()
        assert sorted(api.bindings) == [("a", "hpk"), ("b", "hpk")]


@pytest.mark.parametrize(
    ("spoil", "mend", "reason"),
    [
        ({"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}}, "were unschedulable"),
        ({"spec": {"taints": [TAINT]}}, {"spec": {"taints": None}}, "had untolerated taint {k: }"),
        ({"metadata": {"labels": {"zone": "b"}}}, {"metadata": {"labels": {"zone": "a"}}}, "didn't match"),
    ],
)
@simulated
async def test_an_objection_is_given_once_and_the_pod_is_bound_when_it_clears(spoil, mend, reason):
    async with scheduling() as api:
        api.change("nodes", "hpk", {"metadata": {"labels": {"zone": "a"}}})
        api.change("nodes", "hpk", spoil)
        add_pod(api, nodeSelector={"zone": "a"})
        await settle()
        assert complaint(api).startswith(f"0/1 nodes are available: 1 node(s) {reason}")
        assert api.events("FailedScheduling") == [complaint(api)]
        assert api.writes == [("PATCH", "status"), ("POST", "events")]
        api.change("nodes", "hpk", mend)
        await settle()
        assert api.bindings == [("a", "hpk")]


@simulated
async def test_a_pod_waits_until_its_claim_exists_and_is_bound_to_a_known_volume():
    async with scheduling() as api:
        add_pod(api, claims=["c"])
        await settle()
        assert 'persistentvolumeclaim "c" not found' in complaint(api)
        add_claim(api, "c", "immediate")
        await settle()
        assert "unbound immediate" in complaint(api)
        bind(api, "c", "v")
        await settle()
        assert not api.bindings
        add_volume(api, "v", claimRef={"namespace": "n", "name": "c"})
        await settle()
        assert api.bindings == [("a", "hpk")]


@simulated
async def test_a_pod_waits_while_its_ephemeral_claim_is_that_of_an_earlier_pod():
    async with scheduling() as api:
        add_claim(api, "a-v", "immediate")
        add_volume(api, "v", claimRef={"namespace": "n", "name": "a-v"})
        bind(api, "a-v", "v")
        add_pod(api, volumes=[{"name": "v", "ephemeral": {}}])
        await settle()
        assert "was not created for this pod" in complaint(api)
        owner = {"uid": api.find("pods", "a")["metadata"]["uid"]}
        api.change(CLAIMS, "a-v", {"metadata": {"ownerReferences": [owner]}})
        await settle()
        assert api.bindings == [("a", "hpk")]


@simulated
async def test_a_claim_that_waits_for_its_first_consumer_is_given_the_node():
    async with scheduling() as api:
        add_claim(api, "c", "late")
        await settle()
        assert not api.writes
        add_pod(api, claims=["c"])
        await settle()
        assert api.find(CLAIMS, "c")["metadata"]["annotations"] == {SELECTED_NODE: "hpk"}
        assert api.writes == [("PATCH", CLAIMS)]
        add_volume(api, "v")
        bind(api, "c", "v")
        await settle()
        assert api.bindings == [("a", "hpk")]


@simulated
async def test_two_claims_cannot_take_one_static_volume():
    async with scheduling() as api:
        api.lag = lambda: 0.1
        add_volume(api, "v")
        for name in "ab":
            add_claim(api, name, "static")
            add_pod(api, name, claims=[name])
        await settle()
        winner = api.find(VOLUMES, "v")["spec"]["claimRef"]["name"]
        (loser,) = {"a", "b"} - {winner}
        assert "didn't find available persistent volumes" in complaint(api, loser)
        add_volume(api, "w")
        await settle()
        assert [volume["spec"]["claimRef"]["name"] for volume in api.all(VOLUMES)] == [winner, loser]


@pytest.mark.parametrize(("fault", "attempts"), [("refused", 2), ("lost", 1)])
@simulated
async def test_a_binding_is_repeated_only_if_it_did_not_happen(fault, attempts):
    async with scheduling() as api:
        faults = [fault]
        api.fault = lambda method, resource: resource == "binding" and faults and faults.pop()
        add_pod(api)
        await settle()
        assert api.bindings == [("a", "hpk")]
        assert api.writes.count(("POST", "binding")) == attempts


@pytest.mark.parametrize("seed", range(40))
@simulated
async def test_after_any_history_exactly_the_pods_that_fit_are_bound(seed):
    dice = random.Random(seed)
    async with scheduling() as api:
        api.lag = lambda: dice.choice([0, 0, 0.01, 0.5])
        api.fault = lambda method, resource: dice.choice([None, None, "refused", "lost"])
        names = [f"p{number}" for number in range(12)]
        fitting = set(dice.sample(names, 8))
        steps = [lambda: api.change("nodes", "hpk", {"spec": {"taints": dice.choice([None, [TAINT]])}})] * 6
        for name in names:
            selector, claims = {} if name in fitting else {"zone": "none"}, dice.choice([[], [name]])
            steps.append(functools.partial(add_pod, api, name, claims, nodeSelector=selector))
            if claims:
                steps.append(lambda name=name: (add_claim(api, name, "immediate"), bind(api, name, name)))
                steps.append(functools.partial(add_volume, api, name, claimRef={"namespace": "n", "name": name}))
        dice.shuffle(steps)
        for step in steps:
            step()
            for name, _ in api.bindings:
                assert not api.find("pods", name)["spec"]["volumes"] or api.find(VOLUMES, name)
            await asyncio.sleep(dice.choice([0, 0.1, 2]))
        api.change("nodes", "hpk", {"spec": {"taints": None}})
        await settle()
        assert sorted(api.bindings) == [(name, "hpk") for name in sorted(fitting)]
        assert all(complaint(api, name) for name in set(names) - fitting)
        api.writes.clear()
        await settle()
        assert not api.writes


@simulated
async def test_a_read_write_once_pod_claim_serves_one_pod_after_another():
    async with scheduling() as api:
        api.lag = random.Random(1).random
        add_claim(api, "c", "static")
        add_volume(api, "v")
        bind(api, "c", "v")
        api.change(CLAIMS, "c", {"spec": {"accessModes": ["ReadWriteOncePod"]}})
        for name in "abc":
            add_pod(api, name, ["c"])
        await settle()
        ((first, _),) = api.bindings
        assert all("ReadWriteOncePod" in complaint(api, name) for name in set("abc") - {first})
        api.change("pods", first, {"status": {"phase": "Succeeded"}})
        await settle()
        assert len(api.bindings) == 2
        api.delete("pods", api.bindings[1][0])
        await settle()
        assert len(api.bindings) == 3
