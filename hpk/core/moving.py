"""Those of sync.py's rules that take a pod from one term to the next. terms.py has the model."""

import math
from dataclasses import replace

from hpk.base.times import timestamp
from hpk.config.settings import PodSettings
from hpk.core.facts import (
    KILL_MARGIN,
    BeginStop,
    Do,
    PodFacts,
    Results,
    Retire,
    has_runs,
    text_of,
    when,
)
from hpk.core.lifecycle.result import job_status
from hpk.core.request.job import Predecessor
from hpk.core.terms import (
    Handover,
    History,
    OtherTerm,
    Schedule,
    carried,
    may_continue,
    moves_on,
    released,
    schedule,
    stuck_cause,
)
from hpk.model.cause import Cause
from hpk.model.plan import ENDS_AT, Stop
from hpk.model.report import CONTINUING, RELEASED, Report

POLL_TURN, POLL_SUCCESSOR = 0.5, 15  # the second is the slowest, for one that has long been queued
IDLE_SUCCESSOR = 60  # seconds of standing by after which a Warning says so
DRAINED, LONGEST_DRAIN = 1, 15  # seconds for agents to hear that a pod has left its Services, and for it to leave them
END_TOLERANCE = 15  # The agent and Slurm differ a little about the end of a job, which is not worth a write.


def unfinished(facts: PodFacts) -> Cause | None:
    """Set if the containers' exit codes are not the pod's result, since they come from a move to another job."""
    plan, report = facts.plan, facts.report
    if facts.leaving and plan and report and job_status(plan, report):  # A peer that stopped first has made it fail.
        return _moving(facts)
    mains = [each.name for each in plan.containers if each.role == "main"] if plan else []
    if facts.history.containers and not (report and all(report.container(name).run for name in mains)):
        return Cause("Unfinished", "The pod ended before its containers had started again in its last job.")
    return None


