"""What is kept of a job in its folder, and what the job itself leaves there. Every function here blocks."""

import contextlib
import logging
from pathlib import Path
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError, stored_as
from hpk.model.job import Job
from hpk.slurm.allocation import Booking
from hpk.state.files import fresh, read_record, read_tail, write_record
from hpk.state.layout import PodFolder

log = logging.getLogger(__name__)


@frozen
class JobRecord:
    """It is first written before the submission, as queued and without an id, so that a crash leaves a trace."""

    job: Job
    persist: bool = False
    # Why hpk is ending the job. It was asked to, Slurm can never start the job, or job.cause overrules Slurm's verdict.
    ending: Literal["", "cancelled", "refused", "overruled"] = ""
    saved: bool = False  # If the job vanishes now, it was not lost in a crash of slurmctld.
    replacing: bool = False  # The job can never start, and is being cancelled in favour of a newer request.
    steered: bool = False  # hpk has excluded failing nodes from it.
    ticket: str = ""  # names its launch by a pool's runner
    forked: bool = False  # It runs in a pool, and Slurm knows no step of it.
    node_gpus: int = 0  # what a job asked for on each of its nodes
    pool: str = ""  # the key of the pool in which it is a step
    bookings: tuple[Booking, ...] = stored_as("shares", ())

    @property
    def alive(self) -> bool:
        return self.job.phase in ("queued", "running")


@frozen
class Traces:
    holder: str = ""  # the id of the job whose agent holds the pod's lock, if that can be seen yet
    output: str | None = None  # the end of the job's output; None if there is no such file
    exited_at: float | None = None  # when the script wrote its exit status, in seconds since the epoch


def is_over(job: Job) -> bool:
    return job.phase in ("ended", "refused")


def load_job(folder: PodFolder) -> JobRecord | None:
    """None if nothing was submitted. A damaged record stands for a submission in doubt. Raises OSError."""
    damaged = False
    try:
        if record := read_record(folder.job, JobRecord):
            return record
    except BadRecordError as error:
        log.warning("%s", error)
        damaged = True
    holder = read_traces(folder).holder
    if "." in holder:
        return JobRecord(Job("running", holder), pool="unknown")
    return JobRecord(Job("queued")) if holder or damaged else None


def read_job(folder: PodFolder) -> JobRecord | None:
    """As `load_job`, for commands, which cannot try again later. They must assume that the job is alive."""
    try:
        return load_job(folder)
    except OSError as error:
        log.warning("%s", error)
        return JobRecord(Job("queued"))


def store_job(folder: PodFolder, record: JobRecord | None) -> None:
    if record:
        write_record(folder.job, record)
    else:
        folder.job.unlink(missing_ok=True)


def read_traces(folder: PodFolder, *, ended: bool = False) -> Traces:
    """Reads only the lock, unless the job has `ended`. Raises OSError."""
    holder = (read_tail(folder.lock) or "").strip()
    return Traces(holder, read_tail(folder.output), modified_at(folder.exit)) if ended else Traces(holder)


def modified_at(path: Path) -> float | None:
    """None only if the file certainly does not exist. Raises OSError."""
    with contextlib.suppress(FileNotFoundError):
        return fresh(path).stat().st_mtime
    return None
