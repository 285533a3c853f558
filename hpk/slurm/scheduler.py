"""The few things that hpk asks of Slurm, each as one command."""

import logging
import re
import time
from collections.abc import Sequence
from typing import Protocol

from prometheus_client import Counter

from hpk.plan.flags import Flags, flag_words
from hpk.slurm import replies
from hpk.slurm.allocation import Allocation, read_allocation
from hpk.slurm.commands import NOT_FOUND, Result, Runner
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import SITE_FORMAT, Site, read_site
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
_CALLS = Counter("hpk_slurm_calls", "Calls of Slurm's programs", ["program"])
_IDS_IN_A_CALL = 1000


class Scheduler(Protocol):
    """No call raises, and each returns in bounded time."""

    async def site(self) -> Site | None: ...

    async def submit(self, folder: PodFolder, name: str, flags: Flags) -> Reply:
        """Run the folder's script. The folder's name is the job's key."""

    async def queue(self) -> list[Row] | Unreachable:
        """All the user's jobs, with those that ended lately."""

    async def history(self, ids: Sequence[str]) -> list[Row]:
        """What is still known of jobs that the queue no longer lists."""

    async def cancel(self, ids: Sequence[str]) -> None: ...

    async def interrupt(self, ids: Sequence[str]) -> None:
        """Send SIGUSR1 to the jobs' scripts."""


class Slurm:
    def __init__(self, folder: ClusterFolder, cluster_id: str, run: Runner) -> None:
        self._run = run
        self._tag = f"hpk:{cluster_id}:"
        self._in_comment = re.compile(rf"{re.escape(self._tag)}([\w.-]+)")
        self._in_command = re.compile(rf"\|{re.escape(str(folder.root))}/(?:pods|slurm/pools)/([\w.-]+)/job\.sh\s*$")
        self._has_accounting = True

    async def call(self, argv: Sequence[str], *, give_up_on: str = "") -> Result:
        _CALLS.labels(argv[0]).inc()
        result = await self._run(argv, give_up_on=give_up_on)
        if not result.ok:
            log.info("%s: %s", argv[0], result.complaint)
        return result

    async def site(self) -> Site | None:
        result = await self.call(["sinfo", "--noheader", "--exact", "--all", f"--format={SITE_FORMAT}"])
        site = read_site(result.out)
        return site if result.ok and site.partitions else None

    async def submit(self, folder: PodFolder, name: str, flags: Flags) -> Reply:
        ours: Flags = {
            "parsable": None,
            "no-requeue": None,
            "comment": self._tag + folder.uid,
            "output": output_pattern(str(folder.output)),
            "open-mode": "append",  # a twin must not wipe the output of the job that runs the pod
        }
        words = flag_words({"job-name": name, "chdir": str(folder.root)} | flags | ours)
        result = await self.call(["sbatch", *words, str(folder.script)], give_up_on=replies.RETRYING)
        return replies.read_submission(result)

    async def queue(self) -> list[Row] | Unreachable:
        argv = ["squeue", "--me", "--all", "--states=all", "--noheader", f"--format={replies.QUEUE_FORMAT}"]
        result = await self.call(argv)
        return replies.read_queue(result.out, self._key_in) if _listed(result) else Unreachable(result.complaint)

    def _key_in(self, text: str) -> str:
        """Some sites overwrite the comment. Then the script's path tells."""
        match = self._in_comment.search(text) or ("hpk:" not in text and self._in_command.search(text))
        return match[1] if match else ""

    async def history(self, ids: Sequence[str]) -> list[Row]:
        rows: list[Row] = []
        for some in _batches(ids):
            if self._has_accounting:
                options = ["--allocations", "--noheader", "--parsable2", f"--format={replies.HISTORY_FORMAT}"]
                result = await self.call(["sacct", *options, f"--jobs={','.join(some)}"])
                self._has_accounting = result.code != NOT_FOUND and "storage is disabled" not in result.err
                rows += replies.read_history(result.out)
        return rows

    async def cancel(self, ids: Sequence[str], *options: str) -> None:
        for some in _batches(ids):
            await self.call(["scancel", "--quiet", *options, *some])

    async def interrupt(self, ids: Sequence[str]) -> None:
        await self.cancel(ids, "--batch", "--signal=USR1")

    async def steps(self) -> set[str] | None:
        """The ids of the user's live steps. None if Slurm does not answer.

        A step of an array's task is not listed under the task's own job id, so it comes as *.STEP.
        """
        result = await self.call(["squeue", "--me", "--all", "--steps", "--noheader", "--format=%i"])
        return {re.sub(r"^\d+[_+]\d+", "*", step) for step in result.out.split()} if _listed(result) else None

    async def allocation(self, job_id: str, site: Site) -> Allocation | None:
        result = await self.call(["scontrol", "--details", "show", "job", job_id])
        return read_allocation(job_id, result.out, time.time(), site.memory // max(site.cpus, 1))


def output_pattern(path: str) -> str:
    """The pattern that Slurm expands to this path. One backslash turns expansion off, and is dropped."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _listed(result: Result) -> bool:
    """An empty list means that every job is gone, so it must be beyond doubt."""
    return result.ok and bool(result.out.strip() or "error" not in result.err)


def _batches(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + _IDS_IN_A_CALL] for start in range(0, len(ids), _IDS_IN_A_CALL)]
