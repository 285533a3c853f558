"""What the kubelet must do next for one pod, as a pure function of what it knows and the time.

`next_action` looks at a pod's facts and names one action. The pod's worker (hpk/kubelet/pods/worker.py) carries it
out, notes the result in the facts, and asks again, until the answer is to sleep. A restarted kubelet rebuilds the facts
from the API server, the back end and the pod's folder, so every action must bear being repeated.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.times import seconds_of, timestamp
from hpk.config.settings import PodSettings
from hpk.core.lifecycle.result import job_status
from hpk.core.request.admission import REJECTIONS
from hpk.core.request.job import JobRequest, Predecessor
from hpk.core.request.time_limits import controller_of
from hpk.core.status.outcome import Evidence, Outcome, outcome_of
from hpk.core.status.pod import FINAL_PHASES, StatusFacts, has_run, pod_status
from hpk.core.terms import (
    CONTINUABLE,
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
from hpk.model.cause import BRISK_WAIT, Cause
from hpk.model.hostlist import expand_hosts
from hpk.model.job import Job, Start
from hpk.model.plan import ENDS_AT, Plan, Stop
from hpk.model.report import CONTINUING, DEADLINE, IMAGE_MISSING, RELEASED, SHUTDOWN, TERMINATED, Report

# Seconds between readings of a pod's folder, which is the only source of news while the link is down.
POLL_LINKED, POLL_UNLINKED, POLL_QUEUED, POLL_ENDED = 60, 2, 15, 1
# A status that is about to be outdated is held back this long, which spares a short pod most of its writes.
QUIET_BRISK, QUIET_STARTING, QUIET_RUNNING = 30, 1, 0.3
POLL_TURN = 0.5
DRAINED, LONGEST_DRAIN = 1, 15  # seconds for agents to hear that a pod has left its Services, and for it to leave them
END_TOLERANCE = 15  # The agent and Slurm differ a little about the end of a job, which is not worth a write.
KILL_MARGIN = 20  # from the end of the grace period until the job is cancelled
LINGER = 60  # how long a job may outlast its pod, since a job that ends by itself has a clean record in Slurm
LAST_READERS = 3  # a deleted pod's logs stay at least this long for those who follow them
LOST = Cause("StateLost", "The pod has run, but its files in the state folder are gone, so hpk will not run it again.")
_NO_IMAGE = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
# These failures say nothing of a node.
_FROM_OUTSIDE: tuple[str, ...] = ("Cancelled", "Preempted", "TimeLimit", "BudgetExhausted", TERMINATED, DEADLINE.reason)
_FROM_OUTSIDE += (CONTINUING, RELEASED)

Milestone = Literal["queued", "starting", "reported", "finished", "ended", "over", "gone", "turn", "unrouted"]


class Do(Enum):
    PLAN = auto()
    ENSURE_JOB = auto()  # give the back end the newest request, and an agent the newest plan
    STORE_PLAN = auto()
    READ_FOLDER = auto()
    INTERRUPT = auto()  # signal an agent that has no link to read its plan
    CANCEL_JOB = auto()
    PUBLISH = auto()  # write the status
    DELETE_POD = auto()
    TIDY = auto()  # remove all but the logs and the report
    REMOVE_FOLDER = auto()
    QUEUE_SUCCESSOR = auto()
    READ_SUCCESSOR = auto()  # see whether its agent stands by
    DROP_SUCCESSOR = auto()
    ASK_FOR_TURN = auto()  # to stop, and continue in the next job
    RESUME = auto()  # begin the next term
    FORGET = auto()  # remove the folder, and end the worker


@frozen
class BeginStop:
    stop: Stop
    cancel_at: float


@frozen
class Retire:
    """Cancel the job of a term that is not the current one, or clear the term away once its job has ended."""

    term: int


@frozen
class Sleep:
    until: float


Action = Do | BeginStop | Retire | Outcome | Sleep  # an Outcome is to be recorded: the pod is over


@frozen
class Planned:
    """The result of planning a pod."""

    request: JobRequest | None = None
    # A plan holds a copy of each ConfigMap and Secret that it uses, so it is made only for a pod that gets a job.
    make_plan: Callable[[], Plan] | None = None
    ready: bool = False  # a job would have something to run
    refusal: Cause | None = None  # the pod cannot run as it is written
    problem: Cause | None = None  # there is no plan yet, but there may be one later
    blocked: Mapping[str, Cause] = field(default_factory=dict)  # why containers cannot start, by their names
    resize: Cause | None = None  # why the plan keeps other resources than the spec has
    warnings: tuple[Cause, ...] = ()
    retry_at: float = math.inf
    inputs: str = ""  # a digest of what the plan is made from


@frozen
class FolderSnapshot:
    """What the pod's folder held at one reading, apart from the report."""

    locked: bool = False
    exit_status: int | None = None
    output: str = ""  # the end of the job's own output, which is read only once the job has ended
    damage: str = ""  # what was wrong with the report
    unreachable: bool = False  # the filesystem failed, so a file that was not found may still exist


