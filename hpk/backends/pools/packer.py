"""Starts, grows and shrinks the pools in which packed pods run. hpk/core/request/packing.py says which pods those are.

A group grows by one more pool when its pods find no room, and shrinks as its pools empty. It needs no code for renewal:
ahead of a pool's limit each of its pods gets a successor, which waits for room as any new pod does. Whatever goes wrong
with a pool, its pods get jobs of their own, as they would without packing.
"""

import contextlib
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from hpk.backends.ledger import Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools.control_jobs import ControlJobs
from hpk.backends.pools.manager import ManagedPool, PoolManager
from hpk.backends.pools.pool import Pool, why_full
from hpk.backends.pools.shrinker import Shrinker
from hpk.base.tasks import now
from hpk.config.settings import Settings
from hpk.core.request.packing import OWNER
from hpk.core.request.pool_sizes import PlannedPool, Size, deal, queued_pool, sized_flags
from hpk.model.cause import Cause
from hpk.model.site import Site
from hpk.slurm.allocation import Allocation
from hpk.slurm.open import NO_STEPS

LINGER = 20  # seconds for which an empty pool stays, which bridges the gap between the steps of a workflow
_QUIET, _PATIENCE = 0.5, 3.0  # A chart's pods come one by one. They are waited for while they keep coming, but briefly.
_MOST_QUEUED = 64  # pools of one group that wait in Slurm's queue
_NEW = 60  # the most seconds for which a pool counts as having all of its time
_CALM = 60  # seconds without a pause after which a pool's trouble is over
_RETRY, _RETRY_STEPS = 600.0, 6 * 3600.0  # seconds without packing after a pool has failed, or has been refused steps


@dataclass
class _Demand:
    """A lane that has found no room."""

    lane: Lane[StepKind]
    ready: frozenset[str]  # the group's pools that it was offered, so a pool that became ready later may have room
    since: float  # Pods that came later still wait for a pool of the user's.


