"""An allocation in which pods run as steps, and what supplies such allocations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hpk.backends.line import Lane, StepKind
from hpk.backends.record import is_over
from hpk.base.tasks import now
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.slurm.allocation import Allocation, Need, place


@dataclass
class Pool:
    key: str
    name: str
    job: Job
    allocation: Allocation | None = None  # once it is ready
    closing: bool = False
    paused_until: float = -math.inf  # Slurm would not make a step in it, for the reason in `trouble`.
    trouble: str = ""
    active_at: float = -math.inf  # when a step last started or ended in it, or it became ready or ended

    @property
    def over(self) -> bool:
        return is_over(self.job)

    @property
    def open(self) -> bool:
        return not self.over and not self.closing and not (self.allocation and self.job.cause)

    def could_hold(self, need: Need) -> bool:
        """Whether it would have room if it were empty."""
        return bool(self.allocation and place(need, self.allocation.nodes, self.allocation.nodes))


class PoolSource(Protocol):
    @property
    def pools(self) -> Mapping[str, Pool]:
        """By key, the oldest first."""

    async def start(self) -> None: ...

    async def run(self) -> None: ...

    def accepts(self, request: JobRequest) -> bool:
        """Whether a new pod should wait for a pool, rather than for a job of its own."""

    def candidates(self, kind: StepKind) -> list[Pool]:
        """The pools that could take such a pod if they were empty."""

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        """Decide about the pods of a lane that cannot start now. It is called again each second."""

    def used(self, pool: Pool) -> None:
        """A step is starting in the pool."""


def why_full(pools: list[Pool]) -> Cause:
    paused = next((pool for pool in pools if pool.paused_until > now()), None)
    if paused:
        return Cause("SlurmRefused", f"Slurm would not start a step in {paused.name}: {paused.trouble}")
    return Cause("PoolFull", f"waiting for room in {', '.join(pool.name for pool in pools)}")
