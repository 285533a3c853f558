"""Memory limits and usage figures, which hpk must work out itself, since it has no cgroup for a container.

A thread samples the processes of the containers that have a limit. What is too brief to be sampled shows in the
peak resident size that the kernel reports when the container ends. Address space that is only reserved never counts.
"""

import re
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.node import procfs

KILLED = 128 + signal.SIGKILL
APPTAINER_PEAK = 128 << 20  # more than Apptainer itself adds to the peak of a container that it starts
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0
_CPU_BUDGET = 0.001  # the part of one core that sampling may use
_EXACT_CPU_BUDGET = 0.01  # the same for exact counts


class Meter:
    """Measures one container. `file_allowance` is how much of its image it may map without a sample showing it."""

    def __init__(self, list_pids: Callable[[], Sequence[int]], limit: int | None, file_allowance: int) -> None:
        self.limit = limit
        self._list_pids = list_pids
        self._file_allowance = file_allowance
        self._pids: Sequence[int] = ()
        self._most_mapped = 0
        self._cpu_seconds = 0.0
        self._next_count = 0.0
        self._last_bound = 0

    def usage(self) -> tuple[float, int]:
        """Return the CPU seconds and the bytes of memory."""
        pids = self._list_pids()
        seconds = sum(stat.cpu_seconds for pid in pids if (stat := procfs.stat(pid)))
        self._cpu_seconds = max(self._cpu_seconds, seconds)  # An exec's time leaves the sum when it ends.
        return self._cpu_seconds, sum(map(procfs.unreclaimable, pids))

    def is_over(self, *, new_processes: bool) -> bool:
        assert self.limit
        if new_processes or not self._pids:
            self._pids = self._list_pids()
        bound = 0
        for pid in self._pids:
            anonymous, mapped = procfs.resident(pid)
            bound += anonymous + mapped
            self._most_mapped = max(self._most_mapped, mapped)
            if anonymous > self.limit:
                return True
        # The sum counts files, and shared pages many times, so it only says when the costly count is worth making.
        if bound <= self.limit or bound == self._last_bound or time.monotonic() < self._next_count:
            return False
        began = time.thread_time()
        # Count twice, since the shared pages of a process that ends during a count may be charged again to others.
        over = all(sum(map(procfs.unreclaimable, self._pids)) > self.limit for _ in range(2))
        self._next_count = time.monotonic() + (time.thread_time() - began) / _EXACT_CPU_BUDGET
        self._last_bound = bound
        return over

    def peaked_over(self, peak: int) -> bool:
        """Judge the kernel's figure. It includes mapped files, which a cgroup would drop instead of killing."""
        if not self.limit or self._most_mapped > self.limit / 2:  # It may have mapped still more, unseen.
            return False
        return peak - self._most_mapped - self._file_allowance > self.limit


class Watchdog:
    """Samples meters on a thread, which costs far less than waking the event loop, and ends when none is left."""

    def __init__(self) -> None:
        self._watched: dict[Meter, Callable[[], object]] = {}
        self._lock = threading.Lock()
        self._running = False

    def watch(self, meter: Meter, on_over: Callable[[], object]) -> None:
        """`on_over` is called on the thread."""
        with self._lock:
            self._watched[meter] = on_over
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, daemon=True).start()

    def forget(self, meter: Meter) -> None:
        with self._lock:
            self._watched.pop(meter, None)

    def _run(self) -> None:
        newest, pause, settled = b"", _SHORTEST_PAUSE, False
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
            for meter, on_over in watched:
                if meter.is_over(new_processes=relist):
                    self.forget(meter)
                    on_over()
            cost = time.thread_time() - began
            pause = min(max(cost / _CPU_BUDGET / (10 if relist else 1), _SHORTEST_PAUSE), _LONGEST_PAUSE)


def memory_kills() -> int:
    """Count the kernel's out-of-memory kills in the job's cgroup, or return 0 if there is none to read."""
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