class Packer:
    """A `PoolOwner`."""

    def __init__(
        self,
        settings: Settings,
        manager: PoolManager,
        control: ControlJobs,
        ledger: Ledger,
        line: WaitingLine,
        site: Callable[[], Site],
    ) -> None:
        self._settings, self._manager, self._ledger, self._line, self._site = settings, manager, ledger, line, site
        self._control, self.shrinker = control, Shrinker(settings, ledger, site)
        self._demands: dict[StepKind, _Demand] = {}
        self._opened_for: dict[str, list[StepKind]] = {}  # by the key of a pool that is yet to start
        self._needed_at: dict[str, float] = {}  # the same
        self._ready_at: dict[str, float] = {}  # by the key of a pool that has started
        self._troubled_since: dict[str, float] = {}  # by the key of a pool that has lately been paused
        self._unpacked: dict[StepKind, float] = {}  # until when such pods get jobs of their own
        self._off_until = math.inf if why_not_packed(settings) else -math.inf

    def candidates(self, kind: StepKind) -> list[Pool]:
        """First what is paid for anyway, and then the fullest, so that the others can empty and end."""
        pools = [pool for pool in self._manager.pools_of(kind.group) if self._suits(pool, kind)]
        pools = [pool for pool in pools if not self.shrinker.is_emptying(pool)]
        pools.sort(key=lambda pool: -len(self._ledger.booked.get(pool.key, ())))
        return [*self._manager.users_pools(kind), *self._control.candidates(kind), *pools]

    def divert(self, lane: Lane[StepKind]) -> bool:
        self._manager.give_jobs(lane)
        return True

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        kind, pools = lane.kind, self._manager.pools_of(lane.kind.group)
        own = [pool for pool in candidates if pool.is_packed]
        since = self._manager.wait_for_users_pools(lane, [pool for pool in candidates if not pool.is_packed])
        self._review(pools)
        ended_in_trouble = any(not pool.open and now() < pool.paused_until + _CALM for pool in pools)
        if ended_in_trouble or now() < max(self._off_until, self._unpacked.get(kind, -math.inf)):
            self._manager.give_jobs(lane, since)
        elif troubled := [pool for pool in own if pool.paused_until > now()]:  # Slurm makes no steps there for now.
            self._line.explain(lane, why_full(troubled))
            # Each try puts a pod at the end of the line, so it is the pool's trouble that is timed.
            began = min(self._troubled_since.setdefault(pool.key, now()) for pool in troubled)
            if now() >= began + self._settings.pools.wait:
                self._manager.give_jobs(lane, since)
        else:
            self._demands[kind] = _Demand(lane, _ready(pools), since)
            if (first := lane.first()) and first.waiting_since <= since:
                self._line.explain(lane, _why_waiting(pools))
            return
        self._demands.pop(kind, None)

    def tend(self) -> None:
        pools = [pool for pool in self._manager.pools.values() if pool.is_packed]
        self._review(pools)
        self.shrinker.tend(pools)
        self._demands = {kind: each for kind, each in self._demands.items() if self._line.steps.get(kind) is each.lane}
        self._unpacked = {kind: until for kind, until in self._unpacked.items() if until > now()}
        self._ready_at = {key: at for key, at in self._ready_at.items() if now() < at + _NEW}
        paused = {pool.key for pool in pools if now() < pool.paused_until + _CALM}
        self._troubled_since = {key: at for key, at in self._troubled_since.items() if key in paused}
        self._needed_at = {pool.key: self._needed_at.get(pool.key, now()) for pool in pools if _is_queued(pool)}
        for group in dict.fromkeys(kind.group for kind in self._demands):
            self._provide(group)

    def _suits(self, pool: ManagedPool, kind: StepKind) -> bool:
        held = pool.allocation
        if not (held and pool.open and not pool.refusal and pool.could_hold(kind.need) and held.outlasts(kind.after)):
            return False
        if kind.continues:
            return held.has_time(kind.grace, 0, time.time()) and self._is_worth_entering(held, kind)
        # A pod that needs all of a pool's time would find none, however new, without this.
        limit = held.time_limit or 0
        is_new = pool.key in self._opened_for or now() < self._ready_at.get(pool.key, -math.inf) + min(limit / 20, _NEW)
        is_like_a_job = is_new and limit >= kind.own_time and (held.ends_at or 0) > time.time() + limit - 2 * _NEW
        return held.has_time(kind.grace, 0 if is_like_a_job else kind.time_needed(), time.time())

    def _is_worth_entering(self, held: Allocation, kind: StepKind) -> bool:
        """A pod that continues need not finish in the pool, but it should not have to move on at once."""
        if not (held.ends_at and held.time_limit):
            return True
        lead = self._settings.pods.successor_lead
        gains = not kind.after or held.ends_at >= kind.after.ends_at + min(lead, held.time_limit / 4)
        return gains and held.ends_at >= time.time() + min(lead, held.time_limit / 2)

    def _review(self, pools: list[ManagedPool]) -> None:
        """Note the pools that are of no use to the pods for which they were opened, lest more such be opened."""
        for pool in pools:
            if pool.refusal:
                self._off_until = now() + _RETRY_STEPS
            if pool.key not in self._opened_for:
                continue
            if pool.allocation or pool.over:
                self._ready_at[pool.key] = now()
                was_withdrawn = pool.closing and not pool.allocation
                for kind in self._opened_for.pop(pool.key):
                    if not was_withdrawn and not self._suits(pool, kind):
                        self._unpacked[kind] = now() + _RETRY

    def _still_to_follow(self, plan: PlannedPool, pools: list[ManagedPool]) -> Size:
        """What is booked in a pool that one of the plan's pods leaves for its time limit. The others will ask soon."""
        left = {request.after.job_id for request, _ in plan.pods if request.after and request.after.ends_at}
        key = next((pool.key for pool in pools if pool.job.id in left), "")
        bookings = [each for entry in self._ledger.booked.get(key, {}).values() for each in entry.record.bookings]
        return Size(sum(each.millicores for each in bookings), sum(each.memory for each in bookings))

    def _provide(self, group: str) -> None:
        """See that the group has just the pools in Slurm's queue that its waiting pods need."""
        site, slurm, pools = self._site(), self._settings.slurm, self._manager.pools_of(group)
        demands = [each for kind, each in self._demands.items() if kind.group == group]
        if any(each.ready != _ready(pools) for each in demands):
            return
        queued = [pool for pool in pools if _is_queued(pool)]
        planned = [queued_pool(pool.spec.flags, site, slurm) for pool in queued]
        arrivals: list[float] = []
        for demand in sorted(demands, key=lambda each: (-each.lane.kind.own_time, -each.lane.kind.need.memory)):
            entries = [entry for entry in demand.lane.waiting() if entry.waiting_since <= demand.since]
            if entries and (request := entries[0].request):
                deal(planned, request, len(entries), site, slurm, _MOST_QUEUED)
                arrivals += entries[0].waiting_since, entries[-1].waiting_since
        for pool, plan in zip(queued, planned, strict=False):
            if plan.pods:
                self._needed_at[pool.key] = now()
            elif now() > self._needed_at[pool.key] + LINGER:
                self._manager.close(pool)
        if arrivals and now() > min(max(arrivals) + _QUIET, min(arrivals) + _PATIENCE):
            for plan in planned[len(queued) :]:
                flags = sized_flags(plan, site, slurm, self._still_to_follow(plan, pools))
                queued.append(self._manager.open_pool(OWNER, flags, group, LINGER))
        for pool, plan in zip(queued, planned, strict=False):
            if plan.pods and pool.key not in self._opened_for:
                self._opened_for[pool.key] = [StepKind.of(request) for request, _ in plan.pods]


def why_not_packed(settings: Settings) -> str:
    """What else in the settings rules packing out, if anything does. Blocks."""
    if settings.slurm.rest_url:
        return NO_STEPS
    with contextlib.suppress(OSError):  # A pod's own job reports a template that cannot be read.
        if (template := settings.runtime.template) and re.search(rb"(?m)^#SBATCH\b", template.read_bytes()):
            return "the #SBATCH lines of runtime.template would not hold for a pool"
    return ""


def _is_queued(pool: ManagedPool) -> bool:
    return pool.open and not pool.allocation


def _ready(pools: list[ManagedPool]) -> frozenset[str]:
    return frozenset(pool.key for pool in pools if pool.allocation)


def _why_waiting(pools: list[ManagedPool]) -> Cause:
    """A pod waits for whatever its pool's job waits for."""
    pool = next(filter(_is_queued, pools), None)
    if pool and pool.job.cause:
        return pool.job.cause
    job = f" (Slurm job {pool.job.id})" if pool and pool.job.id else ""
    return Cause("PoolStarting", f"waiting for the job that it shares with other pods to start{job}")
