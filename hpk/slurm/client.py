"""Everything that hpk asks of Slurm's controller. No other module submits a job.

A back end calls `submit`, and settles a doubtful reply with its ledger. Callers without a ledger call `submit_once`.
"""

import asyncio
import contextlib
import functools
import logging
import os
import pwd
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpk.base.threads import in_thread
from hpk.model.flags import Flags, flag_words
from hpk.model.site import Site
from hpk.slurm import commands, replies
from hpk.slurm.allocation import Allocation, read_allocation
from hpk.slurm.commands import NOT_FOUND, Result, Runner
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import SITE_FORMAT, own_groups, read_site

log = logging.getLogger(__name__)

PROGRAMS = ("sbatch", "squeue", "scancel")  # those that a cluster cannot do without
OWN_LIMITS: Flags = {"propagate": "NONE"}  # Without it, the ulimits of a login shell follow a job or step.
_SEARCH_PAUSES = (0, 1, 2, 4, 8)  # seconds before each search for a job whose submission is in doubt
_IDS_IN_A_CALL = 1000
_TAG_FORMAT = "%i|%j|%k|%o"


class Slurm:
    """No call raises, and each returns in bounded time. `open_client` makes the one that the settings ask for."""

    def __init__(self, run: Runner = commands.run, cluster: str = "", no_steps: str = "") -> None:
        self.no_steps = no_steps  # why srun cannot be used beside this client, if it cannot
        self._run = run
        self.cluster_flags = [f"--clusters={cluster}"] if cluster else []  # srun needs them too
        self._has_accounting = True
        self._calls = _call_counter()

    async def call(self, argv: Sequence[str], *, give_up_on: str = "") -> Result:
        self._calls.labels(argv[0]).inc()
        cluster = [] if argv[0] == "sacctmgr" else self.cluster_flags  # The database serves all clusters.
        result = replies.without_headers(await self._run([argv[0], *cluster, *argv[1:]], give_up_on=give_up_on))
        if not result.ok:
            log.info("%s: %s", argv[0], result.complaint)
        return result

    async def site(self) -> Site | None:
        """None unless Slurm lists partitions. A site that withholds the rest is taken to have no rules."""
        nodes, partitions, config = await asyncio.gather(
            self.call(["sinfo", "--noheader", "--exact", "--all", f"--format={SITE_FORMAT}"]),
            self.call(["scontrol", "--all", "--oneliner", "show", "partition"]),
            self.call(["scontrol", "show", "config"]),
        )
        site = read_site(nodes.out, partitions.out, config.out)
        if any(each.groups for each in site.partitions):
            site = replace(site, groups=await in_thread(own_groups))
        if any(each.accounts or each.denied_accounts for each in site.partitions):
            with contextlib.suppress(TimeoutError, KeyError):
                async with asyncio.timeout(2):  # slurmdbd can be away while jobs run.
                    user = (await in_thread(pwd.getpwuid, os.getuid())).pw_name
                    found = await self.call(["sacctmgr", "-nP", "show", "user", user, "format=DefaultAccount"])
                    site = replace(site, account=found.out.strip().rpartition("\n")[2] if found.ok else "")
        if site.partitions and not site.chosen(None):
            site = replace(site, picks_partition=not replies.asks_for_partition(await self.dry_run({"nodes": "1"})))
        return site if nodes.ok and site.partitions else None

    async def version(self) -> Result:
        return await self.call(["sbatch", "--version"])

    async def partition_names(self) -> Result:
        return await self.call(["sinfo", "--noheader", "--format=%P"])

    async def submit(self, script: Path, flags: Flags) -> Reply:
        return await self._reply(await self._sbatch(script, flags, give_up_on=replies.RETRYING), flags, script)

    async def dry_run(self, flags: Flags, script: Path | str = "true") -> Reply:
        """Whether Slurm would take such a job. None is left behind."""
        result = await self._sbatch(script, flags | {"test-only": None}, give_up_on=replies.RETRYING)
        return Reply("refused", result.complaint) if result.code == NOT_FOUND else replies.read_dry_run(result)

    async def submit_once(self, script: Path | str, flags: Flags, tag: str, *, retry: bool = False) -> Reply:
        """Submit a script's file, or a line of shell code. If the reply is lost, find the job by its unique `tag`.

        If the result is still in doubt, the job may yet appear. With `retry`, which is for another call with the same
        tag, nothing is submitted unless Slurm answers and does not list such a job.
        """
        if retry and (earlier := await self._find(tag)):
            return earlier
        flags = flags | {"comment": tag}
        result = await self._sbatch(script, flags)
        reply = await self._reply(result, flags, script)
        if result.code == NOT_FOUND:
            return Reply("refused", reply.text)
        # An sbatch that was ended while it retried may have got through at the last moment.
        if reply.kind == "doubt" or (reply.kind == "full" and result.code is None):
            for pause in _SEARCH_PAUSES:
                await asyncio.sleep(pause)
                if (found := await self._find(tag)) and found.kind == "accepted":
                    return found
        return reply

    async def queue(self, key_in: Callable[[str], str]) -> list[Row] | Unreachable:
        """All the user's jobs, with those that ended lately. `key_in` finds a job's key in its comment and command."""
        return _rows(await self._squeue("--states=all"), key_in)

    async def jobs_named(self, name: str) -> list[Row] | Unreachable:
        """The user's jobs of that name that have not ended."""
        return _rows(await self._squeue(f"--name={name}"))

    async def job(self, job_id: str) -> Row | Unreachable:
        """One job. Its state is empty once Slurm has forgotten it."""
        result = await self._squeue("--states=all", f"--jobs={job_id}")
        rows = [] if "Invalid job id" in result.err else _rows(result)
        return rows if isinstance(rows, Unreachable) else min(rows, key=lambda row: row.over, default=Row(job_id, ""))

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

    async def cancel_named(self, name: str, *options: str) -> None:
        await self.call(["scancel", f"--user={os.getuid()}", f"--name={name}", *options])

    async def allocation(self, job_id: str, site: Site) -> Allocation | None:
        result = await self.call(["scontrol", "--details", "show", "job", job_id])
        return read_allocation(job_id, result.out, time.time(), site.memory // max(site.cpus, 1))

    async def _sbatch(self, script: Path | str, flags: Flags, give_up_on: str = "") -> Result:
        words = flag_words(OWN_LIMITS | flags | {"parsable": None, "no-requeue": None})
        last = str(script) if isinstance(script, Path) else f"--wrap={script}"
        return await self.call(["sbatch", *words, last], give_up_on=give_up_on)

    async def _reply(self, result: Result, flags: Flags, script: Path | str) -> Reply:
        """A site's banner may hold numbers. Then the queue tells which of them, if any, is the job."""
        reply = replies.read_submission(result)
        if reply.kind != "accepted" and (ids := replies.possible_ids(result)):
            marks = [mark for mark in (flags.get("comment"), isinstance(script, Path) and str(script)) if mark]
            pattern = "|".join(rf"{re.escape(mark)}\b" for mark in marks) or "(?!)"
            listing = await self._squeue("--states=all", fields=_TAG_FORMAT)
            lines = [line for line in listing.out.split("\n") if line.partition("|")[0] in ids]
            marked = [line for line in lines if re.search(pattern, line)]
            if marked or (result.ok and len(ids) == len(lines) == 1):  # Some sites overwrite the comment.
                return Reply("accepted", (marked or lines)[0].partition("|")[0])
            if result.ok and not _listed(listing):
                return Reply("doubt", reply.text)
        return reply

    async def _squeue(self, *selection: str, fields: str = replies.QUEUE_FORMAT) -> Result:
        return await self.call(["squeue", "--me", "--all", *selection, "--noheader", f"--format={fields}"])

    async def _find(self, tag: str) -> Reply | None:
        """None if no job has the tag. Some sites overwrite comments, so it may be in the name or script's path too."""
        result = await self._squeue("--states=all", fields=_TAG_FORMAT)
        if not _listed(result):
            return Reply("doubt", result.complaint)
        found = re.search(rf"^(\d+)\|.*{re.escape(tag)}\b", result.out, re.MULTILINE)
        return Reply("accepted", found[1]) if found else None


def output_pattern(path: str) -> str:
    """The pattern that Slurm expands to this path. One backslash turns expansion off, and is dropped."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


@functools.cache
def _call_counter() -> Any:
    from prometheus_client import Counter  # It is slow to import, and most commands never call Slurm.

    return Counter("hpk_slurm_calls", "Calls of Slurm's programs", ["program"])


def _rows(result: Result, key_in: Callable[[str], str] = lambda _: "") -> list[Row] | Unreachable:
    return replies.read_queue(result.out, key_in) if _listed(result) else Unreachable(result.complaint)


def _listed(result: Result) -> bool:
    """Whether to trust the output. An empty list means that every job is gone, so no error may go with it."""
    return result.ok and bool(re.search(r"^\d+\S", result.out, re.MULTILINE) or "error" not in result.err)


def _batches(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + _IDS_IN_A_CALL] for start in range(0, len(ids), _IDS_IN_A_CALL)]