_NOT_PLANNED, _NOT_READ, _NO_HISTORY = Planned(), FolderSnapshot(), History()


@dataclass(slots=True)
class PodFacts:
    """All that the kubelet knows of one pod. Only the pod's worker changes it."""

    pod: Json | None = None  # None for a folder whose pod has not been seen
    seen_at: float = math.inf
    gone: bool = False  # from the API
    shutdown_grace: int | None = None  # set while the cluster is being stopped
    log_readers: int = 0
    job: Job | None = None
    linked: bool = False
    report: Report | None = None
    since: dict[Milestone, float] = field(default_factory=dict)  # when each was first reached

    planned: Planned = _NOT_PLANNED
    plan_at: float = 0  # when to plan again
    plan: Plan | None = None  # the newest, once the pod has a folder
    stored: bool = True  # the folder holds that plan
    store_at: float = 0  # when to try again, after `store_error`
    store_error: Cause | None = None
    folder: FolderSnapshot = _NOT_READ
    read_at: float = 0  # 0 if something has happened that outdates the snapshot

    stop: Stop | None = None
    cancel_at: float = math.inf
    outcome: Outcome | None = None

    history: History = _NO_HISTORY
    handover: Handover = field(default_factory=Handover)
    ends_at: float = 0  # the time limit of its allocation, if that is known

    # What has been done already.
    ensured: bool = False  # with the newest result of planning
    interrupted: int = 0  # the revision of the plan that the agent was last signalled about
    cancelled: bool = False
    published: bool = False  # since anything last happened
    deletion_sent: bool = False
    start_noted: bool = False  # The back end knows how the job began.
    tidied: bool = False
    removed: bool = False

    @property
    def has_job(self) -> bool:
        return self.job is not None and self.job.phase not in ("ended", "refused")

    @property
    def final(self) -> bool:
        return self.pod is not None and self.pod.get("status", {}).get("phase") in FINAL_PHASES

    @property
    def deleted(self) -> bool:
        return self.gone or (self.pod is not None and "deletionTimestamp" in self.pod["metadata"])

    @property
    def always_restarts(self) -> bool:
        return self.pod is not None and self.pod["spec"].get("restartPolicy", "Always") == "Always"

    @property
    def finished(self) -> bool:
        return self.report is not None and self.report.finished

    @property
    def settled(self) -> bool:
        """No job of the pod is left, so a cluster that is being stopped need not wait for it."""
        others = any(each.has_job for each in self.handover.others())
        return not (self.has_job or others) and (self.outcome is not None or self.job is None)

    @property
    def allocation(self) -> str:
        """Slurm's id of the job that the pod runs in, which may be a pool's."""
        return (self.report.job_id if self.report else self.job.id if self.job else "").partition(".")[0]

    @property
    def leaving(self) -> bool:
        """It has had its turn to move to another job."""
        return self.handover.turn or bool(self.stop and self.stop.cause and self.stop.cause.reason == CONTINUING)

    @property
    def next_term(self) -> int:
        handover = self.handover
        return handover.successor.number if handover.successor else max((self.history.term, *handover.retired)) + 1


