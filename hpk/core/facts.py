"""What the kubelet knows of one pod, and the actions that it can take. sync.py leads from the one to the other."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.request.job import JobRequest
from hpk.core.status.outcome import Outcome
from hpk.core.status.pod import FINAL_PHASES
from hpk.core.terms import (
    Handover,
    History,
)
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.plan import Plan, Stop
from hpk.model.report import CONTINUING, Report

KILL_MARGIN = 20  # from the end of the grace period until the job is cancelled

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
    gang_grace: int = 0  # the longest grace period in its gang, which decides when all members are told to stop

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


Results = Iterator[Action | float]


def when(due: float, now: float, action: Action) -> Action | float:
    return action if now >= due else due


def has_runs(report: Report | None) -> bool:
    return report is not None and any(container.run for container in report.containers)


def text_of(cause: Cause | None) -> str:
    return ": ".join(filter(None, (cause.reason, cause.message))) if cause else ""
