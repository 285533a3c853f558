"""The one waiting line. Held entries stand in lanes, each for those that would get the same answer."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from hpk.backends.ledger import Entry, Ledger
from hpk.base.frozen import frozen
from hpk.base.tasks import now
from hpk.core.request.job import JobRequest, Predecessor, warning_lead
from hpk.model.cause import BRISK_WAIT, Cause
from hpk.model.job import Job
from hpk.slurm.allocation import Need

K = TypeVar("K")
# A lane is brisk while its pods get room this often, and none has waited this long.
_BRISK_PACE, _LONGEST_BRISK = 1.0, 20.0


@frozen
class JobKind:
    """What decides whether Slurm takes a job, and what follows if it does not."""

    flags: tuple[tuple[str, str | None], ...]
    time: int | None
    persist: bool


@frozen
class StepKind:
    """What decides in which pools a pod can run."""

    need: Need
    pool: str  # the name of the one that it asks for
    grace: int
    deadline: float  # the time that it has stated, by activeDeadlineSeconds or a flag of its own; 0 if none
    group: str = ""
    after: Predecessor | None = None
    own_time: float = 0  # the limit that a job of its own would get
    continues: bool = False
    has_flags: bool = False  # of its own, which keep it out of the user's pools unless it names one

    @classmethod
    def of(cls, request: JobRequest) -> "StepKind":
        pool = request.annotations.get("pool", "").lower()
        deadline = request.deadline or (request.own_time if "time" in request.own_flags else 0)
        rest = request.own_time, request.continues, bool(request.own_flags) and not pool
        return cls(Need.of(request), pool, request.grace, deadline, request.group, request.after, *rest)

    def time_needed(self, usual: float | None = None) -> float:
        """What a pool must have left: all the time that the pod states, or else half of what it would get."""
        limit = min(self.own_time, usual or self.own_time)
        # A job's limit includes the time after its early warning, and a pool's time is counted up to that warning.
        return self.deadline or limit / 2 - warning_lead(self.grace, int(min(limit, 1 << 31)))


@dataclass
class Lane(Generic[K]):
    kind: K
    entries: OrderedDict[str, Entry] = field(default_factory=OrderedDict)
    cause: Cause | None = None
    moved_at: float = -math.inf  # when one of its pods last got room that it had waited for

    def waiting(self) -> Iterator[Entry]:
        """The oldest first. One that is being started is passed over, but keeps its place in case that fails."""
        return (entry for entry in self.entries.values() if not entry.starting)

    def first(self) -> Entry | None:
        return next(self.waiting(), None)


class WaitingLine:
    def __init__(self, ledger: Ledger) -> None:
        self.jobs: OrderedDict[JobKind, Lane[JobKind]] = OrderedDict()
        self.steps: dict[StepKind, Lane[StepKind]] = {}
        self._ledger = ledger
        self._lane_of: dict[Entry, Lane[Any]] = {}

    def sync(self, entry: Entry) -> None:
        """Put the entry into the lane that its request calls for, or take it out if it no longer waits."""
        kind, lane = _kind(entry), self._lane_of.get(entry)
        if kind == (lane and lane.kind):
            return
        if lane:
            del self._lane_of[entry], lane.entries[entry.key]
            if not lane.entries:
                del self._lanes(lane.kind)[lane.kind]
        if kind:
            lane = self._lane_of[entry] = self._lanes(kind).setdefault(kind, Lane(kind))
            lane.entries[entry.key], entry.waiting_since = entry, now()
            if lane.cause and not entry.starting:
                self._hold(entry, lane.cause)

    def explain(self, lane: Lane[Any], cause: Cause) -> None:
        """Say why the lane waits. The cause stays until there is another.

        Otherwise a queue at its limit would rewrite the status of thousands of pods for each job that ends.
        """
        if lane.cause != cause and not (cause.reason == BRISK_WAIT.reason and _is_brisk(lane)):
            lane.cause = cause
            for entry in list(lane.waiting()):
                self._hold(entry, cause)

    def note_room(self, lane: Lane[StepKind]) -> None:
        """A pod of the lane has got room. Those that will soon follow are spared a status that says they wait."""
        if lane.cause and lane.cause.reason == BRISK_WAIT.reason:
            lane.moved_at = now()
            if _is_brisk(lane):
                lane.cause = BRISK_WAIT

    def _lanes(self, kind: JobKind | StepKind) -> dict[Any, Lane[Any]]:
        return self.jobs if isinstance(kind, JobKind) else self.steps

    def _hold(self, entry: Entry, cause: Cause) -> None:
        self._ledger.update(entry, replace(entry.record, job=Job("held", cause=cause)))


def _is_brisk(lane: Lane[Any]) -> bool:
    oldest = lane.first()
    return now() < lane.moved_at + _BRISK_PACE and (not oldest or now() < oldest.waiting_since + _LONGEST_BRISK)


def _kind(entry: Entry) -> JobKind | StepKind | None:
    request, record = entry.request, entry.record
    if not request or record.job.phase != "held" or entry.postponed or entry.barred or entry.forgotten:
        return None
    return StepKind.of(request) if entry.step else JobKind(tuple(request.flags.items()), request.time, record.persist)
