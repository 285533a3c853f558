"""Where a cluster's jobs go: to Slurm's queue, or for `hpk up --local` to plain processes."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from hpk.backends.processes import script_runners, spawn, watch
from hpk.base.threads import in_thread
from hpk.model.flags import Flags
from hpk.model.site import Site
from hpk.model.variables import JobVariables
from hpk.slurm.client import Slurm, output_pattern
from hpk.slurm.commands import clean_environment
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import this_machine
from hpk.state.layout import ClusterFolder, PodFolder

_KILL_WAIT = 30  # as Slurm's default


class JobQueue(Protocol):
    """No call raises, and each returns in bounded time."""

    async def site(self) -> Site | None: ...

    async def submit(self, folder: PodFolder, name: str, flags: Flags) -> Reply:
        """Run the folder's script. The folder's name is the job's key."""

    async def ready(self) -> None:
        """Wait until the queue can take another submission."""

    async def queue(self) -> list[Row] | Unreachable:
        """All the user's jobs, with those that ended lately."""

    async def history(self, ids: Sequence[str]) -> list[Row]:
        """What is still known of jobs that the queue no longer lists."""

    async def cancel(self, ids: Sequence[str]) -> None: ...

    async def interrupt(self, ids: Sequence[str]) -> None:
        """Send SIGUSR1 to the jobs' scripts."""


class SlurmQueue:
    """A comment tells the cluster's jobs from the user's other jobs."""

    def __init__(self, slurm: Slurm, folder: ClusterFolder, cluster_id: str) -> None:
        self._slurm = slurm
        self._one_at_a_time = asyncio.Lock()
        self._tag = f"hpk:{cluster_id}:"
        self._in_comment = re.compile(rf"{re.escape(self._tag)}([\w.-]+)")
        self._in_command = re.compile(rf"\|{re.escape(str(folder.root))}/(?:pods|slurm/pools)/([\w.-]+)/job\.sh\s*$")

    async def site(self) -> Site | None:
        return await self._slurm.site()

    async def submit(self, folder: PodFolder, name: str, flags: Flags) -> Reply:
        ours: Flags = {
            "comment": self._tag + folder.uid,
            "output": output_pattern(str(folder.output)),
            "open-mode": "append",  # A twin must not wipe the output of the job that runs the pod.
        }
        defaults: Flags = {"job-name": name, "chdir": str(folder.root)}
        async with self._one_at_a_time:
            return await self._slurm.submit(folder.script, defaults | flags | ours)

    async def ready(self) -> None:
        async with self._one_at_a_time:
            pass

    async def queue(self) -> list[Row] | Unreachable:
        return await self._slurm.queue(self._key_in)

    async def history(self, ids: Sequence[str]) -> list[Row]:
        return await self._slurm.history(ids)

    async def cancel(self, ids: Sequence[str]) -> None:
        await self._slurm.cancel(ids)

    async def interrupt(self, ids: Sequence[str]) -> None:
        await self._slurm.cancel(ids, "--batch", "--signal=USR1")

    def _key_in(self, text: str) -> str:
        """Some sites overwrite the comment. Then the script's path tells."""
        match = self._in_comment.search(text) or ("hpk:" not in text and self._in_command.search(text))
        return match[1] if match else ""


class LocalQueue:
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
