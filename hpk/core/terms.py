"""How a pod goes from one allocation to the next. Pure, as all of hpk.core.

A *term* is a pod's time in one job. Each has its own number, folder and entry in the back end, so nothing that an old
job writes late can be taken for news of the present one. A pod *continues* when a time limit or a preemption ends its
term, and is *released* when it gives up an allocation in which nothing runs. Either way its `History` is stored, which
is what makes the next term the current one. A *successor* is a later term that is queued ahead of the limit. Its agent
stands by until its plan says otherwise, and the kubelet writes that only once the current term's containers have ended.
moving.py decides when each of these steps is due.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.core.lifecycle.actions import BACKOFF_RESET
from hpk.core.request.job import JobRequest, Predecessor, timed_flags, warning_lead
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.plan import Plan
from hpk.model.report import CONTINUING, RELEASED, TIME_LIMIT, ContainerReport, Report
from hpk.model.site import Site

CONTINUABLE = (TIME_LIMIT, "Preempted")
FIRST_RETRY, LAST_RETRY = 10, 3600  # the bounds of a released pod's back-off
RETRY_PATIENCE = 60  # A pod that has been released before has only this long to show that it is mended.
STANDBY_MARGIN = 300  # how long a successor stands by after the limit, in case the kubelet is slow to let it go on
LONGEST_STANDBY = 86400  # for a pod that moves out of an allocation that has no limit
EARLY_WARNING = 30  # Slurm looks at time limits this often, and sends its warning at the look before it is due.
LAST_CALL = 120  # This long before their limit, replicas begin to take turns whether or not their successors run.


@frozen
class History:
    """What a pod's earlier terms leave to the current one."""

    term: int = 0
    cause: Cause | None = None  # why the pod is between jobs, if it continues or was released
    containers: tuple[ContainerReport, ...] = ()  # the last two runs of each, whose logs are kept
    done: tuple[str, ...] = ()  # containers that have ended for good
    addresses: tuple[str, ...] = ()
    active: int = 0  # seconds in earlier jobs
    continued: int = 0  # how many times
    after: Predecessor | None = None
    waited: float = 0  # seconds for which the current term's job was queued as a successor
    releases: int = 0  # how many in a row
    retry_at: float = 0  # when a released pod may have a job again
    inputs: str = ""  # as in Planned, at the release; empty if a kubelet that had just started did not know them

    def container(self, report: Report | None, name: str) -> ContainerReport:
        """The container's report, completed with its runs in earlier jobs."""
        known = report.container(name) if report else ContainerReport(name)
        earlier = next((each for each in self.containers if each.name == name), None)
        if not earlier or known.previous:
            return known
        if known.run:
            return replace(known, previous=earlier.run)
        return replace(earlier, waiting=None if name in self.done else known.waiting or Cause("ContainerCreating"))


@dataclass(slots=True)
class OtherTerm:
    """What the kubelet knows of a term that is not the current one: a successor, or one that is to be cleared away."""

    number: int
    job: Job | None = None
    ensured: bool = False
    locked_at: float = 0  # when its agent was first seen to have begun
    exited: bool = False
    read_at: float = 0
    since: float = 0  # when it was queued, or retired
    cancel_at: float = 0  # for a retired one; infinite once it has been cancelled

    @property
    def has_job(self) -> bool:
        return self.job is not None and self.job.phase not in ("ended", "refused")

    @property
    def stands_by(self) -> bool:
        return self.has_job and self.locked_at > 0 and not self.exited and not (self.job and self.job.suspended)


@dataclass(slots=True)
class Handover:
    """The state of the way to the next term. A restarted kubelet finds the terms again, and asks for a turn anew."""

    successor: OtherTerm | None = None
    retired: dict[int, OtherTerm] = field(default_factory=dict)
    queue_at: float = 0  # not before this, since the last successor came to nothing
    failures: int = 0
    asked_at: float = -math.inf
    turn: bool = False  # The pod may stop.
    routed: bool = False  # A Service still sends it new connections.
    gang_runs: bool = False  # Another member of its gang has yet to stop.

    def others(self) -> list[OtherTerm]:
        return [*self.retired.values(), *filter(None, [self.successor])]

    def drop_successor(self, now: float) -> None:
        if self.successor:
            self.retired[self.successor.number], self.successor = self.successor, None
            self.failures += 1
            self.queue_at = now + min(FIRST_RETRY * 2 ** min(self.failures - 1, 10), STANDBY_MARGIN)


def found_again(history: History, numbers: Collection[int], now: float) -> Handover:
    """From the numbers of the terms that have folders. Only the newest can be a successor that is still wanted."""
    others = {number: OtherTerm(number, since=now) for number in numbers if number != history.term}
    newest = max(others, default=0)
    return Handover(others.pop(newest) if newest > history.term else None, others)


