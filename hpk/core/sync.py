"""What the kubelet must do next for one pod, as a pure function of what it knows and the time.

`next_action` looks at a pod's facts and names one action. The pod's worker (hpk/kubelet/pods/worker.py) carries it
out, notes the result in the facts, and asks again, until the answer is to sleep. A restarted kubelet rebuilds the facts
from the API server, the back end and the pod's folder, so every action must bear being repeated.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from hpk.base.records import Json
from hpk.base.times import seconds_of
from hpk.config.settings import PodSettings
from hpk.core.facts import (
    KILL_MARGIN,
    Action,
    BeginStop,
    Do,
    Milestone,
    PodFacts,
    Results,
    Sleep,
    has_runs,
    text_of,
    when,
)
from hpk.core.moving import (
    POLL_TURN,
    hand_over,
    has_stopped,
    is_released,
    leaving_cause,
    moves,
    tend_other_terms,
    unfinished,
)
from hpk.core.request.admission import REJECTIONS
from hpk.core.request.time_limits import controller_of
from hpk.core.status.outcome import Evidence, Outcome, outcome_of
from hpk.core.status.pod import StatusFacts, has_run, pod_status
from hpk.core.terms import (
    CONTINUABLE,
    may_continue,
)
from hpk.model.cause import BRISK_WAIT, Cause
from hpk.model.hostlist import expand_hosts
from hpk.model.job import Start
from hpk.model.plan import Stop
from hpk.model.report import CONTINUING, DEADLINE, IMAGE_MISSING, RELEASED, SHUTDOWN, TERMINATED, Report

# Seconds between readings of a pod's folder, which is the only source of news while the link is down.
POLL_LINKED, POLL_UNLINKED, POLL_QUEUED, POLL_ENDED = 60, 2, 15, 1
# A status that is about to be outdated is held back this long, which spares a short pod most of its writes.
QUIET_BRISK, QUIET_STARTING, QUIET_RUNNING = 30, 1, 0.3
LINGER = 60  # how long a job may outlast its pod, since a job that ends by itself has a clean record in Slurm
LAST_READERS = 3  # a deleted pod's logs stay at least this long for those who follow them
LOST = Cause("StateLost", "The pod has run, but its files in the state folder are gone, so hpk will not run it again.")
_NO_IMAGE = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
# These failures say nothing of a node.
_FROM_OUTSIDE: tuple[str, ...] = ("Cancelled", "Preempted", "TimeLimit", "BudgetExhausted", TERMINATED, DEADLINE.reason)
_FROM_OUTSIDE += (CONTINUING, RELEASED)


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
        return "over", text_of(facts.outcome.failure)
    if facts.stop:
        return "stopping", f"within {facts.stop.grace} s {text_of(facts.stop.cause)}".strip()
    if report:
        return "running", f"in job {report.job_id} on {report.node}"
    if job:
        return "starting" if job.phase == "running" else job.phase, job.id and f"job {job.id}"
    return "waiting", text_of(waiting_cause(facts))


def next_action(facts: PodFacts, settings: PodSettings, now: float) -> Action:
    """Each rule below yields an action that is due, or else the times at which one may become due."""
    wake_at = math.inf
    for rule in _WHEN_OVER if facts.outcome else _UNTIL_OVER:
        for result in rule(facts, settings, now):
            if not isinstance(result, float | int):
                return result
            wake_at = min(wake_at, result)
    return Sleep(wake_at)


def _begin_stop(facts: PodFacts, settings: PodSettings, now: float) -> Results:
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
    stuck = report and not has_runs(report) and all(report.container(name).waiting for name in names)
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
            releases = facts.plan and facts.plan.release_after
            advice = "The pod gives it back after pods.release_after." if releases else "Delete the pod to free it."
            return Cause("IdleAllocation", f"{message} {advice}")
    return None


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
    if facts.stop or not facts.job or facts.job.phase == "refused" or has_runs(facts.report):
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


def _plan(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    if not facts.pod or facts.stop or facts.finished or facts.shutdown_grace is not None:
        return
    planned = facts.planned
    has_begun = has_run(facts.pod) and not facts.history.term  # Its status may still show the runs of earlier terms.
    if facts.job is None and (has_begun or (facts.folder.locked and not facts.folder.unreachable)):
        yield Outcome(LOST)
    if not facts.ensured and planned.make_plan and (planned.ready or facts.job):
        # Other pods may take nodes during a back-off, so its end calls for a new request.
        backs_off = facts.history.retry_at and not facts.job
        yield when(facts.history.retry_at, now, Do.PLAN) if backs_off else Do.ENSURE_JOB
    yield when(facts.plan_at, now, Do.PLAN)
    # To fail a pod that a ReplicaSet would replace at once would only make more of them.
    if planned.refusal and facts.job is None:
        is_rejected = planned.refusal.reason in REJECTIONS and not controller_of(facts.pod)
        if is_rejected or not facts.always_restarts:
            yield Outcome(planned.refusal)


def _use_folder(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    if facts.finished:  # Nothing in the folder can change what the last report says.
        return
    if not facts.stored:
        yield when(facts.store_at, now, Do.STORE_PLAN)
    yield when(facts.read_at + _poll_interval(facts), now, Do.READ_FOLDER)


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


def _deliver_stop(facts: PodFacts, settings: PodSettings, now: float) -> Results:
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


def _conclude(facts: PodFacts, settings: PodSettings, now: float) -> Results:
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
        yield outcome if outcome.failure else Outcome(unfinished(facts))
    elif facts.finished:  # It waits for Slurm's verdict, but not for ever.
        yield now + POLL_ENDED


def _end_job(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    if facts.has_job and not facts.cancelled:
        patience = 0 if not facts.finished else LINGER if facts.shutdown_grace is None else KILL_MARGIN
        yield when(facts.since["over"] + patience, now, Do.CANCEL_JOB)


def _publish(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    if not facts.pod or facts.gone:
        return
    if not (facts.published or facts.final):
        yield when(_quiet_until(facts), now, Do.PUBLISH)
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


def _clear_up(facts: PodFacts, settings: PodSettings, now: float) -> Results:
    """Once the status is written, free the files of a pod whose job has ended, or go on to its next term."""
    if moves(facts) and (not facts.has_job or has_stopped(facts.report)):
        yield now + POLL_TURN if facts.handover.gang_runs and not is_released(facts) else Do.RESUME
    elif facts.has_job or facts.handover.others():
        return
    elif facts.gone:
        # The last lines of a log can take as long as any other file to show on this host.
        kept = max(LAST_READERS, settings.file_lag if facts.log_readers else 0)
        has_logs = facts.report and facts.shutdown_grace is None
        yield when(facts.since["gone"] + (kept if has_logs else 0), now, Do.FORGET)
    elif resumes(facts):
        yield Do.RESUME
    elif facts.final and not facts.tidied:
        yield Do.TIDY
    elif facts.final and not facts.removed:
        runs = [each.run for each in facts.report.containers if each.run] if facts.report else []
        ended_at = max((run.finished_at or 0 for run in runs), default=0) or facts.since["over"]
        yield when(ended_at + settings.keep_finished, now, Do.REMOVE_FOLDER)


_UNTIL_OVER = (_begin_stop, _plan, _use_folder, _deliver_stop, _conclude, _publish, tend_other_terms, hand_over)
_WHEN_OVER = (_end_job, _publish, tend_other_terms, _clear_up)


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
    known = replace(known, resize=facts.planned.resize, leaving=leaving_cause(facts), uncounted=uncounted)
    return pod_status(facts.pod, known, now)
