"""The pools of a Slurm cluster: starts them, learns what they hold, offers them to pods, and ends them when idle.

A pool is started by `hpk pool`, by the setting pools.auto, or by a `PoolOwner`. An owner's pool takes only the pods of
one group, and ends soon after the last of them.
"""

import functools
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from hpk.backends.disk import Reader
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools import files
from hpk.backends.pools.files import PoolSpec, PoolState
from hpk.backends.pools.pool import Pool, PoolOwner, why_full
from hpk.backends.record import JobRecord, load_job, modified_at
from hpk.base.errors import HpkError
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.config.settings import Settings
from hpk.core.request import packing, sizes
from hpk.core.request.gangs import Seating
from hpk.core.request.job import JobRequest, plain_request, pool_request, warning_lead
from hpk.core.terms import time_limit
from hpk.model.cause import Cause
from hpk.model.flags import Flags, parse_flags
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.allocation import Allocation, Booking, Need, free_seat, seat_bookings
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Row
from hpk.state.files import read_record, write_atomically, write_record
from hpk.state.layout import ClusterFolder, PoolFolder

log = logging.getLogger(__name__)
_KEPT = 600.0  # seconds for which the folder of an ended pool stays, so that `hpk pool` can tell how it ended
_FEED_EVERY = 30.0  # A pool's script waits at least 90 s for a sign that the pool is in use.
_GROW_AFTER = 2.0  # seconds of waiting for a full pool before another starts
_REPLANNING = 120.0  # seconds that a restarted kubelet may need to bring a waiting pod back into the line


