"""A `PoolOwner` that gives each gang one job, once all of its pods wait for it.

The kubelet says with each request which places the pod's gang has (`JobRequest.gang`). The pool's spec keeps a seat for
each place, so a replacement finds the seat of the pod before it, also after a restart. Members that continue come as
further entries, which name the job that they must leave, and so they form the gang's next job in the same way.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pools.manager import ManagedPool, PoolManager
from hpk.backends.pools.pool import Pool, why_full
from hpk.backends.record import is_over
from hpk.base.tasks import now
from hpk.base.units import format_duration
from hpk.config.settings import PoolSettings
from hpk.core.request.gangs import INCOMPLETE, SPLIT, NoGangError, gang_flags, who_is_missing
from hpk.core.request.groups import ANY
from hpk.core.request.job import Gang, JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.state import notices
from hpk.state.layout import ClusterFolder, pod_of

log = logging.getLogger(__name__)
_TOPIC = "gangs."
_ARRIVING = 3.0  # seconds that a controller may take to create a gang's pods, without a Warning
_RETRY = 15.0  # seconds from a job that ended before it ran any member until the next


@dataclass
class _State:
    gang: Gang  # from the newest request
    places: dict[str, str] = field(default_factory=dict)  # of the entries that the kubelet has named, by their keys
    awaited: ManagedPool | None = None  # the job that the whole gang last waited for
    awaiting: Collection[str] = ()  # the keys of the entries that did
    complete: str = ""  # the key of an empty pool whose members are all there
    complete_at: float = field(default_factory=now)


class Gangs:
    def __init__(
        self,
        folder: ClusterFolder,
        settings: PoolSettings,
        manager: PoolManager,
        ledger: Ledger,
        line: WaitingLine,
        site: Callable[[], Site],
    ) -> None:
        self._folder, self._manager, self._ledger, self._line, self._site = folder, manager, ledger, line, site
        self._wait = settings.gang_wait
        self._states: dict[str, _State] = {}  # by group
        self._disbanded: set[str] = set()
        self._posted: dict[str, str] | None = None

    def note(self, entry: Entry, request: JobRequest) -> None:
        """Called with each request, also for pods that run already: a gang does not wait for those."""
        if request.gang:
            state = self._states.setdefault(request.group, _State(request.gang))
            state.gang, state.places[entry.key] = request.gang, request.gang.place
            self._disbanded.discard(request.group)
        elif entry.request and entry.request.gang and entry.step and _is_held(entry):
            self._ledger.make_job(entry)

    def disband(self, group: str) -> None:
        """No pod will come soon, so the gang's jobs end as soon as they are empty."""
        self._disbanded.add(group)

    def candidates(self, kind: StepKind) -> list[Pool]:
        state, pool = self._states.get(kind.group), self._pool_for(kind)
        has_begun = pool and state and (pool.key in self._ledger.booked or pool.key == state.complete)
        return [pool] if pool and has_begun else []

    def no_room(self, lane: Lane[StepKind], candidates: list[Pool]) -> None:
        """Each member has a lane of its own, so `tend` decides for all of them together."""

    def divert(self, lane: Lane[StepKind]) -> bool:
        return False

    def tend(self) -> None:
        waiting: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))  # by group and pool
        for kind, lane in self._line.steps.items():
            if kind.group in self._states:
                pool = self._pool_for(kind)
                waiting[kind.group][pool.key if pool else ""] += filter(_is_waiting, lane.waiting())
        for group, state in list(self._states.items()):
            state.complete = ""
            state.places = {key: place for key, place in state.places.items() if key in self._ledger.entries}
            for key, entries in waiting[group].items():
                if entries:
                    self._serve(group, state, self._manager.pools.get(key), entries)
            if not state.places:
                del self._states[group]
        self._end_unneeded()

    def _pool_for(self, kind: StepKind) -> ManagedPool | None:
        """The newest that runs and has time left, or else one that is on its way."""
        pools = [pool for pool in self._manager.pools_of(kind.group) if pool.open and not pool.refusal]
        for pool in reversed(pools):
            if (held := pool.allocation) and held.outlasts(kind.after) and held.has_time(kind.grace, 0, time.time()):
                return pool
        return next((pool for pool in pools if not pool.allocation), None)

    def _serve(self, group: str, state: _State, pool: ManagedPool | None, entries: list[Entry]) -> None:
        if pool and pool.key in self._ledger.booked:
            self._join(state, pool, entries)
            return
        if not pool and self._has_failed(state, entries):
            return
        gang, needed = state.gang, self._needed(group, state)
        present = Counter(state.places[entry.key] for entry in entries)
        if missing := Counter({place: count for place, count in (needed - present).items() if place not in gang.late}):
            state.awaited = None
            if now() > min(entry.waiting_since for entry in entries) + _ARRIVING:
                self._hold(entries, Cause(INCOMPLETE, who_is_missing(gang.title, missing, needed.total())))
            if pool and not pool.allocation and now() > state.complete_at + self._wait:
                self._manager.close(pool)
            return
        state.complete_at, state.awaiting = now(), {entry.key for entry in entries}
        members = _members(state, needed, entries)
        if not pool:
            self._open(group, state, members, entries)
        elif not pool.spec.seating or not pool.spec.seating.has_seats(members):
            state.awaited = None
            self._manager.close(pool)  # The pods have changed since it was asked for.
        elif pool.allocation:
            state.complete, state.awaited = pool.key, pool
            if pool.paused_until > now() or pool.job.suspended:
                self._hold(entries, why_full([pool]))
        else:
            state.awaited = pool
            self._hold(entries, _waiting_cause(gang, pool), pool.job.expected_start)

    def _needed(self, group: str, state: _State) -> Counter[str]:
        """The gang's places, less those of pods that have left it for jobs of their own."""
        own = {"", *(pool.key for pool in self._manager.pools_of(group))}
        gone = {}  # by UID, since a pod that continues has two entries for a while
        for key, place in state.places.items():
            entry = self._ledger.entries[key]
            if not is_over(entry.record.job) and (not entry.step or _is_split(entry) or entry.record.pool not in own):
                gone[pod_of(key)] = place
        return Counter(state.gang.places) - Counter(gone.values())

    def _open(self, group: str, state: _State, members: list[tuple[str, JobRequest]], entries: list[Entry]) -> None:
        if len(members) < 2:
            for entry in entries:
                self._ledger.make_job(entry)
            return
        try:
            if self._manager.no_steps:
                raise NoGangError(self._manager.no_steps)
            flags, seating = gang_flags(members, self._site())
        except NoGangError as error:
            self._split(state, entries, str(error))
            return
        state.awaited = self._manager.open_pool("gang", flags, group, self._wait, seating)
        log.info("%s: %d pods share pool %s", state.gang.title, len(members), state.awaited.name)
        self._hold(entries, _waiting_cause(state.gang, state.awaited))

    def _has_failed(self, state: _State, entries: list[Entry]) -> bool:
        """Deal with a job that ended before it ran these members, as with a pod's own. False if another may follow."""
        pool, entries = state.awaited, [entry for entry in entries if entry.key in state.awaiting]
        if not (pool and entries):  # Replacements and successors have nothing to do with that job's end.
            return False
        cause = pool.refusal or pool.job.cause
        if cause and cause.reason == "SlurmRefused":
            self._split(state, entries, cause.message)
        elif not pool.over:
            return True
        elif cause and cause.reason == "Cancelled":
            for entry in entries:
                self._ledger.update(entry, replace(entry.record, job=Job("ended", pool.job.id, cause=cause)))
        elif pool.job.phase == "refused":
            self._split(state, entries, cause.message if cause else "Slurm refused the job")
        elif now() < pool.active_at + _RETRY:
            return True
        state.awaited = None
        return not all(map(_is_waiting, entries))

    def _join(self, state: _State, pool: ManagedPool, entries: list[Entry]) -> None:
        """Decide about pods that find no free seat in a job that has begun."""
        steps = self._ledger.booked[pool.key].values()
        booked = [booking for step in steps for booking in step.record.bookings]
        for entry in entries:
            assert entry.request
            need = StepKind.of(entry.request).need
            if pool.place(need, booked):
                if pool.paused_until > now() or pool.job.suspended:
                    self._hold([entry], why_full([pool]))
                continue
            # A pod that came with the others, or as the gang grew, is one too many. Others may be replacements.
            is_extra = entry.waiting_since <= state.complete_at or now() > entry.waiting_since + self._wait
            is_extra = is_extra or len(state.gang.places) > len(pool.spec.seating.seats if pool.spec.seating else ())
            if not pool.could_hold(need) or (need.place == ANY and is_extra):
                message = (
                    f"job {pool.job.id} of {state.gang.title} has no room for this pod, so it gets a job of its own"
                )
                self._send_away([entry], message)
            else:
                self._hold([entry], Cause("PoolFull", f"waiting for the pod before it to leave job {pool.job.id}"))

    def _split(self, state: _State, entries: list[Entry], why: str) -> None:
        message = f"{state.gang.title} cannot be one job, so its pods get jobs of their own and may start apart: {why}"
        self._send_away(entries, message)

    def _send_away(self, entries: list[Entry], message: str) -> None:
        """The kubelet answers this cause with a Warning, and a request that heeds the pod's affinity to the others.

        It does not plan a pod again for the sake of its successor, so that gets its job at once.
        """
        for entry in entries:
            if entry.request and entry.request.after:
                self._ledger.make_job(entry)
            else:
                self._hold([entry], Cause(SPLIT, message))

    def _hold(self, entries: Iterable[Entry], cause: Cause, expected_start: float | None = None) -> None:
        job = Job("held", cause=cause, expected_start=expected_start)
        for entry in entries:
            self._ledger.update(entry, replace(entry.record, job=job))

    def _end_unneeded(self) -> None:
        """End the empty jobs that no pod will come to, and tell `hpk status` of the others."""
        pools = [pool for pool in self._manager.pools.values() if pool.spec.seating and pool.open]
        busy = {pool.spec.group: pool.allocation for pool in pools if pool.key in self._ledger.booked}
        wanted = {}
        for pool in (pool for pool in pools if pool.key not in self._ledger.booked):
            own, other = pool.allocation, busy.get(pool.spec.group)
            has_moved_on = own and other and (own.ends_at or math.inf) < (other.ends_at or math.inf)
            if pool.spec.group in self._disbanded or has_moved_on:
                self._manager.close(pool)
            elif pool.allocation and now() > pool.active_at + 5:
                state = self._states.get(pool.spec.group)
                wanted[_TOPIC + pool.key] = (
                    f"Job {pool.job.id} runs nothing. It waits up to {format_duration(self._wait)} (pools.gang_wait) "
                    f"for pods of {state.gang.title if state else 'its gang'} to be replaced."
                )
        self._disbanded &= {pool.spec.group for pool in pools}
        if wanted != self._posted:
            self._posted = wanted
            self._ledger.writer.write_soon("notices", lambda: notices.post_only(self._folder, _TOPIC, wanted))


def _is_split(entry: Entry) -> bool:
    cause = entry.record.job.cause
    return cause is not None and cause.reason == SPLIT


def _is_held(entry: Entry) -> bool:
    return entry.record.job.phase == "held" and not entry.starting


def _is_waiting(entry: Entry) -> bool:
    return entry.step and _is_held(entry) and not _is_split(entry)


def _members(state: _State, needed: Counter[str], entries: list[Entry]) -> list[tuple[str, JobRequest]]:
    """A request for each place: that of its pod, or else of the template that the pod will be made from."""
    requests: dict[str, list[JobRequest]] = defaultdict(list)
    for entry in reversed(entries):
        assert entry.request
        requests[state.places[entry.key]].append(entry.request)
    return [
        (place, requests[place].pop() if requests[place] else state.gang.late[place]) for place in needed.elements()
    ]


def _waiting_cause(gang: Gang, pool: Pool) -> Cause:
    cause = pool.job.cause
    if cause and cause.reason != "SlurmRefused":
        return replace(cause, message=f"{gang.title} is one job: {cause.message}")
    return Cause("PoolStarting", f"waiting for Slurm to start the one job of {gang.title}")
