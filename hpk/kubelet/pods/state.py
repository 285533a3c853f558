"""What the kubelet knows of one pod, and the things that it acts through."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from hpk.backends.interface import Backend
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.core.status.outcome import Outcome
from hpk.core.status.pod import FINAL_PHASES, has_run
from hpk.kube.api import Api
from hpk.kubelet.events import Events
from hpk.kubelet.pods.publisher import Publisher
from hpk.kubelet.pods.record import PodRecord
from hpk.link.server import LinkServer
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.messages import PlanMessage
from hpk.model.plan import Plan, Stop
from hpk.model.report import Report
from hpk.state.layout import PodFolder


@frozen
class Planned:
    plan: Plan | None
    request: JobRequest
    warnings: tuple[Cause, ...] = ()
    problem: Cause | None = None  # why there is no plan
    ready: bool = False  # a job would have something to run
    retry_at: float = math.inf


class Planning(Protocol):
    async def plan(self, pod: Json, previous: Plan | None, *, submitted: bool) -> Planned: ...

    def observe(self, report: Report) -> None: ...

    def release(self) -> None: ...


@frozen
class Kit:
    info: ClusterInfo
    api: Api
    links: LinkServer
    backend: Backend
    events: Events
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    planner: Callable[[str], Planning]


@dataclass(slots=True)
class Progress:
    """How far one job of the pod has come. All of it can be worked out again after a restart."""

    report: Report | None = None
    stop: Stop | None = None
    outcome: Outcome | None = None
    waiting: Cause | None = None
    blocked: dict[str, Cause] = field(default_factory=dict)
    plan_at: float = 0
    read_at: float = 0
    cancel_at: float = math.inf
    interrupted: int = 0  # the revision of the plan that the agent was last signalled about
    first_seen: dict[str, float] = field(default_factory=dict)
    tidied: bool = False

    def age(self, what: str) -> float:
        """Seconds since this was first asked."""
        now = time.time()
        return now - self.first_seen.setdefault(what, now)


class PodState:
    def __init__(self, kit: Kit, folder: PodFolder, shutdown_grace: int | None) -> None:
        self.kit, self.folder, self.uid = kit, folder, folder.uid
        self.record, self.progress = PodRecord(folder), Progress()
        self.publisher: Publisher | None = None  # None for a folder whose pod has not been seen
        self.gone = False  # from the API
        self.shutdown_grace = shutdown_grace  # set while the cluster is being stopped
        self.settled = False  # no job of it is left, and the API knows
        self._planner: Planning | None = None

    @property
    def pod(self) -> Json:
        assert self.publisher
        return self.publisher.pod

    @property
    def report(self) -> Report | None:
        return self.progress.report

    @property
    def job(self) -> Job | None:
        return self.kit.backend.job(self.uid)

    @property
    def over(self) -> bool:
        return self.progress.outcome is not None

    @property
    def has_job(self) -> bool:
        return (job := self.job) is not None and job.phase not in ("ended", "refused")

    @property
    def linked(self) -> bool:
        return self.kit.links.connected(self.uid)

    @property
    def final(self) -> bool:
        return self.publisher is not None and self.pod.get("status", {}).get("phase") in FINAL_PHASES

    @property
    def deleted(self) -> bool:
        return self.gone or (self.publisher is not None and "deletionTimestamp" in self.pod["metadata"])

    @property
    def always_restarts(self) -> bool:
        return bool(self.pod["spec"].get("restartPolicy", "Always") == "Always")

    @property
    def planner(self) -> Planning:
        self._planner = self._planner or self.kit.planner(self.uid)
        return self._planner

    def release_planner(self) -> None:
        if self._planner:
            self._planner.release()
            self._planner = None

    def adopt(self) -> None:
        self.record.load_plan()
        self.progress.report = self.record.report()
        self.progress.stop = self.record.plan.stop if self.record.plan else None

    def see(self, pod: Json) -> None:
        if self.publisher:
            if _planned_from(pod) != _planned_from(self.pod):
                self.progress.plan_at = 0
            self.publisher.see(pod)
            return
        self.publisher = Publisher(self.kit.api, self.kit.events, pod)
        if self.report:
            self.publisher.relay(self.report, quietly=has_run(pod))
            self.planner.observe(self.report)

    def take(self, report: Report | None) -> None:
        known = self.report
        if report is None or self.over or (known and report.sequence <= known.sequence):
            return
        self.progress.report = report
        if self.publisher:
            self.publisher.relay(report)
            self.planner.observe(report)
        if report.finished or not known:
            self.kit.backend.poll_soon(self.uid)

    def tell(self, topic: str, cause: Cause | None, container: str = "", *, warning: bool = True) -> None:
        if self.publisher:
            self.publisher.tell(topic, cause, container, warning=warning)

    def send_plan(self) -> None:
        if self.record.plan and self.linked:
            self.kit.links.send(self.uid, PlanMessage(self.record.plan))

    def revise(self, plan: Plan) -> bool:
        """False if the state folder did not take the plan. The link carries it all the same."""
        if self.record.revise(plan):
            self.send_plan()
        try:
            self.record.store()
        except OSError as error:
            self.progress.waiting = Cause("StateFolderError", f"Cannot write {self.folder.plan}: {error.strerror}")
            self.tell("store", self.progress.waiting)
        return self.record.stored


def _planned_from(pod: Json) -> tuple[object, ...]:
    return pod["spec"], pod["metadata"].get("labels"), pod["metadata"].get("annotations")
