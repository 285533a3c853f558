"""The pools of a Slurm cluster: starts them, learns what they hold, offers them to pods, and ends them when idle."""

import functools
import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from hpk.backends.disk import Reader
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools import files
from hpk.backends.pools.files import PoolSpec, PoolState
from hpk.backends.pools.pool import Pool, why_full
from hpk.backends.record import JobRecord, load_job, modified_at
from hpk.base.errors import HpkError
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.config.settings import Settings
from hpk.core.request.job import JobRequest, pool_request
from hpk.model.cause import Cause
from hpk.model.flags import parse_flags
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.allocation import Allocation
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Row
from hpk.state.files import read_record, write_atomically, write_record
from hpk.state.layout import ClusterFolder, PoolFolder

log = logging.getLogger(__name__)
_KEPT = 600.0  # seconds for which the folder of an ended pool stays, so that `hpk pool` can tell how it ended
_FEED_EVERY = 30.0  # A pool's script waits at least 90 s for a sign that the pool is in use.
_GROW_AFTER = 2.0  # seconds of waiting for a full pool before another starts


@dataclass(kw_only=True)
class _Managed(Pool):
    folder: PoolFolder
    spec: PoolSpec
    entry: Entry  # its job's
    marked_at: float = -math.inf  # when the file `used` was last written
    asked_at: float = -math.inf  # when Slurm was last asked what the job holds
    has_begun: bool = False  # whether its script has been seen to take the lock


