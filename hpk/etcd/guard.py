"""Becomes etcd, unless its files are damaged. Its arguments are the state folder and etcd's command line.

The supervisor starts etcd through this each time, so files that are lost while the cluster runs are noticed too.
"""

import contextlib
import ctypes
import os
import resource
import struct
import sys
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.libc import LIBC, checked, prctl
from hpk.etcd import backups, store
from hpk.etcd.health import require_intact
from hpk.state import spared
from hpk.state.layout import ClusterFolder

ETCD_CLIENTS, ETCD_PEERS = "etcd:0", "etcd-peers:0"  # names of Unix sockets; etcd insists that they look like this
PYTHONS_LIBRARIES = "LD_LIBRARY_PATH"  # A module's Python may need it to start, and etcd must not get it.
_QUOTA, _HEADROOM = 2 << 30, 128 << 20
_FALLOCATE = {"x86_64": 285, "aarch64": 47, "ppc64le": 309}
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2


def main() -> None:
    folder, command = ClusterFolder(Path(sys.argv[1])), sys.argv[2:]
    try:
        if f"--data-dir={folder.etcd}" in command:  # A temporary cluster keeps its objects elsewhere.
            check_files(folder)
    except (HpkError, OSError) as error:
        sys.exit(f"error: {error}")
    size = 0
    with contextlib.suppress(OSError):
        for spare in (folder.etcd / store.LOG).glob("*.tmp"):  # the next file of the log, which may be preallocated
            spare.unlink()
        size = (folder.etcd / store.DATABASE).stat().st_size
    with contextlib.suppress(OSError, KeyError):  # Without the filter, etcd only takes more room.
        _skip_preallocation()
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    os.environ.pop(PYTHONS_LIBRARIES, None)
    os.execv(command[0], [*command, f"--quota-backend-bytes={quota(size, address_space)}"])


def check_files(folder: ClusterFolder) -> None:
    """Files that are older than a backup may be a copy that someone has put back, which lacks the newer pods."""
    revision = require_intact(folder)
    for path in backups.kept(folder)[:1]:
        with contextlib.suppress(HpkError):
            if revision is not None and revision < backups.read_header(path).revision:
                spared.spare_all(folder)


def quota(size: int, address_space: int) -> int:
    """etcd maps its quota into memory, or 10 GiB if it is given none. A full database gets room for deletions."""
    usual = _QUOTA if address_space == resource.RLIM_INFINITY else min(_QUOTA, address_space // 5)
    return max(usual, size + _HEADROOM)


def _skip_preallocation() -> None:
    """etcd allocates two files of 64 MB for its log, and has no flag against it. This makes `fallocate` do nothing.

    The log then grows as it is written, and hpk.etcd.upkeep keeps a little room reserved after its end.
    """
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    succeed_at_once, allow = 0x50000, 0x7FFF0000
    steps = (
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, _FALLOCATE[os.uname().machine]),
        (answer, 0, 0, succeed_at_once),
        (answer, 0, 0, allow),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    checked(LIBC.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program))
