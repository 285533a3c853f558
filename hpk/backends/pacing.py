"""How often Slurm may be called. No I/O and no clock."""

import math

from hpk.base.backoff import longer

SLOWEST_POLL = 25.0  # With one retry of sbatch a minute, that makes at most 4 calls a minute.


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
    """Polls soon after anything happens, and ever more rarely while nothing does."""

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
        # A poll costs in proportion to its rows, so a gap that grows with them keeps the cost for each pod level.
        self._earliest = now + min(0.5 + rows / 200, SLOWEST_POLL)
        self._wanted = min(self._wanted, now + self._interval)
        self._interval = longer(self._interval, 1.0, 300.0 if idle else self._slowest, 2.5)
