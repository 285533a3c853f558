"""When Slurm may be called, and for whom. No I/O and no clock."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause

Scope = Literal["all", "limit", "request"]  # every job, those that share a submit limit, or those with the same flags

_FIRST_DELAY = {"all": 3.0, "limit": 3.0, "request": 10.0}
_LAST_DELAY = {"all": 60.0, "limit": 60.0, "request": 300.0}
SLOWEST_POLL = 25.0  # with one retry of sbatch a minute, that makes at most 4 calls


class Bucket:
    """Allows `burst` calls at once, and then one each `gap` seconds."""

    def __init__(self, gap: float, burst: int) -> None:
        self._gap, self._credit = gap, gap * (burst - 1)
        self._full_at = -math.inf

    @property
    def ready_at(self) -> float:
        return self._full_at - self._credit

    def take(self, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._gap


class Polling:
    """Looks soon after anything happens, and ever more rarely while nothing does."""

    def __init__(self, slowest: float = SLOWEST_POLL) -> None:
        self._slowest = slowest
        self._bucket = Bucket(3.0, 10)
        self._interval = 1.0
        self._earliest = self._wanted = -math.inf

    @property
    def due(self) -> float:
        return max(self._wanted, self._earliest, self._bucket.ready_at)

    def hurry(self, when: float) -> None:
        self._interval = 1.0
        self._wanted = min(self._wanted, when)

    def begin(self, now: float) -> None:
        self._bucket.take(now)
        self._wanted = math.inf

    def end(self, now: float, rows: int, *, idle: bool) -> None:
        # A look costs in proportion to its rows, so a gap that grows with them keeps the cost for each pod level.
        self._earliest = now + min(0.5 + rows / 200, SLOWEST_POLL)
        self._wanted = min(self._wanted, now + self._interval)
        self._interval = min(self._interval * 2.5, 300.0 if idle else self._slowest)


@dataclass
class _Gate:
    cause: Cause
    delay: float
    until: float


@dataclass
class _Lane:
    """Pods that Slurm would answer alike."""

    gates: dict[Scope, Hashable]
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)
    cause: Cause | None = None


class WaitingRoom:
    """Jobs that are yet to be submitted. One refusal holds back all that would meet the same, and one of them retries.

    A pod keeps its cause until it is submitted or there is another, so that a queue at its limit does not rewrite the
    status of thousands of pods for each job that ends.
    """

    def __init__(self, per_minute: int, tell: Callable[[str, Cause], None]) -> None:
        self._bucket = Bucket(60 / per_minute, max(per_minute // 30, 1))
        self._paced = Cause("SubmissionPaced", f"waiting for its turn: slurm.submits_per_minute is {per_minute}")
        self._tell = tell
        self._lanes: OrderedDict[Hashable, _Lane] = OrderedDict()
        self._lane_of: dict[str, Hashable] = {}
        self._gates: dict[Hashable, _Gate] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def add(self, key: str, request: JobRequest, *, persist: bool) -> None:
        flags = request.flags
        name = (tuple(flags.items()), request.time, persist)
        if self._lane_of.get(key) == name:
            return
        self.remove(key)
        limit = (flags.get("account"), flags.get("partition"), flags.get("qos"))
        lane = self._lanes.setdefault(name, _Lane({"all": "all", "limit": ("limit", limit), "request": name}))
        lane.keys[key] = None
        self._lane_of[key] = name
        if lane.cause:
            self._tell(key, lane.cause)

    def remove(self, key: str) -> None:
        name = self._lane_of.pop(key, None)
        if name:
            del self._lanes[name].keys[key]
            if not self._lanes[name].keys:
                del self._lanes[name]

    def next(self, now: float) -> str | float:
        """The key to submit now, which stays here until it is removed; or else the time at which to ask again."""
        soonest = math.inf
        for name, lane in self._lanes.items():
            gates = (self._gates[gate] for gate in lane.gates.values() if gate in self._gates)
            gate = max(gates, key=lambda gate: gate.until, default=None)
            if gate and gate.until > now:
                self._explain(lane, gate.cause)
                soonest = min(soonest, gate.until)
            elif self._bucket.ready_at > now:
                if self._bucket.ready_at > now + 1:
                    self.hold(self._paced)
                return self._bucket.ready_at
            else:
                self._bucket.take(now)
                self._lanes.move_to_end(name)
                return next(iter(lane.keys))
        return soonest

    def hold(self, cause: Cause) -> None:
        for lane in self._lanes.values():
            self._explain(lane, cause)

    def accepted(self, key: str) -> None:
        for gate in self._lanes[self._lane_of[key]].gates.values():
            self._gates.pop(gate, None)

    def block(self, key: str, scope: Scope, cause: Cause, now: float) -> None:
        name = self._lanes[self._lane_of[key]].gates[scope]
        self._gates = {name: gate for name, gate in self._gates.items() if gate.until > now - 600}
        delay = min(self._gates[name].delay * 2, _LAST_DELAY[scope]) if name in self._gates else _FIRST_DELAY[scope]
        self._gates[name] = _Gate(cause, delay, now + delay)

    def reopen(self, reason: str) -> None:
        """Let one job try at once, of those that are held back for this reason."""
        for gate in self._gates.values():
            if gate.cause.reason == reason:
                gate.until = min(gate.until, gate.until - gate.delay + 1)

    def _explain(self, lane: _Lane, cause: Cause) -> None:
        if lane.cause != cause:
            lane.cause = cause
            for key in lane.keys:
                self._tell(key, cause)
