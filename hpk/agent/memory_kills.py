"""Counts the kernel's out-of-memory kills in the job's cgroup."""

import re
from pathlib import Path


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
