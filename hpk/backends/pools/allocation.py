"""The allocation back end: the cluster runs inside one job, and every pod is a step of that job."""

import asyncio
import contextlib
import time
from dataclasses import replace

from hpk.backends.ledger import Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools.files import job_key
from hpk.backends.pools.pool import Pool, why_full
from hpk.base.tasks import now
from hpk.base.units import format_size
from hpk.core.podspec.resources import GPU_RESOURCES
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.site import this_machine


class EnclosingJob:
    """A `PoolSource` with one pool, which hpk neither starts nor ends."""

    def __init__(self, job_id: str, slurm: Slurm, ledger: Ledger, line: WaitingLine) -> None:
        self.site: Site = this_machine()
        self._job_id, self._slurm, self._ledger, self._line = job_id, slurm, ledger, line
        self._pool = Pool(job_key(job_id), f"job {job_id}", Job("running"))
        self.pools = {self._pool.key: self._pool}

    async def start(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                await self._learn()

    async def run(self) -> None:
        while not self._pool.allocation:
            await asyncio.sleep(15)
            await self._learn()

    def accepts(self, request: JobRequest) -> bool:
        return True

    def used(self, pool: Pool) -> None:
        """The job does not end when it is idle, so there is nothing to note."""

    def divert(self, lane: Lane[StepKind]) -> bool:
        return False

    def candidates(self, kind: StepKind) -> list[Pool]:
        allocation = self._pool.allocation
        warning = allocation and allocation.warning_at(kind.grace)
        in_time = not warning or time.time() + 2 < warning  # There is nowhere else, so even a short time is used.
        return [self._pool] if in_time and self._pool.could_hold(kind.need) else []

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        need, allocation = lane.kind.need, self._pool.allocation
        if self._pool.refusal and self._pool.paused_until > now():
            self._refuse(lane, self._pool.refusal)
        elif candidates:
            self._line.explain(lane, why_full(candidates))
        elif not allocation:
            self._line.explain(lane, Cause("SlurmUnreachable", f"Slurm has not yet said what job {self._job_id} holds"))
        elif self._pool.could_hold(need):
            self._refuse(lane, Cause("TimeLimit", f"job {self._job_id} is near its time limit"))
        else:
            largest = max(allocation.nodes, key=lambda node: (node.millicores, node.memory))
            message = (
                f"the pod needs {need.tasks} task(s) of {_size(need.millicores, need.memory, need.gpus)}; job "
                f"{self._job_id} has {len(allocation.nodes)} node(s) of up to "
                f"{_size(largest.millicores, largest.memory, len(largest.gpus))}"
            )
            self._refuse(lane, Cause("DoesNotFit", message))

    def _refuse(self, lane: Lane[StepKind], cause: Cause) -> None:
        for entry in list(lane.waiting()):
            job = Job("held" if entry.record.persist else "refused", cause=cause)
            self._ledger.update(entry, replace(entry.record, job=job))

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


def _size(millicores: int, memory: int, gpus: int) -> str:
    return f"{millicores / 1000:g} CPUs, {format_size(memory)} and {gpus} GPUs"
