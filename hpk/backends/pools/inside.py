"""The back end for a cluster inside one job: every pod is a step of that job."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

from hpk.backends.alarm import until_ended
from hpk.backends.jobs.batch import Script
from hpk.backends.pools.pools import Pool
from hpk.backends.pools.stepper import Kind, Line, Stepper, could_hold, full
from hpk.backends.record import read_job
from hpk.base.units import format_size
from hpk.core.podspec.resources import GPU_RESOURCES
from hpk.model.cause import Cause
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.site import this_machine
from hpk.state.layout import ClusterFolder


class Inside(Stepper):
    """A `Backend`."""

    def __init__(
        self, folder: ClusterFolder, job_id: str, slurm: Slurm, script: Script, on_change: Callable[[str], None]
    ) -> None:
        super().__init__(folder, slurm, script, on_change)
        self.site: Site = this_machine()
        self._slurm, self._job_id = slurm, job_id
        self._pool = self._known["allocation"] = Pool("allocation", f"job {job_id}")

    async def start(self, uids: Collection[str]) -> None:
        for uid in uids:
            if record := read_job(self._folder.pod(uid)):
                self._adopt(uid, record)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._learn(), 5)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(super().run())
            while not self._pool.allocation:
                await asyncio.sleep(15)
                await self._learn()

    async def shut_down(self) -> None:
        for uid in list(self._ledger.entries):
            self.cancel(uid)
        await until_ended(lambda: not self._ledger.alive)

    async def _learn(self) -> None:
        self._pool.allocation = await self._slurm.allocation(self._job_id, self.site)
        if nodes := self._pool.allocation and self._pool.allocation.nodes:
            gpus = sum(len(node.gpus) for node in nodes)
            self.site = Site(
                cpus=sum(node.millicores for node in nodes) // 1000,
                memory=sum(node.memory for node in nodes),
                gpus=dict.fromkeys(GPU_RESOURCES, gpus) if gpus else {},
                architecture=self.site.architecture,
            )

    def _candidates(self, kind: Kind) -> list[Pool]:
        allocation = self._pool.allocation
        warning = allocation and allocation.warning_at(kind.grace)
        in_time = not warning or time.time() + 2 < warning  # there is nowhere else, so even a short time is used
        return [self._pool] if in_time and could_hold(self._pool, kind.need) else []

    def _no_room(self, kind: Kind, line: Line, pools: list[Pool]) -> None:
        need, allocation = kind.need, self._pool.allocation
        if pools:
            self._explain(line, full(pools))
        elif not allocation:
            self._explain(line, Cause("SlurmUnreachable", f"Slurm has not yet said what job {self._job_id} holds"))
        elif could_hold(self._pool, need):
            self._refuse(line, Cause("TimeLimit", f"job {self._job_id} is near its time limit"))
        else:
            largest = max(allocation.nodes, key=lambda node: (node.millicores, node.memory))
            message = (
                f"the pod needs {need.tasks} task(s) of {_size(need.millicores, need.memory, need.gpus)}; job "
                f"{self._job_id} has {len(allocation.nodes)} node(s) of up to "
                f"{_size(largest.millicores, largest.memory, len(largest.gpus))}"
            )
            self._refuse(line, Cause("DoesNotFit", message))


def _size(millicores: int, memory: int, gpus: int) -> str:
    return f"{millicores / 1000:g} CPUs, {format_size(memory)} and {gpus} GPUs"
