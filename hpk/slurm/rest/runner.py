"""A `commands.Runner` that answers the client's command lines from slurmrestd."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.model.flags import FlagError, Flags
from hpk.slurm.commands import NOT_FOUND, Result, clean_environment
from hpk.slurm.replies import Row
from hpk.slurm.rest import listing
from hpk.slurm.rest.connection import Connection, NoAnswerError, errors_in
from hpk.slurm.rest.request import OLD, describe

_FAILED = "error: Batch job submission failed: "
_AT_ONCE = 8  # requests to cancel jobs, each of which names one


class RestRunner:
    def __init__(self, connection: Connection, timeout: float, defaults: Flags) -> None:
        """`defaults` are the flags that the settings give every job."""
        self._connection, self._timeout, self._defaults = connection, timeout, defaults
        self._default_partition: asyncio.Future[str] | None = None

    async def __call__(self, argv: Sequence[str], *, give_up_on: str = "") -> Result:
        programs = {"sbatch": self._sbatch, "squeue": self._squeue, "scancel": self._scancel, "sinfo": self._sinfo}
        if argv[0] == "scontrol" and argv[-1] == "partition":
            programs["scontrol"] = self._partitions
        if argv[0] not in programs:
            return Result(NOT_FOUND, err=f"{argv[0]} cannot be used through slurmrestd")
        parts = (word[2:].partition("=") for word in argv if word.startswith("--"))
        flags: Flags = {name: value if equals else None for name, equals, value in parts}
        try:
            async with asyncio.timeout(self._timeout):
                return await programs[argv[0]](flags, [word for word in argv[1:] if not word.startswith("--")])
        except TimeoutError:
            return Result(None, err="slurmrestd gave no answer in time")
        except FlagError as error:
            return Result(1, err=str(error))
        except (HpkError, OSError) as error:
            return Result(None, err=str(error))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            return Result(None, err=f"cannot read slurmrestd's reply: {error!r:.200}")

    async def _sbatch(self, flags: Flags, words: list[str]) -> Result:
        if "version" in flags:
            version = await self._connection.version()
            await self._connection.listing("partitions")  # A ping may pass with any token.
            return Result(0, f"slurm {self._connection.release} through slurmrestd (API v0.0.{version})\n")
        if words:
            script, command = await in_thread(Path(words[0]).read_text), words[0]
        else:
            script, command = f"#!/bin/sh\n{flags.pop('wrap')}\n", "wrap"
        if "test-only" in flags:
            del flags["test-only"]
            result, partition = await asyncio.shield(self._try(flags, script))
            return Result(0, err=f"to start at an unknown time in partition {partition}") if result.ok else result
        return await self._submit(flags, script, command)

    async def _submit(self, flags: Flags, script: str, command: str) -> Result:
        environment = {name: value for name, value in clean_environment().items() if _can_send(name, value)}
        body = describe(flags, script, command, environment, await self._connection.version())
        reply = await self._connection.request("POST", "job/submit", body)
        if job := reply.get("job_id"):  # Errors beside an id only say why the job will wait.
            return Result(0, f"{job}\n")
        if not (complaint := errors_in(reply)):
            raise NoAnswerError("slurmrestd gave no job id")
        return Result(1, str(reply.get("job_submit_user_msg") or ""), _FAILED + complaint)

    async def _try(self, flags: Flags, script: str) -> tuple[Result, str]:
        """The API has no trial run, so a held job is submitted and cancelled. Also returns the job's partition."""
        trial: Flags = {"hold": None, "job-name": "hpk-trial", "output": "/dev/null"}
        result = await self._submit(flags | trial, script, "trial")
        if not result.ok:
            return result, ""
        try:
            return result, (await self._connection.listing("jobs", f"job/{result.out.strip()}"))[0]["partition"]
        finally:
            await self._connection.request("DELETE", f"job/{result.out.strip()}")

    async def _squeue(self, flags: Flags, _: list[str]) -> Result:
        lines = (listing.job_line(job, flags["format"] or "", time.time()) for job in await self._jobs(flags))
        return Result(0, "".join(lines))

    async def _jobs(self, flags: Flags) -> list[Json]:
        """The user's jobs that the flags select. The API cannot list those of one user alone."""
        if job_id := flags.get("jobs"):
            reply = await self._connection.request("GET", f"job/{job_id}")
            if "Invalid job id" in errors_in(reply):
                return []
            # Slurm 22.05 does not say why it has not found a job, so the whole list must tell.
            jobs = reply.get("jobs") or await self._connection.listing("jobs")
        else:
            jobs = await self._connection.listing("jobs")
        state, name = flags.get("states") or flags.get("state"), flags.get("name")
        return [
            job
            for job in jobs
            if (job.get("user_name") == self._connection.user or job.get("user_id") == os.getuid())
            and job_id in (None, str(job["job_id"]))
            and name in (None, job.get("name"))
            and (state in ("all", listing.state_of(job)) if state else not Row("", listing.state_of(job)).over)
        ]

    async def _scancel(self, flags: Flags, ids: list[str]) -> Result:
        query = ""
        if signal := flags.get("signal"):
            if await self._connection.version() == OLD:
                return Result(0)  # That API would signal the containers too. The agent's own poll must do.
            query = f"?signal={signal}&flags=BATCH_JOB"
        if "name" in flags:
            ids = [str(job["job_id"]) for job in await self._jobs(flags)]
        complaints: list[str] = []
        for start in range(0, len(ids), _AT_ONCE):
            some = (self._connection.request("DELETE", f"job/{job}{query}") for job in ids[start : start + _AT_ONCE])
            complaints += filter(None, map(errors_in, await asyncio.gather(*some)))
        return Result(1, err="\n".join(complaints)) if complaints else Result(0)

    async def _sinfo(self, flags: Flags, _: list[str]) -> Result:
        partitions, nodes = await self._connection.listing("partitions"), await self._connection.listing("nodes")
        default = listing.default_partition(partitions) or await self._find_default()
        return Result(0, "".join(dict.fromkeys(listing.site_lines(partitions, nodes, default, flags["format"] or ""))))

    async def _partitions(self, flags: Flags, _: list[str]) -> Result:
        return Result(0, "".join(map(listing.partition_line, await self._connection.listing("partitions"))))

    async def _find_default(self) -> str:
        """The partition that a job gets if it names none. Its time limit must cap the pods'."""
        if "partition" in self._defaults:
            return ""
        if not self._default_partition or self._default_partition.cancelled():
            self._default_partition = asyncio.ensure_future(self._trial_partition())
        return await asyncio.shield(self._default_partition)

    async def _trial_partition(self) -> str:
        try:
            return (await self._try(self._defaults | {"nodes": "1", "time": "1"}, "#!/bin/sh\n"))[1]
        except HpkError:
            self._default_partition = None
            return ""


def _can_send(name: str, value: str) -> bool:
    """JSON cannot carry bytes that are not UTF-8. A token must not get into Slurm's copy of the job."""
    return name != "SLURM_JWT" and not any("\udc80" <= letter <= "\udcff" for letter in name + value)
