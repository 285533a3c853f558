"""Takes one pod from its plan to its job to its final status. Each step can be repeated, also after a crash."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from hpk import records
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api
from hpk.kubelet.events import Events
from hpk.kubelet.publisher import Publisher
from hpk.kubelet.record import PodRecord
from hpk.link.server import LinkServer
from hpk.plan.job import JobRequest
from hpk.plan.model import Cause, Plan, Stop
from hpk.plan.refusal import RefusedError
from hpk.records import Json
from hpk.slurm.backend import Backend
from hpk.state.files import remove_tree
from hpk.state.layout import PodFolder
from hpk.status.job import Job
from hpk.status.outcome import Evidence, Outcome, outcome_of
from hpk.status.pod import FINAL_PHASES, Facts, has_run, pod_status
from hpk.status.report import DEADLINE, SHUTDOWN, Report
from hpk.status.times import seconds_of

POLL_LINKED, POLL_UNLINKED, POLL_QUEUED = 60, 2, 15
KILL_MARGIN = 20  # after the grace period, before the job is cancelled
LINGER = 60  # how long a job may outlast its pod
LAST_READERS = 3  # a deleted pod's logs stay for those who follow them
STORE_RETRY = 5
REFUSAL_RETRY = 60  # a namespace's annotations may be mended, and no event says so
LOST = Cause("StateLost", "The pod has run, but its files in the state folder are gone, so hpk will not run it again.")


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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
    """What a worker knows of one job of its pod. All of it can be worked out again after a restart."""

    report: Report | None = None
    stop: Stop | None = None
    outcome: Outcome | None = None
    waiting: Cause | None = None
    blocked: dict[str, Cause] = dataclasses.field(default_factory=dict)
    plan_at: float = 0
    read_at: float = 0
    cancel_at: float = math.inf
    interrupted: int = 0  # the revision of the plan that the agent was last signalled about
    since: dict[str, float] = dataclasses.field(default_factory=dict)  # when things were first seen
    tidied: bool = False


class Worker:
    def __init__(self, kit: Kit, folder: PodFolder) -> None:
        self.folder, self.record = folder, PodRecord(folder)
        self.progress = Progress()
        self.publisher: Publisher | None = None  # None for a folder whose pod has not been seen
        self.gone = False  # from the API
        self.shutdown_grace: int | None = None  # set while the cluster is being stopped
        self.settled = False  # no job of it is left, and the API knows
        self._kit, self._uid = kit, folder.uid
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
        return self._kit.backend.job(self._uid)

    @property
    def over(self) -> bool:
        return self.progress.outcome is not None

    def adopt(self) -> None:
        self.record.load_plan()
        self.progress.report = self.record.report()
        self.progress.stop = self.record.plan.stop if self.record.plan else None

    def see(self, pod: Json) -> None:
        if self.publisher is None:
            self.publisher = Publisher(self._kit.api, self._kit.events, pod)
            if self.report:
                self.publisher.relay(self.report, quietly=has_run(pod))
                self._planning().observe(self.report)
            return
        if _planned_from(pod) != _planned_from(self.pod):
            self.progress.plan_at = 0
        self.publisher.see(pod)

    def take(self, report: Report | None) -> None:
        known = self.report
        if report is None or self.over or (known and report.sequence <= known.sequence):
            return
        self.progress.report = report
        if self.publisher:
            self.publisher.relay(report)
            self._planning().observe(report)
        if report.finished or not known:
            self._kit.backend.nudge(self._uid)

    def send_plan(self) -> bool:
        plan, links = self.record.plan, self._kit.links
        return (
            bool(plan)
            and links.connected(self._uid)
            and links.send(self._uid, {"type": "plan", "plan": records.to_json(plan)})
        )

    async def step(self) -> float | None:
        """Do what is due. Returns when to step again if nothing happens before, or None once nothing is left."""
        progress, times = self.progress, [math.inf]
        if not self.over:
            times.append(self._read())
            self._decide_stop()
            if self.publisher and not progress.stop and self.shutdown_grace is None:
                times.append(await self._advance())
            times += [self._deliver(), self._judge()]
        if self.over:
            times.append(self._end_job())
        if self.publisher and not self.gone:
            await self._publish(self.publisher)
        self.settled = not self._has_job() and (self.over or self.job is None)
        if self.over and self.settled:
            if (clear_at := await self._clear_up()) is None:
                return None
            times.append(clear_at)
        return min(times)

    def _planning(self) -> Planning:
        self._planner = self._planner or self._kit.planner(self._uid)
        return self._planner

    def _age(self, what: str) -> float:
        now = time.time()
        return now - self.progress.since.setdefault(what, now)

    def _has_job(self) -> bool:
        return (job := self.job) is not None and job.phase not in ("ended", "refused")

    def _is_final(self) -> bool:
        return self.publisher is not None and self.pod.get("status", {}).get("phase") in FINAL_PHASES

    def _is_deleted(self) -> bool:
        return self.gone or (self.publisher is not None and "deletionTimestamp" in self.pod["metadata"])

    def _read(self) -> float:
        """Look for a newer report in the state folder, which is all that there is when the link is down."""
        job, progress, now = self.job, self.progress, time.time()
        if job is None or job.phase in ("held", "refused"):
            return math.inf
        if self._kit.links.connected(self._uid) and job.phase != "ended":
            interval: float = POLL_LINKED
        elif job.phase == "queued" and not self.report:
            interval = min(1 + self._age("queued") / 4, POLL_QUEUED)
        else:
            interval = POLL_UNLINKED / 2 if job.phase == "ended" else POLL_UNLINKED
        if now >= progress.read_at + interval or job.phase == "ended":
            progress.read_at = now
            self.take(self.record.report())
            if self.record.damage and self.publisher:
                self.publisher.tell("report", Cause("StateFolderError", self.record.damage))
            if self.report and interval == POLL_UNLINKED and self.record.exit_status() is not None:
                self._kit.backend.nudge(self._uid)
        return progress.read_at + interval

    def _decide_stop(self) -> None:
        stop = None
        if self.gone or self._is_final():
            stop = Stop(1)
        elif self._is_deleted():
            stop = Stop(self.pod["metadata"].get("deletionGracePeriodSeconds", 30))
        elif self.shutdown_grace is not None and self._has_job():
            grace = min(self.shutdown_grace, self.record.plan.grace if self.record.plan else 0)
            stop = Stop(grace, Cause(SHUTDOWN, "The cluster was stopped."))
        elif self.job is None and time.time() >= self._deadline():
            stop = Stop(0, DEADLINE)
        before = self.progress.stop
        if stop and (before is None or stop.grace < before.grace):
            self.progress.stop = Stop(stop.grace, before.cause if before else stop.cause)

    def _deadline(self) -> float:
        """For a pod that cannot begin. Once there is a job, the agent counts, from its own start."""
        seconds = self.pod["spec"].get("activeDeadlineSeconds") if self.publisher else None
        start = self.pod.get("status", {}).get("startTime") if seconds else None
        return seconds_of(start) + seconds if start and seconds else math.inf

    async def _advance(self) -> float:
        progress, job = self.progress, self.job
        if job is None and (has_run(self.pod) or self.record.claimed()):
            progress.outcome = Outcome(LOST)
            return math.inf
        if time.time() >= progress.plan_at:
            progress.plan_at = math.inf  # a change during the planning sets it back
            try:
                retry_at = await self._plan(submitted=job is not None and job.phase != "held")
            except BaseException:
                progress.plan_at = 0
                raise
            progress.plan_at = min(progress.plan_at, retry_at)
        return min(progress.plan_at, self._deadline() if self.job is None else math.inf)

    async def _plan(self, *, submitted: bool) -> float:
        progress, publisher = self.progress, self.publisher
        assert publisher
        persist = self.pod["spec"].get("restartPolicy", "Always") == "Always"
        try:
            planned = await self._planning().plan(self.pod, self.record.plan, submitted=submitted)
        except RefusedError as refusal:
            publisher.tell("plan", refusal.cause)
            progress.waiting = refusal.cause
            # To fail a pod that a ReplicaSet would replace at once would only make more of them.
            if not persist and self.job is None:
                progress.outcome = Outcome(refusal.cause)
            return time.time() + REFUSAL_RETRY
        for warning in planned.warnings:
            publisher.tell(warning.message, warning)
        publisher.tell("plan", planned.problem)
        progress.waiting = planned.problem and Cause("", planned.problem.message)
        if planned.plan is None:
            return planned.retry_at
        progress.blocked = {each.name: each.blocked for each in planned.plan.containers if each.blocked}
        for name, cause in progress.blocked.items():
            if cause.reason == "CreateContainerConfigError":
                publisher.tell(f"container {name}", Cause("Failed", f"Error: {cause.message}"), name)
        if (planned.ready or self.job) and not self._is_deleted():
            if not self._revise(planned.plan):
                return time.time() + STORE_RETRY
            self._kit.backend.want(self._uid, planned.request, persist=persist)
        return planned.retry_at

    def _revise(self, plan: Plan) -> bool:
        """False if the state folder did not take the plan. The link carries it all the same."""
        if self.record.revise(plan):
            self.send_plan()
        try:
            self.record.store()
        except OSError as error:
            cause = Cause("StateFolderError", f"Cannot write {self.folder.plan}: {error.strerror}")
            self.progress.waiting = None if self.report else cause
            if self.publisher:
                self.publisher.tell("store", cause)
        return self.record.stored

    def _deliver(self) -> float:
        """See that a stop reaches the job, gently if it can."""
        progress, plan, job, now = self.progress, self.record.plan, self.job, time.time()
        if not (progress.stop and job and self._has_job()):
            return math.inf
        stored = plan is not None and self._revise(dataclasses.replace(plan, stop=progress.stop))
        linked = self._kit.links.connected(self._uid)
        begun = bool(self.report) or job.phase == "running" or self.record.claimed()
        reachable = begun and plan is not None and (stored or linked)
        progress.cancel_at = min(progress.cancel_at, now + (progress.stop.grace + KILL_MARGIN if reachable else 0))
        if now >= progress.cancel_at:
            self._kit.backend.cancel(self._uid)
            return math.inf
        if self.record.plan and not linked and progress.interrupted != self.record.plan.revision:
            progress.interrupted = self.record.plan.revision
            self._kit.backend.interrupt(self._uid)
        return progress.cancel_at

    def _judge(self) -> float:
        progress, job, report = self.progress, self.job, self.report
        finished, ended = bool(report and report.finished), job is not None and job.phase == "ended"
        silent = ended and not finished
        evidence = Evidence(
            job,
            report,
            progress.stop,
            claimed=bool(progress.stop or silent) and (self.record.claimed() or not self.record.stored),
            exit_status=self.record.exit_status() if silent else None,
            output=self.record.last_output() if silent else "",
            since_finished=self._age("finished") if finished else 0,
            since_ended=self._age("ended") if ended else 0,
            file_lag=self._kit.info.settings.pods.file_lag,
        )
        progress.outcome = progress.outcome or outcome_of(evidence)
        if progress.outcome and (failure := progress.outcome.failure) and self.publisher and not self._is_final():
            self.publisher.tell("plan", failure)
        return time.time() + 1 if (finished or ended) and not self.over else math.inf

    def _end_job(self) -> float:
        if self._planner:
            self._planner.release()
            self._planner = None
        if not self._has_job():
            return math.inf
        patience = LINGER if self.report and self.report.finished and self.shutdown_grace is None else 0
        if (age := self._age("over")) < patience:
            return time.time() + patience - age
        self._kit.backend.cancel(self._uid)
        return math.inf

    def _resumes(self) -> bool:
        """After `hpk down`, as after a node's reboot, a pod runs again if it always restarts or has not yet run."""
        outcome, job = self.progress.outcome, self.job
        if not (outcome and outcome.failure and outcome.failure.reason == SHUTDOWN and self.publisher):
            return False
        if self._is_deleted() or self._is_final():
            return False
        if self.pod["spec"].get("restartPolicy", "Always") == "Always":
            return True
        if self.report:
            return self.report.finished and not any(container.run for container in self.report.containers)
        return not (self.record.claimed() or (job and job.node))

    async def _publish(self, publisher: Publisher) -> None:
        progress, job = self.progress, self.job
        waiting = progress.waiting
        if job and job.id:
            publisher.tell("job", Cause("Submitted", f"Submitted as Slurm job {job.id}"), warning=False)
        if job and not self.report and not self.over:
            if job.phase == "held" and not job.cause and not waiting:
                return  # its id is a moment away, and one write serves for both
            waiting = waiting or job.cause
            publisher.tell("wait", job.cause, warning=job.phase == "held" and "Refused" in str(job.cause))
        if not self._is_final():
            resumes = self._resumes()
            outcome = None if resumes else progress.outcome
            facts = Facts(
                self._kit.info.address,
                self.report,
                progress.blocked,
                None if self.report else waiting,
                outcome,
                resumes,
            )
            await publisher.write(pod_status(self.pod, facts, time.time()), job.id if job else "")
        if self.over and self._is_deleted() and self.pod["metadata"].get("deletionGracePeriodSeconds") != 0:
            await publisher.delete()

    async def _clear_up(self) -> float | None:
        """Free the files of a pod whose job has ended and whose status is written."""
        if self.gone:
            if (age := self._age("gone")) < LAST_READERS and self.report and self.shutdown_grace is None:
                return time.time() + LAST_READERS - age
            await self._remove()
            return None
        if self._resumes():
            await self._remove()
            self.record, self.progress = PodRecord(self.folder), Progress()
            return 0
        if not self._is_final():
            return math.inf
        if not self.progress.tidied:
            await asyncio.to_thread(self.record.tidy)
            self.progress.tidied = True
        ends = [run.finished_at or 0 for each in self.report.containers if (run := each.run)] if self.report else []
        expiry = max(ends, default=0) or time.time() - self._age("tidied")
        expiry += self._kit.info.settings.pods.keep_finished
        if time.time() < expiry:
            return expiry
        await self._remove()
        return math.inf

    async def _remove(self) -> None:
        self._kit.backend.forget(self._uid)
        await asyncio.to_thread(remove_tree, self.folder.root)


def _planned_from(pod: Json) -> tuple[object, ...]:
    return pod["spec"], pod["metadata"].get("labels"), pod["metadata"].get("annotations")
