"""What is kept of a job in its folder."""

import logging
import os
from pathlib import Path
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.slurm.allocation import Share
from hpk.state.files import read_record, write_record
from hpk.state.layout import PodFolder

log = logging.getLogger(__name__)


@frozen
class JobRecord:
    """It is written before each submission, queued and without an id, so that a crash leaves a trace."""

    job: Job
    persist: bool = False
    ending: Literal["", "cancelled", "refused", "overruled"] = ""  # hpk is ending the job: asked to, or for job.cause
    saved: bool = False  # if it vanishes now, it was not lost in a crash of slurmctld
    pool: str = ""  # the key of the pool in which it is a step
    shares: tuple[Share, ...] = ()  # what it has booked there

    @property
    def alive(self) -> bool:
        return self.job.phase in ("queued", "running")


def read_job(folder: PodFolder) -> JobRecord | None:
    """None if nothing was submitted. A record that cannot be read stands for a submission in doubt."""
    try:
        record = read_record(folder.job, JobRecord)
    except (BadRecordError, OSError) as error:
        log.warning("%s", error)
        return _from_claim(claimant(folder))
    return record or (_from_claim(claim) if (claim := claimant(folder)) else None)


def _from_claim(claim: str) -> JobRecord:
    return JobRecord(Job("running", claim), pool="unknown") if "." in claim else JobRecord(Job("queued"))


def keep_job(folder: PodFolder, record: JobRecord) -> None:
    """A failure loses nothing: after a restart, the older record leads to the same conclusion."""
    try:
        if record.job.phase == "held":
            folder.job.unlink(missing_ok=True)
        else:
            write_record(folder.job, record)
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("cannot write %s: %s", folder.job, error.strerror)


def unwritable(folder: PodFolder, error: OSError) -> Cause:
    return Cause("StateFolderError", f"cannot write to {folder.root.parent}: {error.strerror}")


def claimant(folder: PodFolder) -> str:
    """The id of the job whose agent runs the pod, if that can be seen yet."""
    return tail(folder.lock).strip()


def tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 16384, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
