"""Reads what /proc says of processes, any of which may end while it is being read."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    zombie: bool
    parent: int
    cpu_seconds: float  # includes the time of the children that it has waited for


def read(path: str) -> bytes:
    """Return nothing if the process has gone."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 4096)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def stat(pid: int) -> Stat | None:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return Stat(fields[0] == b"Z", int(fields[1]), sum(map(int, fields[11:15])) / _TICKS)


def written(pid: int) -> int:
    """The bytes that it has passed to write calls, with those of the children that it has waited for."""
    fields = read(f"/proc/{pid}/io").partition(b"wchar:")[2].split()
    return int(fields[0]) if fields else 0


def is_nested(pid: int) -> bool:
    """Whether it is in a PID namespace below that of /proc."""
    return len(read(f"/proc/{pid}/status").partition(b"NSpid:")[2].partition(b"\n")[0].split()) > 1


def descendants(root: int) -> list[int]:
    children_of = _listed_children if os.path.exists("/proc/thread-self/children") else _children_by_scan()
    family = [root]
    for pid in family:
        family += children_of(pid)
    return family[1:]


def _listed_children(pid: int) -> list[int]:
    try:
        tasks = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for task in tasks for child in read(f"/proc/{pid}/task/{task}/children").split()]


def _children_by_scan() -> Callable[[int], list[int]]:
    children: dict[int, list[int]] = {}
    for pid in pids():
        if found := stat(pid):
            children.setdefault(found.parent, []).append(pid)
    return lambda pid: children.pop(pid, [])


def resident(pid: int) -> tuple[int, int]:
    """Return the bytes that are anonymous, and those mapped or shared. This is cheap, but counts shared pages whole."""
    fields = read(f"/proc/{pid}/statm").split()
    if not fields:
        return 0, 0
    total, mapped = int(fields[1]), int(fields[2])
    return (total - mapped) * PAGE, mapped * PAGE


def proportions(pid: int) -> tuple[int, int]:
    """Return its proportions of anonymous memory, and of shared memory and tmpfs files. This walks the page tables."""
    lines = (line.split() for line in read(f"/proc/{pid}/smaps_rollup").splitlines()[1:])
    sizes = {words[0]: int(words[1]) << 10 for words in lines}
    if b"Pss_Anon:" in sizes:
        return sizes[b"Pss_Anon:"], sizes[b"Pss_Shmem:"]
    anonymous = resident(pid)[0]
    return min(anonymous, sizes.get(b"Pss:", anonymous)), 0  # before Linux 5.3


def mappings(pid: int) -> Iterator[tuple[str, int]]:
    """Yield each mapping's name, as the process sees it, and its proportion of the pages that are not anonymous."""
    name, size = b"", 0
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as lines:
        for line in lines:
            if not line[:1].isupper():
                name = b"".join(line.rstrip(b"\n").split(None, 5)[5:])
            elif line.startswith(b"Pss:"):
                size = int(line.split()[1])
            elif line.startswith(b"Anonymous:") and (size := size - int(line.split()[1])) > 0:
                yield os.fsdecode(name), size << 10
