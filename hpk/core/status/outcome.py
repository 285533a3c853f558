"""Decides whether a pod is over, and how, from the agent's report and Slurm's view."""

from hpk.base.frozen import frozen
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.plan import Stop
from hpk.model.report import TERMINATED, Report

AGENT_LOST = "AgentLost"
VERDICT_WAIT = 120  # the longest wait for Slurm's verdict, so that a pod can finish while Slurm is away
LAST_REPORT_WAIT = 5  # once the verdict is known, a late report could only add exit codes


@frozen
class Evidence:
    job: Job | None = None
    report: Report | None = None
    stop: Stop | None = None
    locked: bool = False  # an agent has taken the pod's lock
    stop_stored: bool = True  # an agent that begins now finds the stop in its plan
    exit_status: int | None = None  # of the parent, as the batch script left it
    output: str = ""  # the end of the job's own output
    since_finished: float = 0  # seconds since the finished report was first seen
    since_ended: float = 0  # and since the job was first seen to have ended
    file_lag: float = 60
    continues: bool = False  # Its next job will number its runs on from those in the report.


@frozen
class Outcome:
    failure: Cause | None = None  # None leaves the result to the containers' exit codes


def outcome_of(evidence: Evidence) -> Outcome | None:
    """None while a container may run, or while something may still arrive that would change the result."""
    job, report, stop = evidence.job, evidence.report, evidence.stop
    if report and report.finished:
        return _after_report(evidence, report)
    if job is None:
        return Outcome(stop.cause) if stop else None
    if job.phase == "refused":
        return Outcome(job.cause or Cause("SlurmRefused"))
    if job.phase == "ended":
        return _without_report(evidence, job)
    begun = bool(report or evidence.locked) or job.phase == "running"
    return Outcome() if stop and not stop.cause and evidence.stop_stored and not begun else None


def _after_report(evidence: Evidence, report: Report) -> Outcome | None:
    job, failure = evidence.job, report.failure
    signalled = failure is not None and failure.reason == TERMINATED
    if failure and not signalled:
        return Outcome(failure)
    if evidence.stop:  # hpk itself may have cancelled the job, which says nothing about the pod.
        return Outcome((evidence.stop.cause or failure) if signalled else None)
    if job and job.cause and job.phase in ("running", "ended"):
        # Slurm blames the job for any kill in its cgroup. A kill that no container's failure explains leaves a doubt.
        explained = job.cause.reason == "OutOfMemory" and not (signalled or report.doubtful)
        return Outcome(None if explained else job.cause)
    verdict_due = job is not None and job.phase != "ended" and evidence.since_finished < VERDICT_WAIT
    return None if (signalled or report.doubtful) and verdict_due else Outcome(failure)


def _without_report(evidence: Evidence, job: Job) -> Outcome | None:
    begun = bool(evidence.report or evidence.locked or job.node)
    if evidence.exit_status == 0 or not (evidence.stop or job.cause or evidence.exit_status):
        patience = evidence.file_lag  # The agent may have finished well, with its report still on the way.
    elif evidence.continues and begun and not (evidence.report and evidence.report.containers):
        patience = evidence.file_lag
    else:
        patience = min(LAST_REPORT_WAIT, evidence.file_lag) if begun and evidence.exit_status is None else 0
    if evidence.since_ended < patience:
        return None
    if evidence.stop:
        return Outcome(evidence.stop.cause)
    reported = evidence.report.failure if evidence.report else None
    return Outcome(job.cause or reported or _lost(evidence, job))


def _lost(evidence: Evidence, job: Job) -> Cause:
    when = "before the pod had finished" if evidence.report else "before the pod had started"
    details = [job.state, "" if evidence.exit_status is None else f"exit status {evidence.exit_status}"]
    summary = ", ".join(filter(None, details)) or "no exit status"
    message = f"Job {job.id} ended {when} ({summary})."
    return Cause(AGENT_LOST, f"{message} {evidence.output}".strip())
