"""Books room in a pool for each pod that waits for one, and hands the pod to follow.py to be started there."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools.follow import Follower
from hpk.backends.pools.pool import Pool, PoolSource
from hpk.base.tasks import Alarm, now
from hpk.slurm import srun
from hpk.slurm.allocation import Booking, Need
from hpk.slurm.open import enclosing_client


class Steps:
    def __init__(
        self,
        ledger: Ledger,
        line: WaitingLine,
        source: PoolSource,
        follower: Follower,
        avoided: Callable[[], frozenset[str]],
    ) -> None:
        self._avoided = avoided
        self._ledger, self._pools, self._follower, self._launch = ledger, source.pools, follower, follower.launch
        self._line, self._source, self._line_alarm = line, source, Alarm()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follower.run())
            await self._serve_line(tasks)

    def line_changed(self) -> None:
        self._line_alarm.ring()

    def pools_changed(self) -> None:
        """A step is suspended when its pool is."""
        for key, pool in self._pools.items():
            state = pool.job.state if pool.job.suspended else "RUNNING"
            for entry in list(self._ledger.booked.get(key, {}).values()):
                if entry.record.alive and entry.record.job.state != state and pool.job.phase == "running":
                    self._ledger.update(entry, replace(entry.record, job=replace(entry.record.job, state=state)))
        self.line_changed()
        self._follower.wake()

    def poll_soon(self, entry: Entry) -> None:
        self._follower.poll_soon(entry)

    async def _serve_line(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            for lane in list(self._line.steps.values()):
                await self._serve(lane, tasks)
            await self._line_alarm.wait(now() + 1 if self._line.steps else math.inf)

    async def _serve(self, lane: Lane[StepKind], tasks: asyncio.TaskGroup) -> None:
        while (entry := lane.first()) and entry.request:
            need, candidates = lane.kind.need, self._source.candidates(lane.kind)
            if candidates and (avoided := self._avoided() | self._follower.runners.silent_nodes()):
                careful = replace(need, avoid=(*need.avoid, *avoided))
                if sound := [pool for pool in candidates if pool.could_hold(careful)]:
                    need, candidates = careful, sound
                elif self._source.divert(lane):
                    return
            for pool in candidates:
                if pool.paused_until < now() and not pool.job.suspended and (bookings := self._place(need, pool)):
                    record = replace(entry.record, pool=pool.key, bookings=bookings)
                    self._ledger.begin(entry, record)
                    self._source.used(pool)
                    self._line.note_room(lane)
                    tasks.create_task(self._launch(entry, entry.request, pool))
                    break
            else:
                self._source.no_room(lane, candidates)
                return
            await asyncio.sleep(0)

    def _place(self, need: Need, pool: Pool) -> tuple[Booking, ...]:
        steps = self._ledger.booked.get(pool.key, {}).values()
        return pool.place(need, (booking for step in steps for booking in step.record.bookings))


def overlapping_step(job_id: str, name: str, node: str) -> list[str]:
    """A step of the job that this process is in."""
    return [
        "srun",
        *enclosing_client().cluster_flags,
        f"--jobid={job_id}",
        *srun.on_node(node),
        *srun.overlapping(name),
    ]
