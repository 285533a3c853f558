"""Where a cluster's jobs go: Slurm's queue, in which a comment tells them from the user's other jobs."""

import asyncio
import re
from collections.abc import Sequence
from typing import Protocol

from hpk.model.flags import Flags
from hpk.model.site import Site
from hpk.slurm.client import Slurm, output_pattern
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.state.layout import ClusterFolder, PodFolder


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
