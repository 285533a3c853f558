"""The files in /sys/fs/cgroup from which programs such as the JVM, Go, Node and Ray learn their limits and their use.

A user can make no cgroup, so these are plain files that the agent writes. They follow the node's version of cgroups,
since programs take the version from /proc. hpk/agent/runtime/crun/system.py mounts them.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from hpk.agent.runtime.node import procfs
from hpk.model.plan import Container, Share
from hpk.state.files import rewrite

UNIFIED = ""  # the one hierarchy of version 2
_NO_LIMIT = (1 << 63) - procfs.PAGE  # as version 1 says it
_PERIOD, _LEAST_QUOTA = 100_000, 1000  # microseconds
_LEAST_SHARES, _MOST_SHARES = 2, 1 << 18


def hierarchies(memberships: str) -> list[str]:
    """From /proc/self/cgroup, those that hold limits. In version 1 each has a name such as memory or cpu,cpuacct."""
    names = [line.split(":")[1] for line in memberships.splitlines()]
    return [name for name in names if {"memory", "cpu", "cpuacct", "cpuset"} & set(name.split(","))] or [UNIFIED]


class CgroupFiles:
    """One run's files, with a folder for each hierarchy."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder = folder
        self._unified = names == [UNIFIED]
        self._homes = {controller: folder / name for name in names for controller in name.split(",")}
        self._written: dict[str, str] = {}
        self._limit, self._peak = _NO_LIMIT, 0
        self._usage = 0.0, 0
        for controller, home in self._homes.items():
            home.mkdir(exist_ok=True, parents=True)
            home.chmod(0o755)
            if controller not in (UNIFIED, home.name):
                (folder / controller).symlink_to(home.name)
        folder.chmod(0o755)

    def show_limits(self, container: Container, share: Share) -> None:
        """The pod's share of its job stands in for a limit that the container lacks."""
        memory, millicores = container.memory_limit or share.memory, container.cpu_limit or share.millicores
        self._limit = memory - memory % procfs.PAGE or _NO_LIMIT
        quota = max(millicores * _PERIOD // 1000, _LEAST_QUOTA) if millicores else 0
        shares = min(max(container.cpu_request * 1024 // 1000, _LEAST_SHARES), _MOST_SHARES)
        if self._unified:
            files: dict[str, object] = {
                "cgroup.controllers": "cpuset cpu memory",
                "cpu.max": f"{quota or 'max'} {_PERIOD}",
                "cpu.weight": 1 + (shares - _LEAST_SHARES) * 9999 // (_MOST_SHARES - _LEAST_SHARES),
                "memory.max": self._limit if memory else "max",
                "memory.high": "max",
                **dict.fromkeys(("memory.min", "memory.low", "memory.swap.max", "memory.swap.current"), 0),
            }
        else:
            files = {
                "cpu.cfs_quota_us": quota or -1,
                "cpu.cfs_period_us": _PERIOD,
                "cpu.shares": shares,
                "cpu.stat": "nr_periods 0\nnr_throttled 0\nthrottled_time 0",
                "memory.limit_in_bytes": self._limit,
                "memory.memsw.limit_in_bytes": self._limit,
                "memory.soft_limit_in_bytes": _NO_LIMIT,
                "memory.use_hierarchy": 1,
                "memory.swappiness": 0,
                "memory.failcnt": 0,
            }
        self._write(files)
        self.show_usage(*self._usage)

    def show_usage(self, cpu_seconds: float, memory: int) -> None:
        """The page cache is never charged, so readers that subtract it find none."""
        self._usage, self._peak = (cpu_seconds, memory), max(self._peak, memory)
        if self._unified:
            spent = round(cpu_seconds * 1e6)
            cpu = {"usage_usec": spent, "user_usec": spent, "system_usec": 0}
            files: dict[str, object] = {
                "cpu.stat": _table(cpu | dict.fromkeys(("nr_periods", "nr_throttled", "throttled_usec"), 0)),
                "memory.current": memory,
                "memory.peak": self._peak,
                "memory.stat": _table({"anon": memory, "file": 0, "inactive_file": 0, "active_file": 0}),
            }
        else:
            own = {"cache": 0, "rss": memory, "inactive_file": 0, "active_file": 0}
            limits = dict.fromkeys(("hierarchical_memory_limit", "hierarchical_memsw_limit"), self._limit)
            files = {
                "cpuacct.usage": round(cpu_seconds * 1e9),
                "cpuacct.stat": _table({"user": round(cpu_seconds * 100), "system": 0}),
                "memory.usage_in_bytes": memory,
                "memory.memsw.usage_in_bytes": memory,
                "memory.max_usage_in_bytes": self._peak,
                "memory.stat": _table(own | limits | {f"total_{key}": value for key, value in own.items()}),
            }
        self._write(files)

    def _write(self, files: Mapping[str, object]) -> None:
        for name, value in files.items():
            home, text = self._homes.get(UNIFIED if self._unified else name.partition(".")[0]), f"{value}\n"
            if home and text != self._written.get(name):
                with contextlib.suppress(OSError):  # The run may have ended, or its scratch folder have been purged.
                    rewrite(home / name, text)  # Go keeps the file open.
                    self._written[name] = text


def _table(values: Mapping[str, int]) -> str:
    return "\n".join(f"{key} {value}" for key, value in values.items())
