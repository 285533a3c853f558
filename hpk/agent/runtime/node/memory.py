"""Memory limits and usage figures, with no cgroup.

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
_SHARE_OF_A_CORE = 0.001
_EXACT_SHARE_OF_A_CORE = 0.01


class Meter:
    """`list_pids` lists the container's processes. `file_allowance` is how much it may map unseen from its image."""

    def __init__(self, list_pids: Callable[[], Sequence[int]], limit: int | None, file_allowance: int) -> None:
        self.limit = limit
        self._list_pids = list_pids
        self._file_allowance = file_allowance
        self._pids: Sequence[int] = ()
        self._most_mapped = 0
        self._cpu_seconds = 0.0
        self._doubt_until = 0.0
        self._last_bound = 0

    def usage(self) -> tuple[float, int]:
        """CPU seconds and bytes."""
        pids = self._list_pids()
        seconds = sum(stat.cpu_seconds for pid in pids if (stat := procfs.stat(pid)))
        self._cpu_seconds = max(self._cpu_seconds, seconds)  # the time of an exec leaves the sum when it ends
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
        if bound <= self.limit or bound == self._last_bound or time.monotonic() < self._doubt_until:
            return False
        began = time.thread_time()
        # Twice, since a process that ends during a count leaves its share to others that are counted later.
        over = all(sum(map(procfs.unreclaimable, self._pids)) > self.limit for _ in range(2))
        self._doubt_until = time.monotonic() + (time.thread_time() - began) / _EXACT_SHARE_OF_A_CORE
        self._last_bound = bound
        return over

    def peaked_over(self, peak: int) -> bool:
        """The peak includes mapped files, which the kernel would have dropped instead of killing."""
        if not self.limit or self._most_mapped > self.limit / 2:  # it was mapping much, and may have gone on
            return False
        return peak - self._most_mapped - self._file_allowance > self.limit


class Watchdog:
    """Its thread runs only while there is a limit to enforce, and costs far less than waking the event loop."""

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
            # A new process may join its container a moment after its birth, so look once more.
            look, settled = newest != previous or not settled, newest == previous
            for meter, on_over in watched:
                if meter.is_over(new_processes=look):
                    self.forget(meter)
                    on_over()
            cost = time.thread_time() - began
            pause = min(max(cost / _SHARE_OF_A_CORE / (10 if look else 1), _SHORTEST_PAUSE), _LONGEST_PAUSE)


def memory_kills() -> int:
    """0 where there is no cgroup to read."""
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
