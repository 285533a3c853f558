"""Runs the same batch scripts as plain processes, for `hpk up --local`."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence

from hpk.backends.processes import script_runners, spawn, watch
from hpk.base.threads import in_thread
from hpk.model.flags import Flags
from hpk.model.site import Site
from hpk.model.variables import JobVariables
from hpk.slurm.commands import clean_environment
from hpk.slurm.replies import Reply, Row
from hpk.slurm.site import this_machine
from hpk.state.layout import ClusterFolder, PodFolder

_KILL_WAIT = 30  # as Slurm's default


class Local:
    """A `JobQueue` in which nothing waits. A job's id is the process id of its script."""

    def __init__(self, folder: ClusterFolder, on_exit: Callable[[str], None]) -> None:
        self._folder, self._on_exit = folder, on_exit
        self._node = socket.gethostname().partition(".")[0]
        self._cancelled: dict[str, float] = {}

    async def site(self) -> Site:
        return this_machine()

    async def submit(self, folder: PodFolder, name: str, flags: Flags) -> Reply:
        argv = ["bash", "-c", 'HPK_JOB_ID=$$ exec bash "$0"', str(folder.script)]
        try:
            child = await in_thread(
                spawn, argv, folder, clean_environment() | JobVariables(node=self._node).environment()
            )
        except OSError as error:
            return Reply("full", f"cannot start a process: {error.strerror}")
        watch(child, lambda _: self._on_exit(folder.uid))
        return Reply("accepted", str(child.pid))

    async def ready(self) -> None:
        """Scripts start independently of each other."""

    async def queue(self) -> list[Row]:
        runners = await in_thread(script_runners, self._folder)
        rows = [Row(str(pid), "RUNNING", uid, nodes=self._node) for pid, uid in runners.items()]
        self._cancelled = {row.id: self._cancelled[row.id] for row in rows if row.id in self._cancelled}
        return rows

    async def history(self, ids: Sequence[str]) -> list[Row]:
        return []

    async def cancel(self, ids: Sequence[str]) -> None:
        now = time.monotonic()
        for job in ids:
            with contextlib.suppress(ProcessLookupError):
                if now - self._cancelled.setdefault(job, now) < _KILL_WAIT:
                    os.kill(int(job), signal.SIGTERM)
                else:
                    os.killpg(int(job), signal.SIGKILL)

    async def interrupt(self, ids: Sequence[str]) -> None:
        for job in ids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(job), signal.SIGUSR1)
