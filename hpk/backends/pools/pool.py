"""An allocation in which pods run as steps, and what supplies such allocations."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from hpk.backends.line import Lane, StepKind
from hpk.backends.record import is_over
from hpk.base.tasks import now
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.slurm.allocation import Allocation, Booking, Need, left_of, place


@dataclass
class Pool:
    key: str
    name: str
    job: Job
    allocation: Allocation | None = None  # once it is ready
    closing: bool = False
    paused_until: float = -math.inf  # Slurm would not make a step in it, for the reason in `trouble`.
    trouble: str = ""
    refusals: int = 0  # how many times in a row the site's own rules have refused its steps
    active_at: float = -math.inf  # when a step last started or ended in it, or it became ready or ended
    is_packed: bool = False

    @property
    def over(self) -> bool:
        return is_over(self.job)

    @property
    def open(self) -> bool:
        return not self.over and not self.closing and not (self.allocation and self.job.cause)

    @property
    def refusal(self) -> Cause | None:
        """Set once it is plain that the site allows no steps in it."""
        return self.complaint if self.refusals >= 3 else None

    @property
    def complaint(self) -> Cause:
        return Cause("SlurmRefused", f"Slurm would not start a step in {self.name}: {self.trouble}")

    def could_hold(self, need: Need) -> bool:
        """Whether it would have room if it were empty."""
        return bool(self.place(need, ()))

    def booking_for(self, need: Need) -> Need:
        return need.as_packed() if self.is_packed else need

    def place(self, need: Need, booked: Iterable[Booking]) -> tuple[Booking, ...]:
        """What to book beside the others, or nothing if there is no room."""
        nodes = self.allocation.nodes if self.allocation else ()
        return place(self.booking_for(need), left_of(nodes, booked), nodes)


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

    def divert(self, lane: Lane[StepKind]) -> bool:
        """The lane's pods would land on failing nodes. Send them elsewhere if they may go, and say whether so."""

    def used(self, pool: Pool) -> None:
        """A step is starting in the pool."""


class PoolOwner(Protocol):
    """Decides which pools one kind of group gets. manager.py starts, follows and ends them."""

    def candidates(self, kind: StepKind) -> list[Pool]:
        """The pools in which such a pod may be placed now, the best first."""

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        """Open a pool for the lane, say why it waits, or give its pods jobs. It is called again each second."""

    def divert(self, lane: Lane[StepKind]) -> bool:
        """As for a `PoolSource`."""

    def tend(self) -> None:
        """Called each second, once the stored pools and pods are known."""


def why_full(pools: list[Pool]) -> Cause:
    paused = next((pool for pool in pools if pool.paused_until > now()), None)
    if paused:
        return paused.complaint
    if all(pool.job.suspended for pool in pools):
        return Cause("PoolSuspended", f"Slurm has suspended {', '.join(pool.name for pool in pools)}")
    return Cause("PoolFull", f"waiting for room in {', '.join(pool.name for pool in pools)}")
