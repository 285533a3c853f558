"""The core-hours and GPU-hours that a cluster's jobs have used."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.model.hostlist import expand_hosts
from hpk.slurm.replies import Row
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)


@frozen
class Charge:
    cpus: int
    elapsed: int
    at: float  # seconds since the epoch
    gpus: int = 0


@frozen
class Usage:
    core_seconds: int = 0
    jobs: dict[str, Charge] = field(default_factory=dict)  # what that sum holds of the jobs that Slurm still lists
    gpu_seconds: int = 0

    @property
    def core_hours(self) -> float:
        return self.core_seconds / 3600

    @property
    def gpu_hours(self) -> float:
        return self.gpu_seconds / 3600

    def after(self, rows: Iterable[Row], node_gpus: Callable[[str], int], now: float) -> "Usage":
        """squeue does not show every way of asking for GPUs, so `node_gpus` tells them from a job's key."""
        cores, gpus, jobs = self.core_seconds, self.gpu_seconds, {}
        for row in rows:
            old = self.jobs.get(row.id)
            more = row.elapsed - (old.elapsed if old else 0)
            if more > 0 or (row.nodes and not old):
                held = old.gpus if old else node_gpus(row.key) * max(len(expand_hosts(row.nodes)), 1)
                cores, gpus = cores + row.cpus * more, gpus + held * more
                jobs[row.id] = Charge(row.cpus, row.elapsed, now, held)
            elif old:
                jobs[row.id] = old
        return Usage(cores, jobs, gpus)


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
