"""Decides when a pod must stop, and sees that its job ends: gently if it can, with scancel last."""

import dataclasses
import math
import time

from hpk.base.times import seconds_of
from hpk.kubelet.pods.state import PodState
from hpk.model.cause import Cause
from hpk.model.plan import Stop
from hpk.model.report import DEADLINE, SHUTDOWN

KILL_MARGIN = 20  # after the grace period, before the job is cancelled
LINGER = 60  # how long a job may outlast its pod
STORE_RETRY = 2


def decide(state: PodState) -> None:
    """A stop is never taken back. A later one can only shorten the grace period."""
    stop, before = _wanted(state), state.progress.stop
    if stop and (before is None or stop.grace < before.grace):
        state.progress.stop = Stop(stop.grace, before.cause if before else stop.cause)


def deadline(state: PodState) -> float:
    """activeDeadlineSeconds of a pod that cannot begin. Once there is a job, the agent counts, from its own start."""
    if state.job or state.progress.stop or not state.publisher:
        return math.inf
    seconds, start = state.pod["spec"].get("activeDeadlineSeconds"), state.pod.get("status", {}).get("startTime")
    return seconds_of(start) + seconds if start and seconds else math.inf


def deliver(state: PodState) -> float:
    """Returns when to look again."""
    progress, record, job, now = state.progress, state.record, state.job, time.time()
    if not (progress.stop and job and state.has_job):
        return math.inf
    stored = record.plan is not None and state.revise(dataclasses.replace(record.plan, stop=progress.stop))
    begun = bool(state.report) or job.phase == "running" or record.claimed()
    reachable = begun and record.plan is not None and (stored or state.linked)
    progress.cancel_at = min(progress.cancel_at, now + (progress.stop.grace + KILL_MARGIN if reachable else 0))
    if now >= progress.cancel_at:
        state.kit.backend.cancel(state.uid)
        return math.inf
    if record.plan and not state.linked and progress.interrupted != record.plan.revision:
        progress.interrupted = record.plan.revision
        state.kit.backend.interrupt(state.uid)
    return progress.cancel_at if stored else min(progress.cancel_at, now + STORE_RETRY)


def end_job(state: PodState) -> float:
    """For a pod that is over. An agent that has finished ends its job itself, which keeps Slurm's record clean."""
    if not state.has_job:
        return math.inf
    patience = LINGER if state.report and state.report.finished else 0
    if state.shutdown_grace is not None:
        patience = min(patience, KILL_MARGIN)
    if (age := state.progress.age("over")) < patience:
        return time.time() + patience - age
    state.kit.backend.cancel(state.uid)
    return math.inf


def resumes(state: PodState) -> bool:
    """After `hpk down`, as after a node's reboot, a pod runs again if it always restarts or has not yet run."""
    outcome, report, job = state.progress.outcome, state.report, state.job
    if not (outcome and outcome.failure and outcome.failure.reason == SHUTDOWN and state.publisher):
        return False
    if state.deleted or state.final:
        return False
    if state.always_restarts:
        return True
    if report:
        return report.finished and not any(container.run for container in report.containers)
    return not (state.record.claimed() or (job and job.node))


def _wanted(state: PodState) -> Stop | None:
    if state.gone or state.final:
        return Stop(1)
    if state.deleted:
        return Stop(state.pod["metadata"].get("deletionGracePeriodSeconds", 30))
    if state.shutdown_grace is not None and state.has_job:
        grace = min(state.shutdown_grace, state.record.plan.grace if state.record.plan else 0)
        return Stop(grace, Cause(SHUTDOWN, "The cluster was stopped."))
    return Stop(0, DEADLINE) if time.time() >= deadline(state) else None
