"""What all benchmarks share: interleaving, medians, spread, and the rows of the report."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """The spread runs from the first quartile to the third."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def low(self) -> float:
        return self._quartiles()[0]

    @property
    def high(self) -> float:
        return self._quartiles()[-1]

    def overlaps(self, other: "Sample") -> bool:
        """The two differ by no more than their noise."""
        return self.low <= other.high and other.low <= self.high

    def _quartiles(self) -> Sequence[float]:
        return statistics.quantiles(self.values, n=4, method="inclusive") if len(self.values) > 1 else self.values


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    measured: Sample
    baseline: Sample | None = None
    target: str = ""
    met: bool | None = None


def interleave(measurements: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Sample]:
    """Take each measurement once a round. The order rotates, so that drift and warm caches favour none."""
    names = list(measurements)
    values: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            values[name].append(measurements[name]())
    return {name: Sample(taken) for name, taken in values.items()}


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
