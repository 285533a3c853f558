"""Books room in a pool for each pod that waits for one, and has its step started."""

import asyncio
import math
from dataclasses import replace

from hpk.backends.ledger import Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools.pool import Pool, PoolSource
from hpk.backends.pools.steps import Steps
from hpk.base.tasks import Alarm, now
from hpk.slurm.allocation import Booking, Need, left_of, place


class Placer:
    def __init__(self, ledger: Ledger, line: WaitingLine, source: PoolSource, steps: Steps) -> None:
        self._ledger, self._line, self._source, self._steps = ledger, line, source, steps
        self._alarm = Alarm()

    def wake(self) -> None:
        self._alarm.ring()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as launches:
            while True:
                for lane in list(self._line.steps.values()):
                    await self._serve(lane, launches)
                await self._alarm.wait(now() + 1 if self._line.steps else math.inf)

    async def _serve(self, lane: Lane[StepKind], launches: asyncio.TaskGroup) -> None:
        while (entry := lane.first()) and entry.request:
            candidates = self._source.candidates(lane.kind)
            for pool in candidates:
                if pool.paused_until < now() and (bookings := self._place(lane.kind.need, pool)):
                    self._ledger.begin(entry, replace(entry.record, pool=pool.key, bookings=bookings))
                    self._source.used(pool)
                    launches.create_task(self._steps.launch(entry, entry.request, pool))
                    break
            else:
                self._source.no_room(lane, candidates)
                return
            await asyncio.sleep(0)

    def _place(self, need: Need, pool: Pool) -> tuple[Booking, ...]:
        assert pool.allocation
        steps = self._ledger.booked.get(pool.key, {}).values()
        booked = (booking for step in steps for booking in step.record.bookings)
        return place(need, left_of(pool.allocation.nodes, booked), pool.allocation.nodes)
