"""What the back ends that run steps share: pods wait in line, and start when an allocation has room."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hpk.backends.interface import Prepare
from hpk.backends.jobs.batch import Script
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pools.pools import Pool
from hpk.backends.pools.steps import Steps
from hpk.backends.record import JobRecord, unwritable
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.tasks import Alarm, now
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.slurm.allocation import Need, Share, left_of, place
from hpk.slurm.client import Slurm
from hpk.state.layout import ClusterFolder


@frozen
class Kind:
    """What decides where a pod can run."""

    need: Need
    pool: str  # the name of the one that it asks for
    grace: int
    deadline: int


@dataclass
class Line:
    since: OrderedDict[str, float] = field(default_factory=OrderedDict)  # by UID, the oldest first
    cause: Cause | None = None


class Stepper(ABC):
    def __init__(self, folder: ClusterFolder, slurm: Slurm, script: Script, on_change: Callable[[str], None]) -> None:
        self._folder, self._script, self._on_change = folder, script, on_change
        self._ledger = Ledger(self._changed)
        self._steps = Steps(folder, slurm, self._ledger, self._step_refused, self._ending)
        self._lines: dict[Kind, Line] = {}
        self._kinds: dict[str, Kind] = {}
        self._alarm = Alarm()
        self._known: dict[str, Pool] = {}
        self._booked: dict[str, dict[str, tuple[Share, ...]]] = {}  # by pool, then by UID

    @abstractmethod
    def _candidates(self, kind: Kind) -> list[Pool]:
        """The pools that could take such a pod if they were empty."""

    @abstractmethod
    def _no_room(self, kind: Kind, line: Line, pools: list[Pool]) -> None:
        """Decide about pods that cannot start now."""

    def _used(self, pool: Pool) -> None:
        pool.active_at = now()

    def job(self, uid: str) -> Job | None:
        entry = self._ledger.entries.get(uid)
        return entry.record.job if entry else None

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        entry = self._entry(uid)
        entry.prepare = prepare
        if not entry.record.job.id and entry.request != request:
            entry.request, entry.record = request, replace(entry.record, persist=persist)
            self._line_up(entry)

    def poll_soon(self, uid: str) -> None:
        if entry := self._ledger.alive.get(uid):
            self._steps.poll_soon(entry)

    def interrupt(self, uid: str) -> None:
        """Slurm would signal every process of a step, containers too. So the agent's own poll must do."""
        self.poll_soon(uid)

    def cancel(self, uid: str) -> None:
        entry = self._entry(uid)
        if entry.record.job.phase == "held":
            self._ledger.update(entry, JobRecord(Job("ended"), ending="cancelled"))
        elif entry.record.alive and not entry.record.ending:
            self._ledger.update(entry, replace(entry.record, ending="cancelled"))
            self._steps.poll_soon(entry)

    def forget(self, uid: str) -> None:
        self._leave(uid)
        self._ledger.drop(uid)
        for booked in self._booked.values():
            booked.pop(uid, None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._steps.run())
            while True:
                for kind, line in list(self._lines.items()):
                    await self._serve(kind, line)
                await self._alarm.wait(now() + 1 if self._lines else math.inf)

    def _adopt(self, uid: str, record: JobRecord) -> None:
        self._book(self._ledger.add(Entry(self._folder.pod(uid), record, submitted=now())))

    def _entry(self, uid: str) -> Entry:
        return self._ledger.entries.get(uid) or self._ledger.add(Entry(self._folder.pod(uid), JobRecord(Job("held"))))

    def _changed(self, uid: str) -> None:
        entry = self._ledger.entries[uid]
        self._book(entry)
        self._line_up(entry)
        self._on_change(uid)

    def _book(self, entry: Entry) -> None:
        if entry.record.alive:
            self._booked.setdefault(entry.record.pool, {})[entry.key] = entry.record.shares
            return
        for key, booked in self._booked.items():
            if booked.pop(entry.key, None) and key in self._known:
                self._known[key].active_at = now()

    def _line_up(self, entry: Entry) -> None:
        kind = kind_of(entry.request) if entry.request and entry.record.job.phase == "held" else None
        if kind != self._kinds.get(entry.key):
            self._leave(entry.key)
            if kind:
                line = self._lines.setdefault(kind, Line())
                self._kinds[entry.key], line.since[entry.key] = kind, now()
                if line.cause:
                    self._hold(entry, line.cause)
        self._alarm.ring()

    def _leave(self, uid: str) -> None:
        if kind := self._kinds.pop(uid, None):
            del self._lines[kind].since[uid]
            if not self._lines[kind].since:
                del self._lines[kind]

    async def _serve(self, kind: Kind, line: Line) -> None:
        while line.since:
            pools = self._candidates(kind)
            for pool in pools:
                if pool.paused_until < now() and (shares := self._place(kind.need, pool)):
                    if not await self._launch(self._ledger.entries[next(iter(line.since))], pool, shares, line):
                        return
                    break
            else:
                self._no_room(kind, line, pools)
                return
            await asyncio.sleep(0)

    def _place(self, need: Need, pool: Pool) -> tuple[Share, ...]:
        assert pool.allocation
        booked = (share for shares in self._booked.get(pool.key, {}).values() for share in shares)
        return place(need, left_of(pool.allocation.nodes, booked), pool.allocation.nodes)

    async def _launch(self, entry: Entry, pool: Pool, shares: tuple[Share, ...], line: Line) -> bool:
        assert entry.request and pool.allocation
        try:
            if entry.prepare:
                await entry.prepare()
            if entry.key not in line.since:
                return True
            self._steps.launch(entry, self._script(entry.folder, entry.request), pool.key, pool.allocation, shares)
        except OSError as error:
            if entry.key in line.since:
                self._hold(entry, unwritable(entry.folder, error))
                line.since.move_to_end(entry.key)
            return False
        except HpkError as error:
            self._refuse(line, Cause("InvalidTemplate", str(error)))
            return False
        self._used(pool)
        return True

    def _step_refused(self, key: str, message: str) -> None:
        if pool := self._known.get(key):
            pool.paused_until, pool.trouble = now() + 20, message

    def _ending(self, key: str) -> Cause | None:
        pool = self._known.get(key)
        if not pool or pool.open:
            return None
        return pool.job.cause or Cause("Cancelled", f"pool {pool.name} was stopped")

    def _hold(self, entry: Entry, cause: Cause) -> None:
        self._ledger.update(entry, replace(entry.record, job=Job("held", cause=cause)))

    def _explain(self, line: Line, cause: Cause) -> None:
        if line.cause != cause:
            line.cause = cause
            for uid in list(line.since):
                self._hold(self._ledger.entries[uid], cause)

    def _refuse(self, line: Line, cause: Cause) -> None:
        for entry in [self._ledger.entries[uid] for uid in line.since]:
            job = Job("held" if entry.record.persist else "refused", cause=cause)
            self._ledger.update(entry, replace(entry.record, job=job))


def kind_of(request: JobRequest) -> Kind:
    name = request.annotations.get("pool", "").lower()
    return Kind(Need.of(request), name, request.grace, request.deadline or 0)


def could_hold(pool: Pool, need: Need) -> bool:
    return bool(pool.allocation and place(need, pool.allocation.nodes, pool.allocation.nodes))


def has_time(pool: Pool, grace: int, needed: int) -> bool:
    return bool(pool.allocation and pool.allocation.has_time(grace, needed, time.time()))


def full(pools: list[Pool]) -> Cause:
    paused = next((pool for pool in pools if pool.paused_until > now()), None)
    if paused:
        return Cause("SlurmRefused", f"Slurm would not start a step in {paused.name}: {paused.trouble}")
    return Cause("PoolFull", f"waiting for room in {', '.join(pool.name for pool in pools)}")
