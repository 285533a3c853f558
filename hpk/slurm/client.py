"""The few things that hpk asks of Slurm, each as one command."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client import Counter

from hpk.model.flags import Flags, flag_words
from hpk.model.site import Site
from hpk.slurm import commands, replies
from hpk.slurm.allocation import Allocation, read_allocation
from hpk.slurm.commands import NOT_FOUND, Result, Runner
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import SITE_FORMAT, read_site

log = logging.getLogger(__name__)
_CALLS = Counter("hpk_slurm_calls", "Calls of Slurm's programs", ["program"])
_IDS_IN_A_CALL = 1000


class Slurm:
    """No call raises, and each returns in bounded time."""

    def __init__(self, run: Runner = commands.run) -> None:
        self._run = run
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

    async def submit(self, script: Path, flags: Flags) -> Reply:
        words = flag_words(flags | {"parsable": None, "no-requeue": None})
        return replies.read_submission(await self.call(["sbatch", *words, str(script)], give_up_on=replies.RETRYING))

    async def queue(self, key_in: Callable[[str], str]) -> list[Row] | Unreachable:
        """All the user's jobs, with those that ended lately. `key_in` finds a job's key in its comment and command."""
        argv = ["squeue", "--me", "--all", "--states=all", "--noheader", f"--format={replies.QUEUE_FORMAT}"]
        result = await self.call(argv)
        return replies.read_queue(result.out, key_in) if _listed(result) else Unreachable(result.complaint)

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
