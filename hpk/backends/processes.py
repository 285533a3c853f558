"""Processes on this machine that run a pod's script, and outlive the kubelet."""

import asyncio
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpk.base.backoff import longer
from hpk.base.libc import pidfd_open
from hpk.state.layout import ClusterFolder, PodFolder


def spawn(argv: Sequence[str], folder: PodFolder, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start it in a session of its own, writing to the pod's output. Blocks, and raises OSError."""
    # Popen stops all threads until the program is loaded, so env finds and loads it, perhaps from a mount that hangs.
    argv = ["/usr/bin/env", *argv]
    with open(os.open(folder.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as output:
        # asyncio's subprocess would kill its child when the loop closes.
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", env=env, start_new_session=True
        )


def watch(child: subprocess.Popen[bytes], on_exit: Callable[[int], None]) -> None:
    """Call `on_exit` with the child's exit status, on the event loop."""
    loop = asyncio.get_running_loop()

    def check(delay: float) -> None:
        if (code := child.poll()) is None:
            loop.call_later(delay, check, longer(delay, 0.01, 5, 1.5))
        else:
            on_exit(code)

    def exited() -> None:
        loop.remove_reader(handle)
        os.close(handle)
        check(0.01)

    try:
        handle = pidfd_open(child.pid)
    except OSError:  # Linux is older than 5.3, or the process has no descriptor left.
        loop.call_soon(check, 0.1)
    else:
        loop.add_reader(handle, exited)


def script_runners(cluster: ClusterFolder) -> dict[int, str]:
    """The pod's UID for each process that `spawn` started for this cluster, now or before a restart."""
    found = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            if os.getsid(pid) != pid or os.stat(f"/proc/{pid}").st_uid != os.getuid():
                continue
            last = Path(os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").rpartition(b"\0")[2]))
        except OSError:
            continue
        if last == cluster.pod(last.parent.name).script:
            found[pid] = last.parent.name
    return found
