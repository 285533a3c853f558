"""What others than the control plane read of its lease: when cluster.lifetime is over. Every function here blocks."""

import os

from hpk.base.frozen import frozen
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder


@frozen
class _End:
    deadline: float = 0  # as in the lease's stop request


def lease_numbers(folder: ClusterFolder) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder.leases) if name.isdigit()]
    except FileNotFoundError:
        return []


def read_end(folder: ClusterFolder) -> float:
    """In seconds since the epoch, or 0 for never. Raises OSError or BadRecordError."""
    end = read_record(folder.lease(max(lease_numbers(folder), default=0)).stop_request, _End)
    return end.deadline if end else 0