class PoolManager:
    """A `PoolSource`. A pod for which no pool will have room gets a job of its own, and keeps to that."""

    def __init__(
        self,
        folder: ClusterFolder,
        settings: Settings,
        slurm: Slurm,
        ledger: Ledger,
        line: WaitingLine,
        *,
        site: Callable[[], Site],
        poll_soon: Callable[[str], None],
        on_change: Callable[[], None],
        knows_all_pods: Callable[[], bool],
    ) -> None:
        self.pools: dict[str, _Managed] = {}
        self._folder, self._settings, self._slurm, self._ledger, self._line = folder, settings, slurm, ledger, line
        self._site, self._poll_soon, self._on_change, self._knows_all_pods = site, poll_soon, on_change, knows_all_pods
        self._unread: set[str] | None = None  # pools whose folders could not be read; None until the first listing
        self._alarm = Alarm()
        self._listing, self._new, self._signs = Reader(files.pool_folders), Reader(_read_pool), Reader(_read_signs)

    async def start(self) -> None:
        """Take up the pools that were asked for, now or before a restart."""
        known = set(self.pools)
        for folders in (await self._listing.read({"pools": self._folder})).values():
            new = {each.uid: (self._folder, each.uid) for each in folders if each.uid not in known | self.pools.keys()}
            found = await self._new.read(new)
            self._unread = new.keys() - found.keys()
            for key, (spec, allocation, record) in found.items():
                if spec:
                    self._take_up(PoolFolder(self._folder, key), spec, allocation, record)

    async def run(self) -> None:
        while True:
            await self.start()
            signs = await self._signs.read({key: pool.folder for key, pool in self.pools.items() if not pool.over})
            for pool in list(self.pools.values()):
                await self._tend(pool, signs.get(pool.key))
            await self._alarm.wait(now() + 1)

    def is_unread(self, key: str) -> bool:
        return files.is_pool(key) if self._unread is None else key in self._unread

    def job_changed(self, entry: Entry) -> None:
        if pool := self.pools.get(entry.key):
            pool.closing = entry.record.ending == "cancelled"
            if pool.job != entry.record.job:
                pool.job = entry.record.job
                if pool.over:
                    pool.active_at = now()
                self._publish(pool)
                self._alarm.ring()

    def polled(self, rows: Sequence[Row]) -> None:
        """Follow a time limit that someone has changed."""
        for row in rows:
            pool = self.pools.get(row.key)
            if pool and (held := pool.allocation) and row.id == held.job_id and row.state == "RUNNING":
                ends_at = None if row.left is None else time.time() + row.left
                if abs((ends_at or 0) - (held.ends_at or 0)) > 20:
                    limit = None if row.left is None else row.left + row.elapsed
                    pool.allocation = replace(held, time_limit=limit, ends_at=ends_at)
                    self._publish(pool)

    def accepts(self, request: JobRequest) -> bool:
        name, has_ranks = StepKind.of(request).pool, request.resources.tasks > 1
        if name in files.OPT_OUT or has_ranks or {"mpi-flags", "mpiexec-flags"} & request.annotations.keys():
            return False
        offered = self._settings.pools.auto or any(pool.open and pool.allocation for pool in self.pools.values())
        return bool(name) or (offered and not request.own_flags and not self._slurm.no_steps)

    def candidates(self, kind: StepKind) -> list[Pool]:
        return [
            pool
            for pool in self.pools.values()
            if pool.open and not pool.refusal and kind.pool in ("", pool.name) and pool.could_hold(kind.need)
            if pool.allocation and pool.allocation.has_time(kind.grace, kind.deadline, time.time())
        ]

    def used(self, pool: Pool) -> None:
        pool.active_at = now()
        self._feed(self.pools[pool.key])

    def divert(self, lane: Lane[StepKind]) -> bool:
        if not lane.kind.pool:
            self._give_jobs(lane, now())
        return not lane.kind.pool

    def _feed(self, pool: _Managed) -> None:
        """Tell the pool's script, which ends an idle pool by itself while the kubelet is away.

        The script of an earlier release ends a busy pool too, if it misses this sign and Slurm lists no steps.
        """
        if now() > pool.marked_at + _FEED_EVERY:
            pool.marked_at = now()
            self._ledger.writer.write_soon(pool.key, lambda: write_atomically(pool.folder.used, b"%f" % time.time()))

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        if lane.kind.pool:
            self._wait_for_named(lane, candidates)
            return
        suits, wait = self._automatic_pool_suits(lane.kind), self._settings.pools.wait
        if suits and (not candidates or now() > next(lane.waiting()).waiting_since + _GROW_AFTER):
            self._grow()
        if not candidates and suits and self._growing():
            self._line.explain(lane, Cause("PoolStarting", "waiting for a pool to start"))
        elif not candidates:
            self._give_jobs(lane, now())
        else:
            self._line.explain(lane, why_full(candidates))
            # While pods end, room is on its way. A pool full of pods that never end must not hold the others up.
            if now() >= max(pool.active_at for pool in candidates) + wait:
                self._give_jobs(lane, now() - wait)

    def _wait_for_named(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        name = lane.kind.pool
        named = [pool for pool in self.pools.values() if pool.name == name and pool.open]
        if self._slurm.no_steps:
            self._line.explain(lane, Cause("PoolAbsent", self._slurm.no_steps))
        elif candidates:
            self._line.explain(lane, why_full(candidates))
        elif any(pool.allocation for pool in named) or (not named and self._has_refused(name)):
            self._give_jobs(lane, now())
        elif named:
            self._line.explain(lane, Cause("PoolStarting", f"waiting for pool {name} to start"))
        else:
            message = f"waiting for pool {name[:40]}; start it with `hpk pool start --name {name[:40]}`"
            self._line.explain(lane, Cause("PoolAbsent", message))

    def _has_refused(self, name: str) -> bool:
        return any(pool.refusal for pool in self.pools.values() if pool.name == name)

    def _give_jobs(self, lane: Lane[StepKind], waiting_since: float) -> None:
        for entry in list(takewhile(lambda entry: entry.waiting_since <= waiting_since, lane.waiting())):
            self._ledger.make_job(entry)

    def _automatic(self) -> list[_Managed]:
        return [pool for pool in self.pools.values() if pool.spec.automatic]

    def _automatic_pool_suits(self, kind: StepKind) -> bool:
        """Automatic pools are all alike, so the newest tells. Before the first, only GPUs rule a pod out."""
        pool = next((pool for pool in reversed(self._automatic()) if pool.allocation), None)
        if not pool or not pool.allocation:
            return not kind.need.gpus or "gpu" in self._settings.pools.auto_flags
        return pool.could_hold(kind.need) and pool.allocation.renewed(0).has_time(kind.grace, kind.deadline + 60, 0)

    def _growing(self) -> bool:
        return any(pool.open and not pool.allocation and not pool.entry.delay for pool in self._automatic())

    def _grow(self) -> None:
        """Start one more automatic pool, if the settings allow it and none is on its way or has just failed."""
        settings, automatic = self._settings.pools, self._automatic()
        if not settings.auto or self._unread is None or sum(pool.open for pool in automatic) >= settings.auto_max:
            return
        if any(pool.refusal or (not pool.allocation and not pool.closing) for pool in automatic):
            return
        name = files.free_name("auto", [pool.name for pool in self.pools.values() if not pool.over])
        spec = PoolSpec(name, parse_flags(settings.auto_flags), automatic=True)
        self._take_up(files.new_pool_folder(self._folder, name), spec, None, None)

    def _take_up(self, folder: PoolFolder, spec: PoolSpec, held: Allocation | None, record: JobRecord | None) -> None:
        entry = self._ledger.add(folder, record)
        pool = _Managed(
            folder.uid, spec.name, entry.record.job, held, active_at=now(), folder=folder, spec=spec, entry=entry
        )
        self.pools[pool.key] = pool
        self.job_changed(entry)
        self._publish(pool)
        self._alarm.ring()

    async def _tend(self, pool: _Managed, signs: tuple[bool, bool] | None) -> None:
        told_to_stop, has_begun = signs or (False, False)
        if has_begun:
            pool.mailbox = pool.folder.requests
        if not pool.over and (pool.key in self._ledger.booked or not self._knows_all_pods()):
            self._feed(pool)
        if pool.over:
            if now() > pool.active_at + _KEPT:
                # The pool stays known until its folder is gone, or the next listing would take it up again.
                pool.active_at = now()
                self._ledger.writer.write_soon(pool.key, lambda: shutil.rmtree(pool.folder.root, ignore_errors=True))
                self._ledger.writer.after(pool.key, lambda: self._drop(pool))
        elif told_to_stop or self._idle(pool):
            self._ledger.cancel(pool.entry)
        elif pool.refusal and pool.key not in self._ledger.booked and not pool.entry.record.ending:
            log.warning("ending pool %s: %s", pool.name, pool.refusal.message)
            job = replace(pool.job, cause=pool.refusal)
            self._ledger.update(pool.entry, replace(pool.entry.record, job=job, ending="overruled"))
        elif not pool.job.id and self._slurm.no_steps:
            job = Job("refused", cause=Cause("SlurmRefused", self._slurm.no_steps))
            self._ledger.update(pool.entry, replace(pool.entry.record, job=job))
        elif not pool.job.id:
            if signs and not pool.entry.request:
                self._submit(pool)
        elif not pool.allocation and pool.job.state == "RUNNING" and now() > pool.asked_at + 30:
            pool.asked_at = now()
            pool.allocation = await self._slurm.allocation(pool.job.id, self._site())
            pool.active_at = now()
            self._publish(pool)
        elif not pool.allocation and has_begun and not pool.has_begun:
            pool.has_begun = True  # The slow poll would see only later that the job runs.
            self._poll_soon(pool.key)

    def _idle(self, pool: Pool) -> bool:
        if not pool.allocation or pool.key in self._ledger.booked or not self._knows_all_pods():
            return False
        return not pool.allocation.has_time(0, 0, time.time()) or now() > pool.active_at + self._settings.pools.idle

    def _submit(self, pool: _Managed) -> None:
        try:
            request = pool_request(f"hpk-pool-{pool.name}", pool.spec.flags, self._settings.slurm)
        except HpkError as error:
            log.warning("pool %s: %s", pool.name, error)
            self._ledger.cancel(pool.entry)
        else:
            create = functools.partial(in_thread, files.ask_for_pool, pool.folder, pool.spec)
            self._ledger.ensure(pool.entry, request, persist=False, prepare=create if pool.spec.automatic else None)

    def _drop(self, pool: _Managed) -> None:
        if self.pools.pop(pool.key, None):
            self._ledger.forget(pool.entry)

    def _publish(self, pool: _Managed) -> None:
        state = PoolState(pool.job, pool.allocation)
        self._ledger.writer.write_soon(pool.key, lambda: write_record(pool.folder.state, state))
        self._on_change()


def _read_pool(place: tuple[ClusterFolder, str]) -> tuple[PoolSpec | None, Allocation | None, JobRecord | None]:
    folder = PoolFolder(*place)
    try:
        return read_record(folder.spec, PoolSpec), files.read_state(folder).allocation, load_job(folder)
    except BadRecordError:
        return None, None, None


def _read_signs(folder: PoolFolder) -> tuple[bool, bool]:
    """Whether `hpk pool` has asked the pool to stop, and whether the pool's script has begun."""
    return bool(modified_at(folder.stop)), bool(modified_at(folder.lock))
