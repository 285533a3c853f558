"""Decides what a poll of the queue means for one pod's job. No I/O and no clock."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from hpk.backends.record import JobRecord
from hpk.base.frozen import frozen
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.slurm.replies import Row
from hpk.slurm.verdicts import lacks_nodes, never_starts, verdict, with_advice

REFUSED = "SlurmRefused"


@frozen
class Snapshot:
    """What one poll found out about a pod. The poll began after the pod's last submission had returned."""

    rows: Sequence[Row]  # all jobs that carry the pod's UID
    holder: str = ""  # the job that holds the pod's lock
    output: str = ""  # the end of the job's output, once no row is alive
    traces: bool = False  # whether its script has left files
    settled: bool = True  # A submission in doubt would have shown by now, and slurmctld has saved what it accepted.
    outdated: bool = False  # The pod's request has changed since its job was submitted.
    time: float = 0  # seconds since the epoch


def follow(record: JobRecord, snapshot: Snapshot) -> tuple[JobRecord, list[str]]:
    """The new record, and the jobs to cancel."""
    live = [row for row in snapshot.rows if not row.over]
    if not live:
        return _without_job(record, snapshot), []
    # A twin is left alone until the lock shows, since until then either may be the one that runs the pod.
    doomed = [row for row in live if snapshot.holder and row.id != snapshot.holder]
    if len(doomed) < len(live):
        row = min(live, key=lambda row: (row.id != snapshot.holder, row.waiting, row.id != record.job.id))
        record = _with_job(record, row, snapshot.time, holds_lock=snapshot.holder == row.id)
        mended = record.persist and snapshot.outdated and never_starts(row.reason)
        replacing = record.job.phase == "queued" and (record.replacing or mended or _is_cornered(record, row))
        record = replace(record, saved=record.saved or (row.waiting and snapshot.settled), replacing=replacing)
    return record, [
        row.id for row in (live if record.ending or record.replacing else doomed) if row.state != "COMPLETING"
    ]


def _is_cornered(record: JobRecord, row: Row) -> bool:
    """Whether the nodes that hpk has excluded may be the only ones that could run the job."""
    return record.steered and (never_starts(row.reason) or lacks_nodes(row.reason))


def _with_job(record: JobRecord, row: Row, now: float, *, holds_lock: bool) -> JobRecord:
    old = record.job
    waits = row.waiting and old.phase != "running"
    job = Job("queued" if waits else "running", row.id, row.state, row.nodes or old.node)
    if record.ending:
        return replace(record, job=replace(job, phase="queued", cause=old.cause) if old.phase == "queued" else old)
    if not row.waiting:
        return replace(record, job=job)
    if holds_lock and not waits:
        cause = Cause("Preempted", f"Slurm requeued job {row.id}, and a pod runs at most once")
        return replace(record, job=replace(job, cause=cause), ending="overruled")
    if not never_starts(row.reason):
        start = _steady(old.expected_start, row.expected_start, now)
        return replace(record, job=replace(job, cause=_pending(row, start), expected_start=start))
    if record.steered:  # It is about to be replaced, by a job that may well start.
        return replace(record, job=job)
    cause = Cause(REFUSED, f"Slurm job {row.id} can never start: {with_advice(row.reason)}")
    # Reasons can be stale, so it takes two polls. A pod that must persist keeps its job: that costs no calls at all.
    certain = old.cause == cause and waits and not record.persist
    return replace(record, job=replace(job, cause=cause), ending="refused" if certain else "")


def _steady(shown: float | None, estimate: float | None, now: float) -> float | None:
    """Slurm revises its estimate at each pass, and each change that is shown costs a write to the API server."""
    if shown and estimate and abs(estimate - shown) <= max(60, (estimate - now) / 10):
        return shown
    return estimate


def _pending(row: Row, start: float | None) -> Cause | None:
    if not row.reason:
        return None
    when = start and datetime.fromtimestamp(start).astimezone()
    estimate = f". Slurm expects it to start at {when:%Y-%m-%d %H:%M %Z}" if when else ""
    return Cause("SlurmPending", f"Slurm job {row.id} is waiting: {row.reason}{estimate}")


def _without_job(record: JobRecord, snapshot: Snapshot) -> JobRecord:
    old = record.job
    job_id = snapshot.holder or old.id
    if record.replacing and not (record.ending or snapshot.holder):
        return replace(record, job=Job("held", cause=old.cause), saved=False, replacing=False)
    # slurmctld saves its state every few seconds, so its crash can take the newest jobs along before they start.
    lost = old.phase == "queued" and not (record.saved or record.ending or snapshot.holder or snapshot.traces)
    if job_id and lost and all(row.id != job_id for row in snapshot.rows):
        return replace(record, job=Job("held"), saved=True)  # Only once, or a faulty squeue would cause a flood.
    if not job_id:  # Any rows are of jobs that never ran the pod, or ran it before `hpk down`.
        if not snapshot.settled:
            return record
        if not record.ending:
            return replace(record, job=Job("held", cause=old.cause))
    row = next((row for row in snapshot.rows if row.id == job_id), Row(job_id, ""))
    job = Job("ended", job_id, row.state, row.nodes or old.node)
    if record.ending == "refused" and not snapshot.holder:
        return replace(record, job=replace(job, phase="refused", cause=old.cause))
    cause = old.cause if record.ending == "overruled" else verdict(job_id, row.state, snapshot.output)
    if record.ending == "cancelled" and cause and cause.reason == "Cancelled":
        cause = None
    return replace(record, job=replace(job, cause=cause))
