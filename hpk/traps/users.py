"""The user namespace that a container's thread is in, as the agent and the tracer see it."""

import fcntl
import os

from hpk.base import libc
from hpk.traps import threads
from hpk.traps.ids import Ids

_CAP_SETGID, _CAP_SETUID = 6, 7
_NS_GET_USERNS = 0xB701


def kernel_ids(thread: int) -> Ids | None:
    """Return the one uid and gid that the thread's namespace maps, or None if it has no maps yet."""
    found: list[bytes] = []
    for kind in ("uid", "gid"):
        with open(f"/proc/{thread}/{kind}_map", "rb", buffering=0) as file:
            found += file.read(64).split()[:1]
    return Ids.of(*map(int, found)) if len(found) == 2 else None


def has_capability_for(thread: int, call: str) -> bool:
    capability = _CAP_SETUID if call.endswith("uid") else _CAP_SETGID
    return bool(int(threads.status(thread, b"CapEff")[0], 16) >> capability & 1)


def must_not_join(thread: int, descriptor: int, kinds: int) -> bool:
    """Say whether a setns would take `crun exec` into the user namespace of a process that has left root.

    crun joins all the namespaces that the container's first process has now, and passes over one that gives EINVAL. The
    command must get the ids that the container began with, whose namespace is the one that owns its mounts.
    """
    if kinds == libc.CLONE_NEWUSER or len(threads.status(thread, b"NSpid")) > 1:  # `crun run`, or a container's own
        return False
    if kinds:  # If crun cannot join them all at once, it takes them one by one.
        return bool(kinds & libc.CLONE_NEWUSER)
    wanted = os.readlink(f"/proc/{thread}/fd/{descriptor}")
    if not wanted.startswith("user:"):
        return False
    with open(f"/proc/{thread}/ns/mnt", "rb") as mounts, open(fcntl.ioctl(mounts, _NS_GET_USERNS), "rb") as owner:
        return wanted != os.readlink(f"/proc/self/fd/{owner.fileno()}")