def milestones(facts: PodFacts) -> Iterator[Milestone]:
    """Those that hold now. The worker notes in `facts.since` when each first held."""
    phase = facts.job.phase if facts.job else ""
    reached: dict[Milestone, object] = {
        "queued": phase == "queued",
        "starting": _starting(facts),
        "reported": facts.report,
        "finished": facts.finished,
        "ended": phase == "ended",
        "over": facts.outcome,
        "gone": facts.gone,
        "turn": facts.handover.turn,
        "unrouted": facts.handover.turn and not facts.handover.routed,
    }
    return (name for name, holds in reached.items() if holds)


def stage(facts: PodFacts) -> tuple[str, str]:
    """Where the pod is on its way, and the details, for the kubelet's log."""
    job, report = facts.job, facts.report
    if facts.outcome:
        return "over", _text(facts.outcome.failure)
    if facts.stop:
        return "stopping", f"within {facts.stop.grace} s {_text(facts.stop.cause)}".strip()
    if report:
        return "running", f"in job {report.job_id} on {report.node}"
    if job:
        return "starting" if job.phase == "running" else job.phase, job.id and f"job {job.id}"
    return "waiting", _text(waiting_cause(facts))


def next_action(facts: PodFacts, settings: PodSettings, now: float) -> Action:
    """Each rule below yields an action that is due, or else the times at which one may become due."""
    wake_at = math.inf
    for rule in _WHEN_OVER if facts.outcome else _UNTIL_OVER:
        for result in rule(facts, settings, now):
            if not isinstance(result, float | int):
                return result
            wake_at = min(wake_at, result)
    return Sleep(wake_at)


_Results = Iterator[Action | float]


def _when(due: float, now: float, action: Action) -> Action | float:
    return action if now >= due else due


