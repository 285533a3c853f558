"""The control plane as a chain of Slurm jobs, each of which submits the one that takes over from it.

This module submits, lists and cancels those jobs. What each of them does is in hpk/commands/control_job.py.
"""

import asyncio
import contextlib
import math
import os
import shlex
from collections.abc import Sequence

from hpk.backends.pools.files import hosting_jobs, job_key
from hpk.backends.record import read_job
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.config.cluster import CONTROL_SIZE
from hpk.config.settings import Settings, SlurmSettings
from hpk.controlplane.folder import cluster_id
from hpk.controlplane.lease import newest_lease
from hpk.controlplane.relocation import live_jobs
from hpk.core.request.forms import site_flags
from hpk.core.request.job import default_flags, max_time
from hpk.model.flags import Flags, merge_flags, read_words
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.open import chain_client, enclosing_client, open_client
from hpk.slurm.replies import Row, Unreachable
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder

DEFAULT_TIME = 12 * 3600
LONGEST_LEAD = 3600  # how long before its time limit a job lets its successor start


@frozen
class Chain:
    token: str  # a job that has another is left over from a chain that was ended, and exits
    flags: Flags
    after: int  # the number of the last lease that was taken before the chain began


def read_chain(folder: ClusterFolder) -> Chain | None:
    with contextlib.suppress(BadRecordError):
        return read_record(folder.control_job, Chain)
    return None


def abandon(folder: ClusterFolder) -> bool:
    """No job of the chain will start a control plane after this. True if there was a chain."""
    existed = folder.control_job.exists()
    folder.control_job.unlink(missing_ok=True)
    return existed


def cancel(folder: ClusterFolder, *selection: str) -> None:
    """A failure is harmless, since the jobs of an abandoned chain end by themselves."""
    asyncio.run(chain_client(folder, timeout=20).cancel_named(_name(folder), *selection))


def hosts(folder: ClusterFolder) -> set[str]:
    """The jobs of this chain and of earlier ones in which packed pods still run."""
    jobs = {job_key(job): job for job in hosting_jobs(folder)}
    records = (read_job(each) for each in live_jobs(folder)) if jobs else ()
    return {jobs[record.pool] for record in records if record and record.pool in jobs}


def queued(folder: ClusterFolder) -> dict[str, str] | None:
    """The chain's jobs, each with its state and its reason or node. None if Slurm does not answer."""
    rows = asyncio.run(chain_client(folder, timeout=20).jobs_named(_name(folder)))
    return None if isinstance(rows, Unreachable) else {row.id: row.summary for row in rows}


def has_ended(job: str) -> bool:
    """False also while Slurm does not answer."""
    row = asyncio.run(enclosing_client(timeout=20).job(job))
    return isinstance(row, Row) and (row.over or row.state == "COMPLETING")


def chain_flags(settings: Settings, words: Sequence[str]) -> Flags:
    flags = merge_flags(CONTROL_SIZE, default_flags(settings.slurm), read_words(words))
    return asyncio.run(_for_site(flags, settings.slurm))


async def _for_site(flags: Flags, settings: SlurmSettings) -> Flags:
    slurm = open_client(settings)
    site = await slurm.site() or Site()
    flags = site_flags(flags, settings, site)
    if "time" in flags:
        return flags
    seconds = min(max_time(flags, site) or DEFAULT_TIME, DEFAULT_TIME)
    longest, usual = (flags | {"time": str(math.ceil(each / 60))} for each in (seconds, settings.time))
    # A site's filter or QOS may allow less than the partition does. Then slurm.time is what the site takes.
    return usual if settings.time < seconds and (await slurm.dry_run(longest)).kind == "refused" else longest


def begin(folder: ClusterFolder, flags: Flags, program: Sequence[str]) -> str:
    """Submit the first job of a new chain, and return its id. It runs `program` with the chain's token."""
    chain = Chain(os.urandom(8).hex(), flags, last.number if (last := newest_lease(folder)) else 0)
    write_record(folder.control_job, chain)
    try:
        return asyncio.run(
            _submit(chain_client(folder), folder, flags, [*program, chain.token], f"hpk-{chain.token}-first")
        )
    except HpkError:
        abandon(folder)  # If the job does appear later, it exits.
        raise


async def submit_successor(
    slurm: Slurm, folder: ClusterFolder, chain: Chain, job: str, program: Sequence[str], *, retry: bool
) -> str:
    """Submit the job that takes over from `job`. It runs `program` with the chain's token and that job's id."""
    row = await slurm.job(job)
    if isinstance(row, Unreachable) or row.over:
        raise HpkError(f"squeue does not show job {job}")
    first_only = ("begin", "dependency", "deadline", "hold")
    flags = {name: value for name, value in chain.flags.items() if name not in first_only} | _start_after(row)
    return await _submit(slurm, folder, flags, [*program, chain.token, job], f"hpk-{chain.token}-{job}", retry=retry)


def _start_after(job: Row) -> Flags:
    """Flags that start a successor shortly before `job` reaches its time limit, or as soon as it has died."""
    # A dependency counts in minutes, and Slurm checks it about once a minute, which is too coarse for a short job.
    if job.left is not None and job.left < 300:
        return {"begin": f"now+{max(job.left // 2, 20)}"}
    dependency = f"afterany:{job.id}"
    if job.left is not None:
        minutes = (job.elapsed + job.left - min(job.left // 3, LONGEST_LEAD)) // 60  # counted from the job's start
        dependency = f"after:{job.id}+{minutes}?{dependency}"
    return {"dependency": dependency, "begin": "now+20"}  # The delay keeps jobs that die at once from flooding Slurm.


async def _submit(
    slurm: Slurm, folder: ClusterFolder, flags: Flags, command: Sequence[str], tag: str, *, retry: bool = False
) -> str:
    ours: Flags = {"job-name": _name(folder), "output": "/dev/null", "chdir": "/"}
    script = f"exec {shlex.join(command)} >>{shlex.quote(str(folder.log('job')))} 2>&1"
    reply = await slurm.submit_once(script, flags | ours, tag, retry=retry)
    if reply.kind != "accepted":
        verb = "did not confirm" if reply.kind == "doubt" else "refused"
        raise HpkError(f"Slurm {verb} the control plane's job: {reply.text}")
    return reply.text


def _name(folder: ClusterFolder) -> str:
    return f"hpk-control-{cluster_id(folder)}"
