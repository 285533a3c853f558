import asyncio

from hpk.agent.probes.prober import Prober
from hpk.agent.runtime.interface import StartError
from hpk.model.plan import Container, Handler, Probe

EAGER = Probe(Handler("exec"), period=0, failure_threshold=2)


def prober(attempt, told):
    container = Container("main", "main", "Always", "image", liveness=EAGER)
    return Prober(container, attempt, lambda: None, told.append, lambda kind, _: told.append(kind))


async def test_a_probe_that_could_not_be_tried_does_not_count():
    results, told = iter(["no", None, None, "no"]), []

    async def attempt(handler, timeout):
        if problem := next(results):
            return problem
        raise StartError("not found")

    await prober(attempt, told).run()
    failed, errored = "Liveness probe failed: no", "Liveness probe errored: not found"
    assert told == [failed, errored, errored, failed, "liveness"]


async def test_a_container_that_is_being_stopped_is_not_probed_for_liveness():
    async def attempt(handler, timeout):
        probing.stopping()
        await asyncio.sleep(0)
        return "no"

    probing = prober(attempt, told := [])
    await probing.run()
    assert not told
