"""What processes cost, from /proc. As a program, it prints that for a job on the node that it runs on."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path


def cpu_seconds(pids: Iterable[int], *, children: bool = True) -> float:
    """`children` counts those that have ended and been waited for."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[11 : 15 if children else 13]) / os.sysconf(
        "SC_CLK_TCK"
    )


def megabytes(pids: Iterable[int], field: str) -> float:
    """The sum of a field of /proc/PID/status, such as RssAnon."""
    lines = (line.split() for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0] == f"{field}:") * 1024 / 1e6


def core_percent(pids: list[int], seconds: float) -> float:
    before = cpu_seconds(pids)
    time.sleep(seconds)
    return (cpu_seconds(pids) - before) / seconds * 100


def wait_until_quiet(pids: list[int]) -> None:
    """Until those processes have used almost no CPU for a second."""
    for _ in range(300):
        if core_percent(pids, 1) < 2:
            return


def machine_cpu_seconds() -> float:
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")


def own_tasks() -> int:
    """The processes and threads of this user on this node, which is what `ulimit -u` counts."""
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            count += len(os.listdir(process / "task")) if process.stat().st_uid == os.getuid() else 0
    return count


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _helpers_of(job: int) -> list[int]:
    """The job's batch script and all below it, bar the pod's own `sleep`."""
    parents, commands = {}, {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            parents[pid], commands[pid] = int(_stat(pid)[1]), Path(f"/proc/{pid}/cmdline").read_text()
    family = {pid for pid, command in commands.items() if f"job{job:05}/slurm_script" in command}
    while born := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= born
    return [pid for pid in family if commands[pid] and not commands[pid].startswith("sleep\0infinity")]


def main() -> None:
    pids, seconds = _helpers_of(int(sys.argv[1])), float(sys.argv[2])
    if not pids:
        sys.exit(f"job {sys.argv[1]} has no batch script on this node")
    cpu = core_percent(pids, seconds)
    print(json.dumps({"cpu": cpu, "anonymous": megabytes(pids, "RssAnon"), "peak": megabytes(pids, "VmHWM")}))


if __name__ == "__main__":
    main()