def hand_over(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    """Queue a successor, wait for it and for the pod's turn, take the pod out of its Services, and stop it."""
    handover, successor = facts.handover, facts.handover.successor
    if facts.stop or facts.finished:
        return
    if handover.turn:
        yield when(_drained_at(facts), now, _stop_to_continue(facts, now))
        yield now + POLL_TURN
    if handover.turn or not (times := _schedule(facts, settings)):
        return
    if not (successor and successor.ensured):
        yield when(max(times.queue_at, handover.queue_at), now, Do.QUEUE_SUCCESSOR)
    if successor and successor.job and successor.job.phase != "held":
        pause = POLL_TURN if successor.job.phase == "running" else min(1 + (now - successor.since) / 20, POLL_SUCCESSOR)
        yield when(successor.read_at + pause, now, Do.READ_SUCCESSOR)
    is_replica = facts.always_restarts and not (facts.plan and facts.plan.gang)
    from_when = 0 if successor and successor.stands_by else times.last_call if is_replica else math.inf
    yield when(max(from_when, handover.asked_at + POLL_TURN), now, Do.ASK_FOR_TURN)


def _schedule(facts: PodFacts, settings: PodSettings) -> Schedule | None:
    """None unless the pod runs, and will need another job."""
    plan, report, job, request = facts.plan, facts.report, facts.job, facts.planned.request
    if not (plan and report and job and request and facts.has_job and may_continue(plan, facts.history)):
        return None
    if job.move:
        return Schedule(0, math.inf)
    deadline = report.started_at - facts.history.active + (request.deadline or math.inf)
    grace = max(plan.grace, facts.gang_grace)
    if not facts.ends_at or deadline < facts.ends_at - grace or job.suspended or report.failure:
        return None
    waited = facts.history.waited or report.started_at - facts.since.get("queued", math.inf)
    lead = max(settings.successor_lead, 1.5 * waited)  # The successor may wait as long as this job has.
    return schedule(report.started_at, facts.ends_at, grace, lead, service=facts.always_restarts)


def _drained_at(facts: PodFacts) -> float:
    """When no new connection can be on its way to the pod. The members of a gang must stop at the same moment."""
    if facts.plan and facts.plan.gang:
        return 0
    return min(facts.since.get("unrouted", math.inf) + DRAINED, facts.since["turn"] + LONGEST_DRAIN)


def _stop_to_continue(facts: PodFacts, now: float) -> BeginStop:
    grace = facts.plan.grace if facts.plan else 0
    return BeginStop(Stop(grace, _moving(facts)), now + grace + KILL_MARGIN)


def _moving(facts: PodFacts) -> Cause:
    return Cause(CONTINUING, f"The pod leaves job {facts.allocation}, which is about to end, and continues in another.")


def tend_other_terms(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    if facts.handover.successor and (not _wants_successor(facts) or successor_trouble(facts)):
        yield Do.DROP_SUCCESSOR
    for term in facts.handover.retired.values():
        yield when(term.cancel_at if term.has_job else 0, now, Retire(term.number))


def _wants_successor(facts: PodFacts) -> bool:
    if facts.deleted or facts.final or facts.shutdown_grace is not None:
        return False
    if facts.outcome:
        return moves(facts) and not is_released(facts)
    return facts.leaving or may_continue(facts.plan, facts.history)


def successor_trouble(facts: PodFacts) -> Cause | None:
    """Set once the successor cannot take the pod up any more."""
    successor = facts.handover.successor
    if not successor or not (successor.exited or (successor.job and not successor.has_job)):
        return None
    why = text_of(successor.job.cause if successor.job else None) or "it ended while it stood by"
    return Cause("SuccessorFailed", f"The job in which the pod was to continue is lost, so it gets another: {why}")


def successor_notice(facts: PodFacts) -> Cause:
    when = f"at {timestamp(facts.ends_at)}" if facts.ends_at and not (facts.job and facts.job.move) else "early"
    return Cause("SuccessorQueued", f"Job {facts.allocation} ends {when}, so the pod's next job is being queued.")


def idle_successor(facts: PodFacts, now: float) -> Cause | None:
    successor = facts.handover.successor
    if not (successor and successor.job and successor.stands_by and now > successor.locked_at + IDLE_SUCCESSOR):
        return None
    message = f"Job {successor.job.id} is ready to take the pod up, and holds its allocation until the pod's turn"
    return Cause("WaitingForTurn", f"{message}: other replicas are not ready, or a disruption budget spares no more.")


def predecessor(facts: PodFacts) -> Predecessor:
    """An allocation that is given back early may be followed by any other."""
    return Predecessor(facts.allocation, 0 if facts.job and facts.job.move else facts.ends_at)


def end_annotation(facts: PodFacts) -> dict[str, str]:
    """The annotation that tells when the pod's job ends, if the one that the pod has is off."""
    if not (facts.pod and facts.report and facts.ends_at) or facts.outcome:
        return {}
    shown = facts.pod["metadata"].get("annotations", {}).get(ENDS_AT, "")
    near = (timestamp(facts.ends_at - END_TOLERANCE), timestamp(facts.ends_at + END_TOLERANCE))
    return {} if near[0] <= shown <= near[1] else {ENDS_AT: timestamp(facts.ends_at)}


def has_stopped(report: Report | None) -> bool:
    """This, or the end of the job, is the evidence on which another job may run the pod."""
    runs = [each.run for each in report.containers if each.run] if report else []
    return report is not None and report.finished and all(run.finished_at is not None for run in runs)


def moves(facts: PodFacts) -> bool:
    """Whether the pod's term is over, and it continues or has been released."""
    if not (facts.outcome and facts.pod) or facts.deleted or facts.final:
        return False
    return moves_on(facts.outcome.failure, facts.plan, facts.history)


def is_released(facts: PodFacts) -> bool:
    return bool(facts.outcome and facts.outcome.failure and facts.outcome.failure.reason == RELEASED)


def next_history(facts: PodFacts, settings: PodSettings, now: float) -> History:
    """For a pod that `resumes`. Its term is 0 if there is nothing to remember."""
    assert facts.pod
    old, report, successor = facts.history, facts.report, facts.handover.successor
    history = carried(old, facts.next_term, facts.pod, report, now)
    if not moves(facts):
        return history if old.term or history.containers else History()
    if network := facts.plan.network if facts.plan and facts.plan.network.ip else None:
        history = replace(history, addresses=network.member_ips or (network.ip,))
    if is_released(facts) and report:
        return released(history, old.releases, report, settings.release_after, facts.planned.inputs, now)
    return replace(
        history,
        cause=leaving_cause(facts),
        after=predecessor(facts),
        continued=old.continued + has_runs(report),  # A job in which nothing began does not count toward the cap.
        waited=(successor.locked_at or now) - successor.since if successor else 0,
    )


def resumed(facts: PodFacts, history: History, now: float) -> PodFacts:
    """The facts with which the next term begins. The last job gets a while to end by itself."""
    left = OtherTerm(facts.history.term, facts.job, cancel_at=now + KILL_MARGIN)
    retired = facts.handover.retired | ({left.number: left} if history.term else {})
    known = facts.pod, facts.seen_at, facts.gone, facts.shutdown_grace, facts.log_readers
    return PodFacts(*known, history=history, handover=Handover(retired=retired))


def leaving_cause(facts: PodFacts) -> Cause | None:
    """Set from when the containers' ends may be part of a move. The API server would hold the pod to them."""
    report, failure = facts.report, facts.outcome.failure if facts.outcome else None
    if facts.deleted or (facts.outcome and not moves(facts)):
        return None
    if report and report.failure and report.failure.reason == RELEASED:
        return stuck_cause(report)
    if failure:
        again = (
            "" if failure.reason == CONTINUING else f"{failure.message.rstrip('.')}. The pod continues in another job."
        )
        return Cause(CONTINUING, again or failure.message)
    in_doubt = report is not None and (report.failure is not None or report.doubtful)
    return _moving(facts) if facts.leaving or (in_doubt and may_continue(facts.plan, facts.history)) else None