def _begin_stop(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    """A stop is never taken back. A later one can only shorten the grace period."""
    wanted, stop = _wanted_stop(facts, now), facts.stop
    if wanted and (stop is None or wanted.grace < stop.grace):
        stop = Stop(wanted.grace, stop.cause if stop else wanted.cause)
    if stop and (stop != facts.stop or facts.cancel_at == math.inf):
        yield BeginStop(stop, min(facts.cancel_at, now + stop.grace + KILL_MARGIN))
    yield _deadline(facts)


def _wanted_stop(facts: PodFacts, now: float) -> Stop | None:
    if facts.gone or facts.final:
        return Stop(1)
    if facts.pod and facts.deleted:
        return Stop(facts.pod["metadata"].get("deletionGracePeriodSeconds", 30))
    if facts.shutdown_grace is not None and facts.has_job:
        grace = min(facts.shutdown_grace, facts.plan.grace if facts.plan else 0)
        return Stop(grace, Cause(SHUTDOWN, "The cluster was stopped."))
    if cause := _lacks_image(facts):
        return Stop(0, cause)
    return Stop(0, DEADLINE) if now >= _deadline(facts) else None


def _lacks_image(facts: PodFacts) -> Cause | None:
    """Set if the pod has yet to run anything, and cannot get the image to begin with. It then waits without a job.

    A job in Slurm's queue keeps its place, since the image may be there by the time that the job starts.
    """
    planned, job, report = facts.planned, facts.job, facts.report
    if planned.ready or not job or not facts.has_job or facts.finished or facts.stop:
        return None
    first = next(iter(facts.plan.containers), None) if facts.plan else None
    names = [name for name in planned.blocked if not first or first.role == "main" or name == first.name]
    causes = [planned.blocked[name] for name in names]
    stuck = report and not _has_runs(report) and all(report.container(name).waiting for name in names)
    idle = stuck or job.phase == "held"
    if idle and causes and all(cause.reason in _NO_IMAGE for cause in causes):
        return Cause(IMAGE_MISSING, f"The pod gives up its job until it has an image. {causes[0].message}")
    return None


def missing_images(report: Report) -> list[str]:
    """The containers whose image files the agent cannot find."""
    return [each.name for each in report.containers if each.waiting and each.waiting.reason == IMAGE_MISSING]


def awaits_image(report: Report | None, container: str) -> bool:
    """Whether the kubelet should check on the container's image file, since the container waits to start from it."""
    state = report.container(container) if report else None
    return state is None or state.run is None or state.waiting is not None


def idle_allocation(facts: PodFacts) -> Cause | None:
    """Set while a pod that has run keeps its job, for the sake of its volumes, only to wait for an image or a key."""
    report = facts.report
    if not report or facts.finished or facts.stop or facts.outcome:
        return None
    if any(each.run and each.run.finished_at is None for each in report.containers):
        return None
    for lack, reasons in (("image", _NO_IMAGE), ("configuration", ("CreateContainerConfigError",))):
        if names := ", ".join(
            each.name for each in report.containers if each.waiting and each.waiting.reason in reasons
        ):
            message = f"Job {report.job_id} holds its allocation and runs nothing, for lack of the {lack} of {names}."
            return Cause("IdleAllocation", f"{message} Delete the pod to free it.")
    return None


def _has_runs(report: Report | None) -> bool:
    return report is not None and any(container.run for container in report.containers)


def start_of(facts: PodFacts) -> Start | None:
    """How the pod's job began, once that is known. A pod that was stopped or refused tells nothing."""
    if not facts.pod or facts.final:
        return None
    about, job, report = facts.pod["metadata"], facts.job, facts.report
    owner = controller_of(facts.pod)
    uid, name = (owner["uid"], f"{owner['kind']} {about['namespace']}/{owner['name']}") if owner else ("", "")
    runs = [each.run for each in report.containers if each.run] if report else []
    if report and any(run.reason != "StartError" for run in runs):
        return Start(uid, name, report.node)
    if report and (full := next((run for run in runs if "no space left" in run.message.lower()), None)):
        return Start(uid, name, report.node, Cause(full.reason, full.message))  # Other such errors are the pod's own.
    if not (failure := _early_failure(facts)):
        return None
    node = (
        report.node if report else next(iter(expand_hosts(job.node)), "") if job else ""
    )  # The first runs the script.
    return Start(uid, name, "" if failure.reason in _FROM_OUTSIDE else node, failure)


def _early_failure(facts: PodFacts) -> Cause | None:
    """Why the pod's job ended before any container had started, if it did."""
    if facts.stop or not facts.job or facts.job.phase == "refused" or _has_runs(facts.report):
        return None
    if facts.folder.exit_status == 0 and not facts.finished:  # The agent ended well, and only its report is lost.
        return None
    return facts.outcome.failure if facts.outcome and facts.pod and not has_run(facts.pod) else None


def paused(facts: PodFacts) -> Cause | None:
    job = facts.job
    if not job or not job.suspended or facts.outcome:
        return None
    return Cause("Suspended", f"Slurm has suspended job {job.id.partition('.')[0]}, so the pod's processes stand still")


def _deadline(facts: PodFacts) -> float:
    """activeDeadlineSeconds of a pod that cannot begin. Once there is a job, the agent counts, from its own start."""
    if facts.job or facts.stop or not facts.pod or facts.history.after:
        return math.inf
    seconds, start = facts.pod["spec"].get("activeDeadlineSeconds"), facts.pod.get("status", {}).get("startTime")
    return seconds_of(start) + seconds if start and seconds else math.inf


def _plan(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    if not facts.pod or facts.stop or facts.finished or facts.shutdown_grace is not None:
        return
    planned = facts.planned
    has_begun = has_run(facts.pod) and not facts.history.term  # Its status may still show the runs of earlier terms.
    if facts.job is None and (has_begun or (facts.folder.locked and not facts.folder.unreachable)):
        yield Outcome(LOST)
    if not facts.ensured and planned.make_plan and (planned.ready or facts.job):
        yield _when(0 if facts.job else facts.history.retry_at, now, Do.ENSURE_JOB)
    yield _when(facts.plan_at, now, Do.PLAN)
    # To fail a pod that a ReplicaSet would replace at once would only make more of them.
    if planned.refusal and facts.job is None:
        is_rejected = planned.refusal.reason in REJECTIONS and not controller_of(facts.pod)
        if is_rejected or not facts.always_restarts:
            yield Outcome(planned.refusal)


def _use_folder(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    if facts.finished:  # Nothing in the folder can change what the last report says.
        return
    if not facts.stored:
        yield _when(facts.store_at, now, Do.STORE_PLAN)
    yield _when(facts.read_at + _poll_interval(facts), now, Do.READ_FOLDER)


def _poll_interval(facts: PodFacts) -> float:
    job = facts.job
    if job is None or job.phase in ("held", "refused"):
        return math.inf
    if job.phase == "ended":
        return POLL_ENDED
    if facts.linked:
        return POLL_LINKED
    if job.phase == "queued" and not facts.report:
        return min(1 + max(facts.read_at - facts.since["queued"], 0) / 4, POLL_QUEUED)
    return POLL_UNLINKED


def _deliver_stop(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    """An agent that can learn of the stop gets its grace period. Any other job is cancelled at once."""
    job, plan = facts.job, facts.plan
    if not (facts.stop and job and facts.has_job) or facts.cancelled or facts.finished:
        return
    begun = facts.report or job.phase == "running" or facts.folder.locked
    if not (begun and plan and (facts.stored or facts.linked)) or now >= facts.cancel_at:
        yield Do.CANCEL_JOB
    elif not facts.linked and facts.interrupted != plan.revision:
        yield Do.INTERRUPT
    yield facts.cancel_at


def _conclude(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    folder = facts.folder
    if folder.unreachable and facts.job and facts.job.phase == "ended" and not (facts.finished or facts.stop):
        return  # The missing report may be there, so its absence is no evidence.
    verdict = facts.job.cause.reason if facts.job and facts.job.cause else ""
    evidence = Evidence(
        facts.job,
        facts.report,
        facts.stop,
        locked=folder.locked,
        stop_stored=facts.stored and facts.plan is not None,
        exit_status=folder.exit_status,
        output=" ".join(filter(None, (folder.damage, folder.output and f"Its output ends: {folder.output}"))),
        since_finished=now - facts.since.get("finished", now),
        since_ended=now - facts.since.get("ended", now),
        file_lag=settings.file_lag,
        continues=may_continue(facts.plan, facts.history) and verdict in CONTINUABLE,
    )
    if outcome := outcome_of(evidence):
        yield outcome if outcome.failure else Outcome(_unfinished(facts))
    elif facts.finished:  # It waits for Slurm's verdict, but not for ever.
        yield now + POLL_ENDED


def _unfinished(facts: PodFacts) -> Cause | None:
    """Set if the containers' exit codes are not the pod's result, since they come from a move to another job."""
    plan, report = facts.plan, facts.report
    if facts.leaving and plan and report and job_status(plan, report):  # A peer that stopped first has made it fail.
        return _moving(facts)
    mains = [each.name for each in plan.containers if each.role == "main"] if plan else []
    if facts.history.containers and not (report and all(report.container(name).run for name in mains)):
        return Cause("Unfinished", "The pod ended before its containers had started again in its last job.")
    return None


def _hand_over(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    """Queue a successor, wait for it and for the pod's turn, take the pod out of its Services, and stop it."""
    handover, successor = facts.handover, facts.handover.successor
    if facts.stop or facts.finished:
        return
    if handover.turn:
        yield _when(_drained_at(facts), now, _stop_to_continue(facts, now))
        yield now + POLL_TURN
    if handover.turn or not (times := _schedule(facts, settings)):
        return
    if not (successor and successor.ensured):
        yield _when(max(times.queue_at, handover.queue_at), now, Do.QUEUE_SUCCESSOR)
    if successor and successor.job and successor.job.phase != "held":
        pause = POLL_TURN if successor.job.phase == "running" else min(1 + (now - successor.since) / 20, POLL_QUEUED)
        yield _when(successor.read_at + pause, now, Do.READ_SUCCESSOR)
    is_replica = facts.always_restarts and not (facts.plan and facts.plan.gang)
    from_when = 0 if successor and successor.stands_by else times.last_call if is_replica else math.inf
    yield _when(max(from_when, handover.asked_at + POLL_TURN), now, Do.ASK_FOR_TURN)


def _schedule(facts: PodFacts, settings: PodSettings) -> Schedule | None:
    """None unless the pod runs, and will need another job."""
    plan, report, job, request = facts.plan, facts.report, facts.job, facts.planned.request
    if not (plan and report and job and request and facts.has_job and may_continue(plan, facts.history)):
        return None
    if job.move:
        return Schedule(0, math.inf)
    deadline = report.started_at - facts.history.active + (request.deadline or math.inf)
    if not facts.ends_at or deadline < facts.ends_at - plan.grace or job.suspended or report.failure:
        return None
    waited = facts.history.waited or report.started_at - facts.since.get("queued", math.inf)
    lead = max(settings.successor_lead, 1.5 * waited)  # The successor may wait as long as this job has.
    return schedule(report.started_at, facts.ends_at, plan.grace, lead, service=facts.always_restarts)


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


def _tend_other_terms(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    if facts.handover.successor and (not _wants_successor(facts) or successor_trouble(facts)):
        yield Do.DROP_SUCCESSOR
    for term in facts.handover.retired.values():
        yield _when(term.cancel_at if term.has_job else 0, now, Retire(term.number))


def _wants_successor(facts: PodFacts) -> bool:
    if facts.deleted or facts.final or facts.shutdown_grace is not None:
        return False
    if facts.outcome:
        return moves(facts) and not _is_released(facts)
    return facts.leaving or may_continue(facts.plan, facts.history)


def successor_trouble(facts: PodFacts) -> Cause | None:
    """Set once the successor cannot take the pod up any more."""
    successor = facts.handover.successor
    if not successor or not (successor.exited or (successor.job and not successor.has_job)):
        return None
    why = _text(successor.job.cause if successor.job else None) or "it ended while it stood by"
    return Cause("SuccessorFailed", f"The job in which the pod was to continue is lost, so it gets another: {why}")


def successor_notice(facts: PodFacts) -> Cause:
    when = f"at {timestamp(facts.ends_at)}" if facts.ends_at and not (facts.job and facts.job.move) else "early"
    return Cause("SuccessorQueued", f"Job {facts.allocation} ends {when}, so the pod's next job is being queued.")


def idle_successor(facts: PodFacts, now: float) -> Cause | None:
    successor = facts.handover.successor
    if not (successor and successor.job and successor.stands_by and now > successor.locked_at + LINGER):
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


def _end_job(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    if facts.has_job and not facts.cancelled:
        patience = 0 if not facts.finished else LINGER if facts.shutdown_grace is None else KILL_MARGIN
        yield _when(facts.since["over"] + patience, now, Do.CANCEL_JOB)


def _publish(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    if not facts.pod or facts.gone:
        return
    if not (facts.published or facts.final):
        yield _when(_quiet_until(facts), now, Do.PUBLISH)
    grace = facts.pod["metadata"].get("deletionGracePeriodSeconds")
    if facts.outcome and facts.deleted and grace != 0 and not facts.deletion_sent:
        yield Do.DELETE_POD


def _quiet_until(facts: PodFacts) -> float:
    if facts.outcome or facts.stop:
        return 0
    if facts.report:
        return 0 if facts.always_restarts else facts.since["reported"] + QUIET_RUNNING
    if facts.job and facts.job.cause == BRISK_WAIT:
        return facts.seen_at + QUIET_BRISK
    return facts.since["starting"] + QUIET_STARTING if _starting(facts) else 0


def _starting(facts: PodFacts) -> bool:
    """Whether the job is about to get its id, or its agent is about to report."""
    job = facts.job
    return job is not None and not facts.report and (job.phase == "running" or not (job.id or job.cause))


def _clear_up(facts: PodFacts, settings: PodSettings, now: float) -> _Results:
    """Once the status is written, free the files of a pod whose job has ended, or go on to its next term."""
    if moves(facts) and (not facts.has_job or _has_stopped(facts.report)):
        yield now + POLL_TURN if facts.handover.gang_runs and not _is_released(facts) else Do.RESUME
    elif facts.has_job or facts.handover.others():
        return
    elif facts.gone:
        # The last lines of a log can take as long as any other file to show on this host.
        kept = max(LAST_READERS, settings.file_lag if facts.log_readers else 0)
        has_logs = facts.report and facts.shutdown_grace is None
        yield _when(facts.since["gone"] + (kept if has_logs else 0), now, Do.FORGET)
    elif resumes(facts):
        yield Do.RESUME
    elif facts.final and not facts.tidied:
        yield Do.TIDY
    elif facts.final and not facts.removed:
        runs = [each.run for each in facts.report.containers if each.run] if facts.report else []
        ended_at = max((run.finished_at or 0 for run in runs), default=0) or facts.since["over"]
        yield _when(ended_at + settings.keep_finished, now, Do.REMOVE_FOLDER)


def _has_stopped(report: Report | None) -> bool:
    """This, or the end of the job, is the evidence on which another job may run the pod."""
    runs = [each.run for each in report.containers if each.run] if report else []
    return report is not None and report.finished and all(run.finished_at is not None for run in runs)


_UNTIL_OVER = (_begin_stop, _plan, _use_folder, _deliver_stop, _conclude, _publish, _tend_other_terms, _hand_over)
_WHEN_OVER = (_end_job, _publish, _tend_other_terms, _clear_up)


def moves(facts: PodFacts) -> bool:
    """Whether the pod's term is over, and it continues or has been released."""
    if not (facts.outcome and facts.pod) or facts.deleted or facts.final:
        return False
    return moves_on(facts.outcome.failure, facts.plan, facts.history)


def _is_released(facts: PodFacts) -> bool:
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
    if _is_released(facts) and report:
        return released(history, old.releases, report, settings.release_after, facts.planned.inputs, now)
    return replace(
        history,
        cause=_leaving(facts),
        after=predecessor(facts),
        continued=old.continued + _has_runs(report),  # A job in which nothing began does not count toward the cap.
        waited=(successor.locked_at or now) - successor.since if successor else 0,
    )


def resumed(facts: PodFacts, history: History, now: float) -> PodFacts:
    """The facts with which the next term begins. The last job gets a while to end by itself."""
    left = OtherTerm(facts.history.term, facts.job, cancel_at=now + KILL_MARGIN)
    retired = facts.handover.retired | ({left.number: left} if history.term else {})
    known = facts.pod, facts.seen_at, facts.gone, facts.shutdown_grace, facts.log_readers
    return PodFacts(*known, history=history, handover=Handover(retired=retired))


def _leaving(facts: PodFacts) -> Cause | None:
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


def resumes(facts: PodFacts) -> bool:
    """After `hpk down`, as after a node's reboot, a pod runs again if it always restarts or has not yet run.

    So does one that gave up its job for lack of an image. And a controller's pod that always restarts tries again after
    a job that died early, as it would after a failed sandbox, since each replacement would leave a Failed pod behind.
    """
    failure, report, job = facts.outcome and facts.outcome.failure, facts.report, facts.job
    if not (failure and facts.pod) or facts.deleted or facts.final:
        return False
    if moves(facts):
        return True
    if failure.reason not in (SHUTDOWN, IMAGE_MISSING):
        died_early = _early_failure(facts) and failure.reason not in _FROM_OUTSIDE
        return bool(died_early and facts.always_restarts and controller_of(facts.pod))
    if facts.always_restarts:
        return True
    if report:
        return report.finished and not any(container.run for container in report.containers)
    return not (facts.folder.locked or (job and job.node))


def waiting_cause(facts: PodFacts) -> Cause | None:
    """Why the pod as a whole has not begun."""
    if facts.report or facts.outcome:
        return None
    planned = facts.planned
    problem = planned.problem and Cause("", planned.problem.message)
    between = None if planned.blocked and not facts.history.retry_at else facts.history.cause
    return facts.store_error or planned.refusal or problem or (facts.job.cause if facts.job else between)


def status_of(facts: PodFacts, host_ip: str, now: float) -> Json:
    assert facts.pod
    again = resumes(facts)
    outcome = None if again else facts.outcome
    queued = not facts.report and facts.job is not None and facts.job.phase in ("held", "queued")
    blocked, waiting = facts.planned.blocked, waiting_cause(facts)
    known = StatusFacts(host_ip, facts.report, blocked, waiting, outcome, again, facts.seen_at, paused(facts), queued)
    # A Job counts the restarts of such a pod as failures.
    uncounted = facts.history.continued if facts.pod["spec"].get("restartPolicy") == "OnFailure" else 0
    known = replace(known, resize=facts.planned.resize, leaving=_leaving(facts), uncounted=uncounted)
    return pod_status(facts.pod, known, now)


def _text(cause: Cause | None) -> str:
    return ": ".join(filter(None, (cause.reason, cause.message))) if cause else ""
