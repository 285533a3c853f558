"""Tells the user when the CPUs of a packed pool stay busy, and which pod should request more.

In a job of its own a pod of 10m had a whole CPU. In a packed pool it may slow its neighbours, and be slowed by them.
"""

import asyncio
import contextlib
from collections import Counter

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.usage import UsageMeter
from hpk.state import notices

EVERY, ROUNDS = 20, 3  # so a pool must be busy for a minute
_BUSY = 0.75  # of its CPUs. Agents and Slurm's own processes use some too, and are not in the figures.
_TOPIC = "busy."


@frozen
class Load:
    """One packed pod's CPUs."""

    pod: Json
    used: float
    booked: float
    pool: str
    pool_cpus: int


class BusyPools:
    """Counts the rounds for which each pool has been busy. No I/O and no clock."""

    def __init__(self) -> None:
        self._rounds: Counter[str] = Counter()

    def culprits(self, loads: list[Load]) -> list[Load]:
        """For each pool that has stayed busy, the pod that is furthest beyond its request."""
        pools: dict[str, list[Load]] = {}
        for load in loads:
            pools.setdefault(load.pool, []).append(load)
        busy = {name: pods for name, pods in pools.items() if sum(p.used for p in pods) >= _BUSY * pods[0].pool_cpus}
        self._rounds = Counter({name: self._rounds[name] + 1 for name in busy})
        lasting = (pods for name, pods in busy.items() if self._rounds[name] >= ROUNDS)
        worst = (max(pods, key=lambda load: load.used - load.booked) for pods in lasting)
        return [load for load in worst if load.used > 1.25 * load.booked]


def advice(load: Load) -> str:
    about = load.pod["metadata"]
    return (
        f"The CPUs of the packed pool {load.pool} stay busy. Pod {about['namespace']}/{about['name']} uses "
        f"{load.used:.1f} of its {load.pool_cpus}, and is booked {1000 * load.booked:.0f}m. Raise its CPU request."
    )


async def watch_packed_pools(deps: Dependencies, meter: UsageMeter) -> None:
    pools = BusyPools()
    posted: dict[str, str] | None = None
    while True:
        await asyncio.sleep(EVERY)
        running = {known.key: known for known in deps.known.values() if known.report and not known.over}
        packed = {key: held for key in running if (held := deps.backend.holding(key)) and held.packed_cpus}
        loads = [
            Load(reading.known.pod, reading.total.cores, held.cpus, held.pool, held.packed_cpus)
            for reading in await meter.read(running[key] for key in packed)
            if (held := packed.get(reading.known.key))
        ]
        wanted = {}
        for load in pools.culprits(loads):
            topic = _TOPIC + load.pod["metadata"]["uid"]
            wanted[topic] = (posted or {}).get(topic) or advice(load)
            if topic not in (posted or {}):
                deps.events.emit(load.pod, "PoolBusy", wanted[topic], warning=True)
        if wanted != posted:
            posted = wanted
            with contextlib.suppress(OSError):
                await in_thread(notices.post_only, deps.folder, _TOPIC, wanted)
