"""Memory limits and usage figures, which hpk must work out itself, since it has no cgroup for a container.

A thread samples the containers' processes, and often if they have a limit. What is too brief to be sampled shows in the
peak resident size that the kernel reports when the container ends. Address space that is only reserved never counts.

Mapped files are not the container's memory, even where the node keeps them on a tmpfs, unless they lie in /dev/shm or
in a Memory emptyDir. Where a figure may include such files, the container gets the benefit of the doubt.
"""

import functools
import os
import re
import signal
import stat
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from hpk.agent.runtime.node import procfs
from hpk.agent.runtime.node.paths import in_root
from hpk.base.frozen import frozen
from hpk.base.shortage import start_thread_soon
from hpk.model.plan import Container

KILLED = 128 + signal.SIGKILL
APPTAINER_PEAK = 128 << 20  # more than Apptainer itself adds to the peak of a container that it starts
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0
_REFRESH_PAUSE = 1.0  # between the figures that containers are shown
_CPU_BUDGET = 0.001  # the part of one core that sampling may use
_EXACT_CPU_BUDGET = 0.01  # the same for exact counts
_SHARED_MEMORY = ("/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:")  # the kernel's names for what no folder holds
_MOST_FILES = 20_000  # to look at, when a peak is judged
_TICK = 0.02  # by which the times of one change to a folder may differ


@frozen
class Storage:
    """Where a container's files lie."""

    mounts: Mapping[str, bool]  # for each mount's path in the container, whether its files are memory
    sources: Sequence[Path] | None = ()  # the node's paths of all that is not memory, or None if they are not known


