"""The core-hours that a cluster's jobs have used."""

import logging
from collections.abc import Iterable
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.slurm.replies import Row
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)


@frozen
class Charge:
    cpus: int
    elapsed: int
    at: float  # seconds since the epoch


@frozen
class Usage:
    core_seconds: int = 0
    jobs: dict[str, Charge] = field(default_factory=dict)  # what that sum holds of the jobs that Slurm still lists

    @property
    def core_hours(self) -> float:
        return self.core_seconds / 3600

    def after(self, rows: Iterable[Row], now: float) -> "Usage":
        total, jobs = self.core_seconds, {}
        for row in rows:
            old = self.jobs.get(row.id)
            if row.elapsed > (old.elapsed if old else 0):
                total += row.cpus * (row.elapsed - (old.elapsed if old else 0))
                jobs[row.id] = Charge(row.cpus, row.elapsed, now)
            elif old:
                jobs[row.id] = old
        return Usage(total, jobs)


def load_usage(folder: ClusterFolder) -> Usage:
    """As of the kubelet's last poll of the queue. Raises OSError."""
    try:
        return read_record(folder.usage, Usage) or Usage()
    except BadRecordError as error:
        log.warning("core-hours are counted anew: %s", error)
        return Usage()


def read_usage(folder: ClusterFolder) -> Usage:
    """As `load_usage`, for commands, which only show the figure."""
    try:
        return load_usage(folder)
    except OSError as error:
        log.warning("cannot read the core-hours: %s", error)
        return Usage()
