"""The control plane as a chain of Slurm jobs, each of which submits the one that takes over from it."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.base.units import parse_duration
from hpk.config.settings import Settings
from hpk.controlplane.folder import cluster_id
from hpk.controlplane.owner import newest_lease
from hpk.core.request.job import default_flags
from hpk.model.flags import Flags, flag_words, merge_flags, read_words
from hpk.slurm import commands
from hpk.slurm.site import SITE_FORMAT, read_site
from hpk.state.files import read_record, write_atomically, write_record
from hpk.state.layout import ClusterFolder

SIZE: Flags = {"nodes": "1", "ntasks": "1", "cpus-per-task": "2", "mem": "4G"}
DEFAULT_TIME = 12 * 3600
LONGEST_LEAD = 3600  # how long before its time limit a job lets its successor start


@frozen
class Chain:
    token: str  # a job that has another is left over from a chain that was ended, and exits
    flags: Flags
    after: int  # the number of the last claim that was made before the chain began


def read_chain(folder: ClusterFolder) -> Chain | None:
    with contextlib.suppress(BadRecordError):
        return read_record(_record(folder), Chain)
    return None


def abandon(folder: ClusterFolder) -> bool:
    """No job of the chain will start a control plane after this. True if there was a chain."""
    existed = _record(folder).exists()
    _record(folder).unlink(missing_ok=True)
    return existed


def cancel(folder: ClusterFolder, *selection: str) -> None:
    """A failure is harmless, since the jobs of an abandoned chain end by themselves."""
    commands.run_now(["scancel", *_ours(folder), *selection], timeout=20)


def queued(folder: ClusterFolder) -> dict[str, str] | None:
    """The chain's jobs, each with its state and its reason or node. None if Slurm does not answer."""
    listing = commands.run_now(["squeue", "--noheader", "--all", *_ours(folder), "--format=%i|%T %R"], timeout=20)
    return dict(line.split("|", 1) for line in listing.out.splitlines() if "|" in line) if listing.ok else None


def listed(job: str, fields: str) -> str | None:
    """One job's line in squeue. Empty once the job has ended, and None if Slurm does not answer."""
    listing = commands.run_now(["squeue", "--noheader", f"--jobs={job}", f"--format={fields}"], timeout=20)
    return listing.out.strip() if listing.ok or "Invalid job id" in listing.err else None


def chain_flags(settings: Settings, words: Sequence[str]) -> Flags:
    flags = merge_flags(SIZE, default_flags(settings.slurm), read_words(words))
    if "time" not in flags:
        site = read_site(commands.run_now(["sinfo", "--noheader", "--all", f"--format={SITE_FORMAT}"]).out)
        limits = [each.max_time for each in site.chosen(flags.get("partition")) if each.max_time]
        flags["time"] = str(min([DEFAULT_TIME, *limits]) // 60)
    return flags


def begin(folder: ClusterFolder, flags: Flags, program: Sequence[str]) -> str:
    """Submit the first job of a new chain, and return its id. Each job runs `program` with the chain's token."""
    chain = Chain(os.urandom(8).hex(), flags, last.number if (last := newest_lease(folder)) else 0)
    log = shlex.quote(str(folder.logs / "job.log"))
    write_atomically(_script(folder), f"#!/bin/sh\nexec {shlex.join([*program, chain.token])} >>{log} 2>&1\n".encode())
    write_record(_record(folder), chain)
    try:
        return _submit(folder, flags)
    except HpkError:
        abandon(folder)
        raise


def submit_successor(folder: ClusterFolder, chain: Chain, job: str) -> str:
    """It may start shortly before `job` reaches its time limit, or as soon as `job` has died."""
    if not (time_left := listed(job, "%L")):
        raise HpkError(f"squeue does not show job {job}")
    timing: Flags = {"dependency": f"afterany:{job}", "begin": "now+20"}  # so that dying jobs cannot flood Slurm
    with contextlib.suppress(ValueError):  # UNLIMITED
        left = parse_duration(time_left)
        minutes = (left - min(left // 3, LONGEST_LEAD)) // 60
        # A dependency counts in minutes and is looked at about once a minute, which is too coarse for a short job.
        if left < 300:
            timing = {"begin": f"now+{max(left // 2, 20)}"}
        else:
            timing["dependency"] = f"after:{job}+{minutes}?afterany:{job}"
    once = ("begin", "dependency", "deadline", "hold")
    return _submit(folder, {name: value for name, value in chain.flags.items() if name not in once} | timing)


def _submit(folder: ClusterFolder, flags: Flags) -> str:
    ours: Flags = {"job-name": _name(folder), "output": "/dev/null", "chdir": "/", "no-requeue": None, "parsable": None}
    result = commands.run_now(["sbatch", *flag_words(flags | ours), str(_script(folder))])
    if not result.ok:
        raise HpkError(f"Slurm refused the control plane's job: {result.complaint}")
    return (result.out.split() or ["?"])[-1].partition(";")[0]


def _ours(folder: ClusterFolder) -> tuple[str, str]:
    return f"--user={os.getuid()}", f"--name={_name(folder)}"


def _name(folder: ClusterFolder) -> str:
    return f"hpk-control-{cluster_id(folder)}"


def _record(folder: ClusterFolder) -> Path:
    return folder.root / "control-job.json"


def _script(folder: ClusterFolder) -> Path:
    return folder.root / "control-job.sh"
