"""Keeps a pod's plan current, and asks for its job once there is something to run."""

import math
import time

from hpk.core.status.outcome import Outcome
from hpk.core.status.pod import has_run
from hpk.kubelet.pods.state import Planned, PodState
from hpk.model.cause import Cause, RefusedError

STORE_RETRY = 5
REFUSAL_RETRY = 60  # a namespace's annotations may be mended, and no event says so
LOST = Cause("StateLost", "The pod has run, but its files in the state folder are gone, so hpk will not run it again.")


async def advance(state: PodState) -> float:
    """Returns when to plan again."""
    progress = state.progress
    if state.job is None and (has_run(state.pod) or state.record.claimed()):
        progress.outcome = Outcome(LOST)
        state.tell("plan", LOST)
        return math.inf
    if time.time() >= progress.plan_at:
        progress.plan_at, retry_at = math.inf, 0.0  # a change during the planning sets it back to 0
        try:
            retry_at = await _plan(state)
        finally:
            progress.plan_at = min(progress.plan_at, retry_at)
    return progress.plan_at


async def _plan(state: PodState) -> float:
    job = state.job
    try:
        planned = await state.planner.plan(state.pod, state.record.plan, submitted=bool(job and job.phase != "held"))
    except RefusedError as refusal:
        state.tell("plan", refusal.cause)
        state.progress.waiting = refusal.cause
        # To fail a pod that a ReplicaSet would replace at once would only make more of them.
        if not state.always_restarts and state.job is None:
            state.progress.outcome = Outcome(refusal.cause)
        return time.time() + REFUSAL_RETRY
    _explain(state, planned)
    if planned.plan and (planned.ready or state.job) and not state.deleted:
        if not state.revise(planned.plan):
            return time.time() + STORE_RETRY
        state.kit.backend.ensure(state.uid, planned.request, persist=state.always_restarts)
    return planned.retry_at


def _explain(state: PodState, planned: Planned) -> None:
    for warning in planned.warnings:
        state.tell(warning.message, warning)
    state.tell("plan", planned.problem)
    state.progress.waiting = planned.problem and Cause("", planned.problem.message)
    if planned.plan:
        state.progress.blocked = {each.name: each.blocked for each in planned.plan.containers if each.blocked}
    for name, cause in state.progress.blocked.items():
        if cause.reason == "CreateContainerConfigError":
            state.tell(f"container {name}", Cause("Failed", f"Error: {cause.message}"), name)