@dataclass(kw_only=True)
class ManagedPool(Pool):
    folder: PoolFolder
    spec: PoolSpec
    entry: Entry  # its job's
    marked_at: float = -math.inf  # when the file `used` was last written
    asked_at: float = -math.inf  # when Slurm was last asked what the job holds
    has_begun: bool = False  # whether its script has been seen to take the lock

    def place(self, need: Need, booked: Iterable[Booking]) -> tuple[Booking, ...]:
        if self.spec.seating and self.allocation:
            return free_seat(need, self._seats, booked)
        return super().place(need, booked)

    @functools.cached_property
    def _seats(self) -> dict[str, list[Booking]]:
        assert self.spec.seating and self.allocation
        return seat_bookings(self.spec.seating, self.allocation.nodes)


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
        self.pools: dict[str, ManagedPool] = {}
        self.owners: dict[str, PoolOwner] = {}  # by the part of a group's name before the first dot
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
                    pool = self._take_up(PoolFolder(self._folder, key), spec, allocation, record)
                    pool.active_at += _REPLANNING if spec.group and not pool.allocation and not pool.over else 0

    async def run(self) -> None:
        while True:
            await self.start()
            signs = await self._signs.read({key: pool.folder for key, pool in self.pools.items() if not pool.over})
            for pool in list(self.pools.values()):
                await self._tend(pool, signs.get(pool.key))
            for owner in self.owners.values() if self.has_listed and self._knows_all_pods() else ():
                owner.tend()
            await self._alarm.wait(now() + 1)

    @property
    def has_listed(self) -> bool:
        """Whether the stored pools are known. An owner that opened one earlier might get two."""
        return self._unread is not None and not self._unread

    @property
    def no_steps(self) -> str:
        """Why there can be no pools, if there cannot."""
        return self._slurm.no_steps

    def pools_of(self, group: str) -> list[ManagedPool]:
        """With those that ended in the last few minutes."""
        return [pool for pool in self.pools.values() if pool.spec.group == group]

    def open_pool(
        self, stem: str, flags: Flags, group: str, linger: int, seating: Seating | None = None
    ) -> ManagedPool:
        """Start a pool for the group. Neither the settings nor a route add to the flags."""
        name = files.free_name(stem, [pool.name for pool in self.pools.values() if not pool.over])
        spec = PoolSpec(name, flags, group=group, linger=linger, seating=seating)
        return self._take_up(files.new_pool_folder(self._folder, name), spec, None, None)

    def close(self, pool: ManagedPool) -> None:
        self._ledger.cancel(pool.entry)

    def give_jobs(self, lane: Lane[StepKind], waiting_since: float = math.inf) -> None:
        """Give jobs of their own to the lane's pods, or to those that have waited since that time."""
        for entry in list(takewhile(lambda entry: entry.waiting_since <= waiting_since, lane.waiting())):
            self._ledger.make_job(entry)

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
        if self._owner(request.group):
            return True
        name, has_ranks = StepKind.of(request).pool, request.resources.tasks > 1
        if name in files.OPT_OUT or has_ranks or {"mpi-flags", "mpiexec-flags"} & request.annotations.keys():
            return False
        offered = self._settings.pools.auto or any(pool.open and pool.allocation for pool in self.pools_of(""))
        return bool(name) or (offered and not request.own_flags and not self._slurm.no_steps)

    def candidates(self, kind: StepKind) -> list[Pool]:
        owner = self._owner(kind.group)
        return owner.candidates(kind) if owner else self.users_pools(kind)

    def users_pools(self, kind: StepKind) -> list[Pool]:
        """The candidates among the pools that `hpk pool` and pools.auto have started.

        A pod that names a pool has chosen that pool's limit, which so takes the place of its default time.
        """
        return [
            pool
            for pool in self.pools_of("")
            if pool.open and not pool.refusal and kind.pool in ("", pool.name) and pool.could_hold(kind.need)
            if not kind.has_flags and (held := pool.allocation) and held.outlasts(kind.after)
            for usual in [held.time_limit if kind.pool else None]
            if held.has_time(kind.grace, kind.time_needed(usual), time.time())
        ]

    def used(self, pool: Pool) -> None:
        pool.active_at = now()
        if isinstance(pool, ManagedPool):
            self._feed(pool)

    def divert(self, lane: Lane[StepKind]) -> bool:
        if owner := self._owner(lane.kind.group):
            return owner.divert(lane)
        if not lane.kind.pool:
            self.give_jobs(lane)
        return not lane.kind.pool

    def _feed(self, pool: ManagedPool) -> None:
        """Tell the pool's script, which ends an idle pool by itself while the kubelet is away.

        The script of an earlier release ends a busy pool too, if it misses this sign and Slurm lists no steps.
        """
        if now() > pool.marked_at + _FEED_EVERY:
            pool.marked_at = now()
            self._ledger.writer.write_soon(pool.key, lambda: write_atomically(pool.folder.used, b"%f" % time.time()))

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        if owner := self._owner(lane.kind.group):
            owner.no_room(lane, candidates)
        elif lane.kind.pool:
            self._wait_for_named(lane, candidates)
        else:
            self.give_jobs(lane, self.wait_for_users_pools(lane, candidates))

    def wait_for_users_pools(self, lane: Lane[StepKind], candidates: list[Pool]) -> float:
        """Pods that have waited since the time that this returns should go elsewhere. The others are told why not."""
        if lane.kind.has_flags or self._slurm.no_steps:
            return math.inf
        suits, wait = self._automatic_pool_suits(lane.kind), self._settings.pools.wait
        if suits and (not candidates or now() > next(lane.waiting()).waiting_since + _GROW_AFTER):
            self._grow()
        if not candidates and suits and self._growing():
            self._line.explain(lane, Cause("PoolStarting", "waiting for a pool to start"))
            return -math.inf
        if not candidates:
            return math.inf
        # While pods end, room is on its way. A pool full of pods that never end must not hold the others up.
        since = now() - wait if now() >= max(pool.active_at for pool in candidates) + wait else -math.inf
        if not lane.kind.group or next(lane.waiting()).waiting_since > since:  # Otherwise their owner says why.
            self._line.explain(lane, why_full(candidates))
        return since

    def _wait_for_named(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        name = lane.kind.pool
        named = [pool for pool in self.pools_of("") if pool.name == name and pool.open]
        if self._slurm.no_steps:
            self._line.explain(lane, Cause("PoolAbsent", self._slurm.no_steps))
        elif candidates:
            self._line.explain(lane, why_full(candidates))
        elif any(pool.allocation for pool in named) or (not named and (lane.kind.after or self._has_refused(name))):
            self.give_jobs(lane)
        elif named:
            self._line.explain(lane, Cause("PoolStarting", f"waiting for pool {name} to start"))
        else:
            message = f"waiting for pool {name[:40]}; start it with `hpk pool start --name {name[:40]}`"
            self._line.explain(lane, Cause("PoolAbsent", message))

    def _has_refused(self, name: str) -> bool:
        return any(pool.refusal for pool in self.pools.values() if pool.name == name)

    def _owner(self, group: str) -> PoolOwner | None:
        return self.owners.get(group.partition(".")[0])

    def _automatic(self) -> list[ManagedPool]:
        return [pool for pool in self.pools.values() if pool.spec.automatic]

    def _automatic_pool_suits(self, kind: StepKind) -> bool:
        """Automatic pools are all alike, so the newest tells. Before the first, only GPUs and time rule a pod out."""
        needed = kind.deadline + 60 if kind.deadline else kind.time_needed()
        pool = next((pool for pool in reversed(self._automatic()) if pool.allocation), None)
        if not pool or not pool.allocation:
            limit = self._automatic_limit()
            has_time = not limit or needed <= limit - warning_lead(kind.grace, limit)
            return has_time and (not kind.need.gpus or "gpu" in self._settings.pools.auto_flags)
        return pool.could_hold(kind.need) and pool.allocation.renewed(0).has_time(kind.grace, needed, 0)

    def _automatic_limit(self) -> int:
        """The seconds that an automatic pool would ask for, or 0 if there is no limit or no such pool."""
        pools, slurm = self._settings.pools, self._settings.slurm
        try:
            return time_limit(pool_request("", parse_flags(pools.auto_flags), slurm), self._site()) if pools.auto else 0
        except HpkError:  # Its submission says what is wrong.
            return 0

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

    def _take_up(
        self, folder: PoolFolder, spec: PoolSpec, held: Allocation | None, record: JobRecord | None
    ) -> ManagedPool:
        entry = self._ledger.add(folder, record)
        pool = ManagedPool(
            folder.uid, spec.name, entry.record.job, held, active_at=now(), folder=folder, spec=spec, entry=entry
        )
        pool.is_packed = spec.group.partition(".")[0] == packing.OWNER
        self.pools[pool.key] = pool
        self.job_changed(entry)
        self._publish(pool)
        self._alarm.ring()
        return pool

    async def _tend(self, pool: ManagedPool, signs: tuple[bool, bool] | None) -> None:
        told_to_stop, has_begun = signs or (False, False)
        if not pool.over and (pool.key in self._ledger.booked or not self._knows_all_pods()):
            self._feed(pool)
        if pool.spec.group and pool.open and not pool.allocation and self._is_awaited(pool.spec.group):
            pool.active_at = max(pool.active_at, now())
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
            held = await self._slurm.allocation(pool.job.id, self._site())
            asked = sizes.share_of(pool.spec.flags, *sizes.shape(pool.spec.flags)).memory if pool.spec.group else 0
            if held and pool.spec.seating:
                held = replace(held, grace=pool.spec.seating.grace)
            pool.allocation = held and held.as_asked(asked)
            pool.active_at = now()
            self._publish(pool)
        elif not pool.allocation and has_begun and not pool.has_begun:
            pool.has_begun = True  # The slow poll would see only later that the job runs.
            self._poll_soon(pool.key)

    def _is_awaited(self, group: str) -> bool:
        return any(kind.group == group for kind in self._line.steps)

    def _idle(self, pool: ManagedPool) -> bool:
        if not (pool.allocation or pool.spec.group) or pool.key in self._ledger.booked or not self._knows_all_pods():
            return False
        if pool.allocation and not pool.allocation.has_time(0, 0, time.time()):
            return True
        return now() > pool.active_at + (max(pool.spec.linger, 2) if pool.spec.group else self._settings.pools.idle)

    def _submit(self, pool: ManagedPool) -> None:
        make_request = plain_request if pool.spec.group else pool_request
        try:
            request = make_request(f"hpk-pool-{pool.name}", pool.spec.flags, self._settings.slurm)
        except HpkError as error:
            log.warning("pool %s: %s", pool.name, error)
            self._ledger.cancel(pool.entry)
        else:
            create = functools.partial(in_thread, files.ask_for_pool, pool.folder, pool.spec)
            is_new = pool.spec.automatic or pool.spec.group
            self._ledger.ensure(pool.entry, request, persist=False, prepare=create if is_new else None)

    def _drop(self, pool: ManagedPool) -> None:
        if self.pools.pop(pool.key, None):
            self._ledger.forget(pool.entry)

    def _publish(self, pool: ManagedPool) -> None:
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