class Meter:
    """Measures one container. `overhead` is what its peak may include, besides the files in `storage`."""

    def __init__(
        self, list_pids: Callable[[], Sequence[int]], limit: int | None, overhead: int, storage: Storage | None = None
    ) -> None:
        self.limit = limit
        self.files: dict[Path, int] = {}  # by folder in memory, the bytes there that it is charged for
        self.on_usage: Callable[[float, int], None] | None = None  # hears of new figures, on the watchdog's thread
        self._highest_limit = limit  # None if it has ever had none
        self._shown = 0, 0  # the cheap estimate and the exact count, at the last refresh
        self._list_pids = list_pids
        self._overhead = overhead
        self._storage = storage or Storage({})
        self._began = time.time()
        self._pids: Sequence[int] = ()
        self._most_mapped = 0
        self._cpu_seconds = 0.0
        self._next_count = 0.0
        self._last_bound = 0

    def usage(self) -> tuple[float, int]:
        """Return the CPU seconds and the bytes of memory."""
        pids = self._list_pids()
        return self._cpu(pids), self._count(pids)

    def activity(self) -> tuple[float, int]:
        """Return the CPU seconds, and the bytes written to any file."""
        return self._cpu(self._pids), sum(map(procfs.written, self._pids))

    def relist(self) -> None:
        self._pids = self._list_pids()

    def set_limit(self, limit: int | None) -> None:
        self.limit, self._last_bound = limit, 0
        self._highest_limit = limit and self._highest_limit and max(limit, self._highest_limit)

    def refresh(self) -> None:
        """Pass on the figures. The costly count is made only if the memory has changed by more than a hundredth."""
        if self.on_usage:
            estimate = sum(sum(procfs.resident(pid)) for pid in self._pids) + self._in_files()
            if abs(estimate - self._shown[0]) > estimate / 100:
                self._shown = estimate, self._count(self._pids)
            self.on_usage(self._cpu(self._pids), self._shown[1])

    def holds_too_much(self) -> bool:
        """Whether its files in memory are over the limit by themselves."""
        return bool(self.limit and self._in_files() > self.limit)

    def is_over(self, *, new_processes: bool = False) -> bool:
        if new_processes or not self._pids:
            self.relist()
        if not (limit := self.limit):
            return False
        bound = self._in_files()
        for pid in self._pids:
            anonymous, mapped = procfs.resident(pid)
            bound += anonymous + mapped
            self._most_mapped = max(self._most_mapped, mapped)
            if anonymous > limit:
                return True
        # The sum counts files, and shared pages many times, so it only says when the costly count is worth making.
        if bound <= limit or bound == self._last_bound or time.monotonic() < self._next_count:
            return False
        began = time.thread_time()
        # Count twice, since the shared pages of a process that ends during a count may be charged again to others.
        over = all(self._count(self._pids) > limit for _ in range(2))
        self._next_count = time.monotonic() + (time.thread_time() - began) / _EXACT_CPU_BUDGET
        self._last_bound = bound
        return over

    def excess(self, peak: int) -> int:
        """Return how much of the kernel's figure mapped files must explain, if the container kept to its limit."""
        limit = self._highest_limit
        if not limit or self._most_mapped > limit / 2:  # It may have mapped still more, unseen.
            return 0
        return max(peak - self._most_mapped - self._overhead - limit, 0)

    def peaked_over(self, peak: int) -> bool:
        """Whether the peak is over the limit even if the container mapped every file that it has. This blocks."""
        excess, sources = self.excess(peak), self._storage.sources
        return excess > 0 and sources is not None and _hold_less(sources, excess, self._began)

    def _cpu(self, pids: Sequence[int]) -> float:
        seconds = sum(found.cpu_seconds for pid in pids if (found := procfs.stat(pid)))
        self._cpu_seconds = max(self._cpu_seconds, seconds)  # An exec's time leaves the sum when it ends.
        return self._cpu_seconds

    def _in_files(self) -> int:
        return sum(list(self.files.values()))

    def _count(self, pids: Sequence[int]) -> int:
        """The files that it has mapped may be those that it is charged for, so only the larger sum counts."""
        charges = [self._charge(pid) for pid in pids]
        return sum(own for own, _ in charges) + max(sum(mapped for _, mapped in charges), self._in_files())

    def _charge(self, pid: int) -> tuple[int, int]:
        """Return the memory that no folder holds, and what it has mapped of the folders that are memory."""
        anonymous, shared = procfs.proportions(pid)
        if not shared:
            return anonymous, 0
        root = Path(f"/proc/{pid}/root")
        try:
            mounts = {
                f"/{in_root(root, path).relative_to(root)}/": is_memory
                for path, is_memory in ({"/dev/shm": True} | dict(self._storage.mounts)).items()
            }
        except OSError:
            mounts = {}

        unnamed = in_folders = 0
        for name, size in procfs.mappings(pid):
            innermost = max((path for path in mounts if f"{name}/".startswith(path)), key=len, default=None)
            if innermost and mounts[innermost]:
                in_folders += size
            elif not innermost and name.startswith(_SHARED_MEMORY):
                unnamed += size
        unnamed = min(unnamed, shared)
        return anonymous + unnamed, min(in_folders, shared - unnamed)


def _hold_less(sources: Sequence[Path], size: int, since: float) -> bool:
    """Whether it is certain that the files at these paths have held less than `size` bytes."""
    linked: set[tuple[int, int]] = set()
    try:
        found = [(str(source), source.stat(), since) for source in sources if os.path.lexists(source)]
        for path, entry, parent_changed in found:
            if stat.S_ISDIR(entry.st_mode):
                with os.scandir(path) as listing:
                    inside = {each.path: each.stat(follow_symlinks=False) for each in islice(listing, _MOST_FILES)}
                found += [(name, each, entry.st_mtime) for name, each in inside.items()]
                # A change that made neither an entry nor the folder itself removed a file, whose size nobody knows.
                made = max((each.st_ctime for each in inside.values()), default=parent_changed)
                if entry.st_mtime > max(since, made + _TICK) or len(found) > _MOST_FILES:
                    return False
            elif stat.S_ISREG(entry.st_mode):
                identity = entry.st_size, entry.st_mtime_ns  # FUSE may give each hard link a number of its own.
                size -= 0 if entry.st_nlink > 1 and identity in linked else entry.st_size
                linked.add(identity)
                if size <= 0:
                    return False
    except OSError:
        return False
    return True


