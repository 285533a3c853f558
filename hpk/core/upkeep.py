"""When etcd is compacted and defragmented. hpk.etcd.upkeep carries it out.

The API server drops history after five to ten minutes, which is too late for large objects that change often, and it
never gives the room back. Dropping history makes watchers that lag list again, so a small etcd is left alone.
"""

from hpk.base.frozen import frozen

SLACK = 16 << 20  # less than this is not worth a compaction or a defragmentation
SNAPSHOT_COUNT = 500  # changes after which etcd lets go of the older part of its log
LARGE_CHANGE = 16 << 10


@frozen
class EtcdStatus:
    revision: int
    changes: int  # how many entries its log has had
    size: int  # of the database
    used: int  # the part of that which holds keys and their history
    full: bool = False  # its alarm is raised, so it refuses all changes


def history_has_grown(status: EtcdStatus, floor: int) -> bool:
    """`floor` is the least that was in use since the last compaction."""
    return status.used > floor + max(SLACK, floor // 2)


def is_hollow(status: EtcdStatus) -> bool:
    return status.size - status.used > max(SLACK, status.size // 2)


def log_is_heavy(freed: int, changes: int) -> bool:
    """Whether the changes that a defragmentation has cleared away were so large that etcd's memory of them matters."""
    return freed > 2 * SLACK and freed > changes * LARGE_CHANGE
