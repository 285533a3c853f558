"""Takes one pod from its plan to its job to its final status. Each step can be repeated, also after a crash."""

import asyncio
import math
import time

from hpk.core.status.outcome import Evidence, outcome_of
from hpk.core.status.pod import Facts, pod_status
from hpk.kube.api import ApiError
from hpk.kubelet.pods import starting, stopping
from hpk.kubelet.pods.publisher import Publisher
from hpk.kubelet.pods.record import PodRecord
from hpk.kubelet.pods.state import PodState, Progress
from hpk.model.cause import Cause

POLL_LINKED, POLL_UNLINKED, POLL_QUEUED, POLL_ENDED = 60, 2, 15, 1
QUIET_STARTING, QUIET_RUNNING = 1, 0.3
LAST_READERS = 3  # a deleted pod's logs stay for those who follow them
_ORDINARY_WAITS = ("SlurmPending", "JobCap", "SubmissionPaced", "PoolFull", "PoolStarting")


async def step(state: PodState) -> float | None:
    """Do what is due. Returns when to step again if nothing happens before, or None once nothing is left."""
    times = [math.inf]
    if not state.over:
        _read(state)
        stopping.decide(state)
        if state.publisher and not state.progress.stop and state.shutdown_grace is None:
            times.append(await starting.advance(state))
        times += [stopping.deliver(state), _judge(state)]
    if state.over:
        state.release_planner()
        times.append(stopping.end_job(state))
    if (quiet := _quiet_for(state)) > 0:
        times.append(time.time() + quiet)
    elif state.publisher and not state.gone:
        await _publish(state, state.publisher)
    state.settled = not state.has_job and (state.over or state.job is None)
    if not state.over:
        times += [state.progress.read_at + _poll_interval(state), stopping.deadline(state)]
    elif state.settled:
        return await _clear_up(state)
    return min(times)


def _poll_interval(state: PodState) -> float:
    job = state.job
    if job is None or job.phase in ("held", "refused"):
        return math.inf
    if job.phase == "ended":
        return POLL_ENDED
    if state.linked:
        return POLL_LINKED
    if job.phase == "queued" and not state.report:
        return min(1 + state.progress.age("queued") / 4, POLL_QUEUED)
    return POLL_UNLINKED


def _read(state: PodState) -> None:
    """Look for a newer report in the state folder, which is all that there is when the link is down."""
    interval, now, record = _poll_interval(state), time.time(), state.record
    if now < state.progress.read_at + interval and state.has_job:
        return
    if state.job:
        state.progress.read_at = now
        state.take(record.report())
    if record.damage:
        state.tell("report", Cause("StateFolderError", record.damage))
    if state.has_job and not state.linked and record.exit_status() is not None:
        state.kit.backend.poll_soon(state.uid)


def _judge(state: PodState) -> float:
    progress, record, job, report = state.progress, state.record, state.job, state.report
    finished, ended = bool(report and report.finished), job is not None and job.phase == "ended"
    silent = ended and not finished
    evidence = Evidence(
        job,
        report,
        progress.stop,
        claimed=bool(progress.stop or silent) and record.claimed(),
        stop_stored=record.stored and record.plan is not None,
        exit_status=record.exit_status() if silent else None,
        output=record.last_output() if silent else "",
        since_finished=progress.age("finished") if finished else 0,
        since_ended=progress.age("ended") if ended else 0,
        file_lag=state.kit.info.settings.pods.file_lag,
    )
    progress.outcome = progress.outcome or outcome_of(evidence)
    if progress.outcome and not state.final:
        state.tell("plan", progress.outcome.failure)
    return time.time() + POLL_ENDED if finished and not state.over else math.inf


def _quiet_for(state: PodState) -> float:
    """A job about to get its id, or a pod about to start or to end at once, is not worth a write of its own."""
    job, report = state.job, state.report
    if job is None or state.over or state.progress.stop or not state.publisher:
        return 0
    if report:
        return 0 if state.always_restarts else QUIET_RUNNING - state.progress.age("reported")
    waits = job.phase != "running" and (job.id or job.cause)
    return 0 if waits else QUIET_STARTING - state.progress.age("starting")


async def _publish(state: PodState, publisher: Publisher) -> None:
    progress, job, report = state.progress, state.job, state.report
    waiting = None if report or state.over else progress.waiting
    if job and not report and not state.over:
        waiting = waiting or job.cause
        publisher.tell("wait", job.cause, warning=bool(job.cause and job.cause.reason not in _ORDINARY_WAITS))
    if not state.final:
        job_id = report.job_id if report else job.id if job else ""
        resumes = stopping.resumes(state)
        outcome = None if resumes else progress.outcome
        facts = Facts(state.kit.info.address, report, progress.blocked, waiting, outcome, resumes, publisher.seen_at)
        try:
            await publisher.write(pod_status(state.pod, facts, time.time()), job_id)
        except ApiError as error:
            if not (state.deleted and error.status in (400, 413, 422)):  # a refused status must not block a deletion
                raise
    if state.over and state.deleted and state.pod["metadata"].get("deletionGracePeriodSeconds") != 0:
        await publisher.delete()


async def _clear_up(state: PodState) -> float | None:
    """Free the files of a pod whose job has ended and whose status is written."""
    progress = state.progress
    if state.gone:
        if state.report and state.shutdown_grace is None and (age := progress.age("gone")) < LAST_READERS:
            return time.time() + LAST_READERS - age
        await _remove(state)
        return None
    if stopping.resumes(state):
        await _remove(state)
        state.record, state.progress = PodRecord(state.folder), Progress()
        return 0
    if not state.final:
        return math.inf
    if not progress.tidied:
        await asyncio.to_thread(state.record.tidy)
        progress.tidied = True
    runs = [each.run for each in state.report.containers if each.run] if state.report else []
    ended_at = max((run.finished_at or 0 for run in runs), default=0) or time.time() - progress.age("tidied")
    if (expiry := ended_at + state.kit.info.settings.pods.keep_finished) > time.time():
        return expiry
    await _remove(state)
    return math.inf


async def _remove(state: PodState) -> None:
    await asyncio.to_thread(state.record.remove)
    state.kit.backend.forget(state.uid)