class Watchdog:
    """Samples meters on a thread, which costs far less than waking the event loop, and ends when none is left.

    `before` is called ahead of each round, and told whether that round refreshes the meters.
    """

    def __init__(self, before: Callable[[bool], None] = lambda refreshing: None) -> None:
        self._before = before
        self._watched: dict[Meter, Callable[[], object]] = {}
        self._lock = threading.Lock()
        self._running = False

    def watch(self, meter: Meter, on_over: Callable[[], object]) -> None:
        """`on_over` is called on the thread."""
        with self._lock:
            self._watched[meter] = on_over
            if not self._running:
                self._running = True
                start_thread_soon(self._run)

    def forget(self, meter: Meter) -> None:
        with self._lock:
            self._watched.pop(meter, None)

    def _run(self) -> None:
        newest, pause, settled, refresh_at = b"", _SHORTEST_PAUSE, False, 0.0
        while True:
            time.sleep(pause)
            began = time.thread_time()
            with self._lock:
                watched = list(self._watched.items())
                if not watched:
                    self._running = False
                    return
            previous, newest = newest, procfs.read("/proc/loadavg").rpartition(b" ")[2]
            # A new process may join its container a moment after its birth, so list the processes once more.
            relist, settled = newest != previous or not settled, newest == previous
            refreshing = time.monotonic() >= refresh_at
            if relist:
                for meter, _ in watched:
                    meter.relist()
            self._before(refreshing)
            for meter, on_over in watched:
                if meter.is_over():
                    self.forget(meter)
                    on_over()
            cost = time.thread_time() - began
            pause = min(max(cost / _CPU_BUDGET / (10 if relist else 1), _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if refreshing:
                for meter, _ in watched:
                    meter.refresh()
                cost = time.thread_time() - began - cost
                refresh_at = time.monotonic() + max(cost / _EXACT_CPU_BUDGET, _REFRESH_PAUSE)
            if not any(meter.limit for meter, _ in watched):
                pause = max(pause, _REFRESH_PAUSE)


def oom_score_adjustment(container: Container) -> int:
    """As a kubelet sets it, except that a user can only raise it, so a Guaranteed container keeps the agent's."""
    inherited = int(procfs.read("/proc/self/oom_score_adj") or 0)
    if container.qos == "Guaranteed":
        return inherited
    part = 1000 * container.memory_request // (os.sysconf("SC_PHYS_PAGES") * procfs.PAGE)
    return max(inherited, 1000 if container.qos == "BestEffort" else min(max(1000 - part, 3), 999))


class KernelKills:
    """Matches the kernel's out-of-memory kills with the runs that failed of them, since it only counts them."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self.mark = count()  # the count when a run last ended; a run that starts now has no part in those kills
        self._named = self._explained_to = self.mark
        self._explained = 0

    def unexplained(self) -> int:
        return self._count() - self._explained

    def settle(self, mark: int, *, failed: bool, suspect: bool) -> bool:
        """Note the end of a run that began at `mark`. Return whether it is `suspect`, and a kill is left for it.

        A run that fails explains the kills of its time, since the pod's restart policy then deals with them.
        """
        self.mark = self._count()
        if not failed:
            return False
        self._explained += max(self.mark - max(mark, self._explained_to), 0)
        self._explained_to = self.mark
        if killed := suspect and self.mark > max(mark, self._named):
            self._named = max(mark, self._named) + 1
        return killed


@functools.cache
def kernel_kills() -> KernelKills:
    """A process has one cgroup, and so one account of its kills."""
    return KernelKills(_count_kills)


def memory_kills() -> int:
    """Count the kernel's out-of-memory kills in the job's cgroup that no failed run explains."""
    return kernel_kills().unexplained()


def _count_kills() -> int:
    try:
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        if "memory" in groups:
            counters = Path(f"/sys/fs/cgroup/memory{groups['memory']}/memory.oom_control")
        else:
            counters = Path(f"/sys/fs/cgroup{groups['']}/memory.events")
        match = re.search(r"^oom_kill (\d+)", counters.read_text(), re.MULTILINE)
    except (OSError, KeyError):
        return 0
    return int(match[1]) if match else 0
