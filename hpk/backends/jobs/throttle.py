"""Decides which waiting job may be submitted next. No I/O and no clock."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from hpk.backends.line import JobKind, Lane, WaitingLine
from hpk.backends.pacing import Bucket
from hpk.base.backoff import longer
from hpk.model.cause import Cause

Scope = Literal["all", "limit", "request"]  # every job, those under one submit limit, or those with the same flags

_DELAYS = {"all": (3.0, 60.0), "limit": (3.0, 60.0), "request": (10.0, 300.0)}  # the first and the longest


@dataclass
class _Gate:
    cause: Cause
    delay: float
    until: float


@dataclass
class _Setback:
    scope: Scope
    at: float
    overtaken: bool  # Another kind of job in that scope has been accepted since.


class Throttle:
    """One refusal closes a gate on all jobs that would meet the same refusal, and only one of them tries again."""

    def __init__(self, line: WaitingLine, per_minute: int) -> None:
        self._line = line
        self._bucket = Bucket(60 / per_minute, max(per_minute // 30, 1))
        self._paced = Cause("SubmissionPaced", f"waiting for its turn: slurm.submits_per_minute is {per_minute}")
        self._gates: dict[Hashable, _Gate] = {}
        self._setbacks: dict[JobKind, _Setback] = {}

    def next(self, now: float) -> Lane[JobKind] | float:
        """The lane whose first entry is to be submitted now, or else the time at which to ask again."""
        soonest = math.inf
        for lane in (lane for lane in self._line.jobs.values() if lane.first()):
            gates = (self._gates[name] for name in _gate_names(lane.kind).values() if name in self._gates)
            gate = max(gates, key=lambda gate: gate.until, default=None)
            if gate and gate.until > now:
                self._line.explain(lane, gate.cause)
                soonest = min(soonest, gate.until)
            elif self._bucket.ready_at > now:
                if self._bucket.ready_at > now + 1:
                    self.hold(self._paced)
                return self._bucket.ready_at
            else:
                self._bucket.take(now)
                self._line.jobs.move_to_end(lane.kind)
                return lane
        return soonest

    def hold(self, cause: Cause) -> None:
        for lane in self._line.jobs.values():
            self._line.explain(lane, cause)

    def accepted(self, kind: JobKind) -> None:
        names = _gate_names(kind).values()
        for name in names:
            self._gates.pop(name, None)
        self._setbacks.pop(kind, None)
        for other, setback in self._setbacks.items():
            setback.overtaken |= _gate_names(other)[setback.scope] in names

    def block(self, kind: JobKind, scope: Scope, cause: Cause, now: float) -> None:
        """If other kinds have been accepted since this one last met the same answer, the answer is for it alone."""
        self._setbacks = {other: each for other, each in self._setbacks.items() if each.at > now - 600}
        last = self._setbacks.get(kind)
        alone = last is not None and last.scope == scope and last.overtaken
        self._setbacks[kind] = _Setback(scope, now, alone)
        name = _gate_names(kind)["request" if alone else scope]
        self._gates = {name: gate for name, gate in self._gates.items() if gate.until > now - 600}
        delay = longer(self._gates[name].delay if name in self._gates else 0, *_DELAYS[scope])
        self._gates[name] = _Gate(cause, delay, now + delay)

    def reopen(self, reason: str) -> None:
        """Of the jobs that are held back for this reason, let one try at once."""
        for gate in self._gates.values():
            if gate.cause.reason == reason:
                gate.until = min(gate.until, gate.until - gate.delay + 1)


def _gate_names(kind: JobKind) -> dict[Scope, Hashable]:
    limit = tuple(map(dict(kind.flags).get, ("account", "partition", "qos")))
    return {"all": "all", "limit": limit, "request": kind}
