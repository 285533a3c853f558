"""Turns a probe's single results into a verdict."""

from dataclasses import replace

from hpk.base.frozen import frozen
from hpk.model.plan import Probe


@frozen
class Tally:
    verdict: bool | None  # None until a threshold is reached
    last: bool | None = None
    streak: int = 0


def count(tally: Tally, probe: Probe, passed: bool) -> Tally:
    tally = replace(tally, last=passed, streak=tally.streak + 1 if passed == tally.last else 1)
    threshold = probe.success_threshold if passed else probe.failure_threshold
    return replace(tally, verdict=passed) if tally.streak >= threshold else tally