@frozen
class Schedule:
    queue_at: float  # when to submit the successor
    last_call: float  # from when a replica takes its turn even without one


def schedule(started_at: float, ends_at: float, grace: int, lead: float, *, service: bool) -> Schedule:
    """The pod moves as soon as its successor runs, so a `lead` shortens its term, and costs no overlap.

    A service is there to answer, and may give half of a short term to that. Other pods lose work at each move.
    """
    limit = ends_at - started_at
    # From this time on the agent may get the warning of the limit, and stop the pod by itself.
    stop_at = max(ends_at - warning_lead(grace, round(limit)) - EARLY_WARNING, started_at + limit / 2)
    lead = min(lead, (stop_at - started_at) / (2 if service else 10))
    return Schedule(stop_at - lead, stop_at - min(lead / 2, LAST_CALL))


def time_limit(request: JobRequest, site: Site) -> int:
    """The seconds that the request's job asks for, or 0 for no limit."""
    minutes = timed_flags(request, site)["time"] or ""
    return 60 * int(minutes) if minutes.isdecimal() else 0


def may_continue(plan: Plan | None, history: History) -> bool:
    return plan is not None and history.continued + 1 < plan.most_jobs


def moves_on(failure: Cause | None, plan: Plan | None, history: History) -> bool:
    """Whether a term that ends this way is followed by another, with the pod's phase and address kept."""
    reason = failure.reason if failure else ""
    return reason in (CONTINUING, RELEASED) or (reason in CONTINUABLE and may_continue(plan, history))


def in_term(plan: Plan, history: History) -> Plan:
    """The plan for the current term: restart counts and the deadline go on, and what has ended for good stays so."""
    attempts = {each.name: each.run.attempt + 1 for each in history.containers if each.run}
    containers = tuple(
        replace(each, first_attempt=max(each.first_attempt, attempts[each.name])) if each.name in attempts else each
        for each in plan.containers
        if each.name not in history.done
    )
    patience = min(plan.release_after, RETRY_PATIENCE) if history.releases else plan.release_after
    plan = replace(plan, containers=containers, term=history.term, standby_until=0)
    return replace(plan, active_before=history.active, release_after=patience)


def after_planning(history: History, inputs: str, now: float) -> History:
    """A released pod's back-off ends at its time, or when its inputs change. They are empty if it is not ready."""
    if inputs and 0 < history.retry_at <= now:
        return replace(history, retry_at=0)
    if not history.retry_at or inputs == history.inputs:
        return history
    return replace(history, retry_at=0) if history.inputs else replace(history, inputs=inputs)


def carried(history: History, term: int, pod: Json, report: Report | None, now: float) -> History:
    """What any later term inherits. `pod` has the status that was written when the current one ended."""
    names = dict.fromkeys(each.name for each in (*history.containers, *(report.containers if report else ())))
    runs = (_last_runs(history.container(report, name), now) for name in names)
    active = history.active + (round(now - report.started_at) if report else 0)
    return History(
        term,
        containers=tuple(each for each in runs if each.run),
        done=tuple(_done(pod)),
        active=active,
        continued=history.continued,
    )


def released(history: History, earlier: int, report: Report, release_after: int, inputs: str, now: float) -> History:
    """`earlier` is how many releases in a row there have been. A job that did work for a while ends such a row."""
    releases = 1 if now - report.started_at > release_after + BACKOFF_RESET else earlier + 1
    retry_at = now + min(max(release_after, FIRST_RETRY) * 2 ** min(releases - 1, 10), LAST_RETRY)
    stuck = stuck_cause(report)
    message = f"{stuck.message} It is tried again at {timestamp(retry_at)}, or at once if its inputs change."
    return replace(history, cause=Cause(stuck.reason, message), releases=releases, retry_at=retry_at, inputs=inputs)


def stuck_cause(report: Report) -> Cause:
    """Why the pod was released, under the reason that a kubelet gives such a container."""
    stuck = report.stuck or Cause(RELEASED)
    return Cause(stuck.reason, f"{stuck.message.rstrip('. ')}. The pod has given job {report.job_id} back.")


def _last_runs(known: ContainerReport, now: float) -> ContainerReport:
    run = known.run
    if run and run.finished_at is None:  # Its job ended under it.
        run = replace(run, finished_at=now, exit_code=137)
    return ContainerReport(known.name, run, known.previous)


def _done(pod: Json) -> Iterator[str]:
    """Init containers are never done, since what they wrote to an emptyDir is gone with the job."""
    status = pod.get("status", {})
    for entry in (*status.get("containerStatuses", ()), *status.get("ephemeralContainerStatuses", ())):
        if "terminated" in entry["state"]:
            yield entry["name"]
