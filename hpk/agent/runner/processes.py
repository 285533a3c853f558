"""Finds and awaits the processes of pods, which need not be the runner's children."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from hpk.agent.runtime.node import procfs
from hpk.base.libc import pidfd_open
from hpk.state.layout import ClusterFolder

_POLL_SECONDS = 0.5


def last_arguments() -> Iterator[tuple[int, str]]:
    """The last argument of each of this user's processes."""
    for pid in procfs.pids():
        try:
            if os.stat(f"/proc/{pid}").st_uid == os.getuid():
                yield pid, os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").rpartition(b"\0")[2])
        except OSError:
            continue


def find_pods(cluster: ClusterFolder) -> dict[str, int]:
    """A process for each pod on this node, by key. A pod's srun, its script and its keeper all name the script."""
    found: dict[str, set[int]] = {}
    for pid, last in last_arguments():
        if (path := Path(last)) == cluster.pod(path.parent.name).script:
            found.setdefault(path.parent.name, set()).add(pid)
    return {key: min(pids, key=lambda pid: _parent(pid) in pids) for key, pids in found.items()}


def _parent(pid: int) -> int:
    stat = procfs.stat(pid)
    return stat.parent if stat else 0


async def until_ended(pid: int) -> None:
    try:
        handle = pidfd_open(pid)
    except OSError:  # It has gone, or Linux is older than 5.3.
        while (stat := procfs.stat(pid)) and not stat.zombie:
            await asyncio.sleep(_POLL_SECONDS)
        return
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(handle, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)
