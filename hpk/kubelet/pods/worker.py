"""The one owner of a pod's facts. It takes in news, and carries out what hpk.core.sync decides."""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Callable

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.core import sync
from hpk.core.request.annotations import JOB_ID
from hpk.core.status.outcome import Outcome
from hpk.core.status.pod import ORDINARY_WAITS, has_run
from hpk.core.sync import Action, BeginStop, Do, Planned, PodFacts, Sleep
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import PodEvents
from hpk.kubelet.inputs import triggers
from hpk.kubelet.inputs.planner import Planner
from hpk.kubelet.pods import files
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.messages import PlanMessage
from hpk.model.plan import Plan
from hpk.model.report import Report
from hpk.state.layout import PodFolder

log = logging.getLogger(__name__)

STORE_RETRY = 2
ADOPT_WAIT = 3  # seconds for which the kubelet's start waits for a pod's folder
_CALL_THE_API = (Do.PLAN, Do.PUBLISH, Do.DELETE_POD)


class Worker:
    """Methods that bring news only note it. `sync` acts on it, and is never called twice at once."""

    def __init__(self, deps: Dependencies, planner: Planner, folder: PodFolder, wake: Callable[[str], None]) -> None:
        self.folder, self.facts = folder, PodFacts()
        self._deps, self._planner, self._uid, self._wake = deps, planner, folder.uid, wake
        self._events = PodEvents(deps.events)
        self._make_plan: Callable[[], Plan] | None = None  # from the newest planning that succeeded
        self._writing = asyncio.Lock()  # keeps changes to the folder in order
        self._stage = "new"

    # What the rest of the kubelet may read, as a KnownPod.

    @property
    def pod(self) -> Json:
        assert self.facts.pod
        return self.facts.pod

    @property
    def plan(self) -> Plan | None:
        return self.facts.plan

    @property
    def report(self) -> Report | None:
        return self.facts.report

    @property
    def job(self) -> Job | None:
        job, request = self._deps.backend.job(self._uid), self.facts.planned.request
        if job and job.cause and job.cause.reason == "SlurmRefused" and request and request.misfit:
            return dataclasses.replace(job, cause=Cause(job.cause.reason, f"{job.cause.message}; {request.misfit}"))
        return job

    @property
    def over(self) -> bool:
        return self.facts.outcome is not None

    @property
    def has_ranks(self) -> bool:
        return bool(self.facts.plan and self.facts.plan.parallel)

    # News.

    async def adopt(self) -> None:
        """Read what an earlier kubelet left in the folder. If that takes long, this pod alone waits for it."""
        self._deps.unread.add(self._uid)
        await asyncio.wait([self._deps.spawn(self._read_what_is_left())], timeout=ADOPT_WAIT)

    async def _read_what_is_left(self) -> None:
        facts, backoff = self.facts, Backoff(0.1, 10)
        while True:
            try:
                plan = await in_thread(files.read_plan, self.folder)
                break
            except OSError as error:  # To plan the pod afresh could give it a second address.
                log.warning("pod %s: %s", self._uid, error)
                self._emit("adopt", Cause("StateFolderError", f"Cannot read {self.folder.plan}: {error.strerror}"))
                await asyncio.sleep(backoff.next())
        report, facts.folder = await in_thread(files.read_news, self.folder, job_ended=False)
        facts.plan, facts.stop = plan, plan.stop if plan else None
        if report and not (facts.report and facts.report.sequence >= report.sequence):  # The link may have been faster.
            facts.report = report
            self._take_over_report()
        self._deps.unread.discard(self._uid)
        self._send_plan()
        self._wake(self._uid)

    def _take_over_report(self) -> None:
        """The last kubelet has emitted the report's Events, if it got as far as writing the status."""
        pod, report = self.facts.pod, self.facts.report
        if pod and report:
            self._events.relay(pod, report, quietly=has_run(pod))
            self._planner.observe(self._uid, report)

    def see_pod(self, pod: Json) -> None:
        facts, old = self.facts, self.facts.pod
        if old and int(pod["metadata"]["resourceVersion"]) < int(old["metadata"]["resourceVersion"]):
            return
        facts.pod = pod
        if not old:
            facts.seen_at = time.time()
            self._take_over_report()
        elif triggers.pod_changed(old, pod):
            facts.plan_at = 0

    def see_deletion(self) -> None:
        self.facts.gone = True

    def see_shutdown(self, grace: int) -> None:
        self.facts.shutdown_grace = grace

    def see_report(self, report: Report | None) -> None:
        facts, known = self.facts, self.facts.report
        if report is None or self.over or (known and report.sequence <= known.sequence):
            return
        facts.report = report
        if facts.pod:
            self._events.relay(facts.pod, report)
            self._planner.observe(self._uid, report)
        if report.finished or not known:
            self._deps.backend.poll_soon(self._uid)

    def see_link(self, *, up: bool) -> None:
        if up:
            self._send_plan()
        else:
            self.facts.read_at = 0
            self._deps.backend.poll_soon(self._uid)

    def see_log_readers(self, change: int) -> None:
        self.facts.log_readers += change
        if self.facts.gone:
            self._wake(self._uid)

    def replan(self) -> None:
        self.facts.plan_at = 0
        self._wake(self._uid)

    # Acting.

    async def sync(self, turn: Callable[[], asyncio.Semaphore]) -> float | None:
        """Do all that is due. Returns when to sync again if nothing happens before, or None once the pod is forgotten.

        Only calls to the API server wait for a `turn`, so a pod whose folder hangs takes no turn from the others.
        """
        if self._uid in self._deps.unread:
            return math.inf
        self.facts.published = False
        while not isinstance(action := self._decide(), Sleep):
            if action in _CALL_THE_API:
                async with turn():
                    if self._decide() is action:  # News may have come during the wait.
                        await self._carry_out(action)
            else:
                await self._carry_out(action)
            if action is Do.FORGET:
                return None
        return action.until

    def _decide(self) -> Action:
        facts, job, now = self.facts, self.job, time.time()
        if job != facts.job:
            facts.published = False
            if triggers.job_changed(facts.job, job):
                facts.plan_at = 0
            if job and job.phase == "ended":
                facts.read_at = 0
        was_paused = sync.paused(facts)
        facts.job, facts.linked = job, self._deps.links.connected(self._uid)
        if cause := sync.paused(facts):
            self._emit("pause", cause)
        elif was_paused and job and job.state == "RUNNING":
            self._emit("pause", Cause("Resumed", "Slurm has resumed the pod's job"), warning=False)
        # This comes before the status is written, so that a controller's next pod finds the back-off in place.
        if not facts.start_noted and (start := sync.start_of(facts)):
            facts.start_noted = True
            self._deps.backend.note_start(start)
        for milestone in sync.milestones(facts):
            facts.since.setdefault(milestone, now)
        self._log_transition(*sync.stage(facts))
        if facts.pod:
            self._deps.on_progress(self)
        return sync.next_action(facts, self._deps.info.settings.pods, now)

    async def _carry_out(self, action: Action) -> None:
        facts, backend = self.facts, self._deps.backend
        match action:
            case Do.PLAN:
                await self._plan()
            case Do.ENSURE_JOB:
                self._ensure_job()
            case Do.STORE_PLAN:
                await self._store_plan()
            case Do.READ_FOLDER:
                await self._read_folder()
            case BeginStop(stop, cancel_at):
                facts.stop, facts.cancel_at, facts.read_at = stop, cancel_at, 0
                if facts.plan and facts.has_job:
                    self._revise(facts.plan)
            case Do.INTERRUPT:
                facts.interrupted = facts.plan.revision if facts.plan else 0
                backend.interrupt(self._uid)
            case Do.CANCEL_JOB:
                facts.cancelled = True
                backend.cancel(self._uid)
            case Outcome(failure):
                facts.outcome, facts.published = action, False
                facts.planned, self._make_plan = Planned(blocked=facts.planned.blocked), None
                self._planner.release(self._uid)
                if not facts.final:
                    self._emit("plan", failure)
            case Do.PUBLISH:
                await self._publish()
            case Do.DELETE_POD:
                await self._delete_pod()
            case Do.TIDY:
                await self._clear(files.tidy)
                facts.tidied = True
            case Do.REMOVE_FOLDER | Do.RESUME | Do.FORGET:
                await self._clear(files.remove)
                backend.forget(self._uid)
                facts.removed = True
                self._log_transition("removed", "")
                if action is Do.RESUME:
                    self.facts = PodFacts(facts.pod, facts.seen_at, facts.gone, facts.shutdown_grace, facts.log_readers)
                    self._events = PodEvents(self._deps.events)

    async def _plan(self) -> None:
        facts = self.facts
        facts.plan_at, retry_at = math.inf, 0.0  # A trigger that comes during the planning sets it back to 0.
        try:
            planned = await self._planner.plan(self.pod, facts.plan, submitted=triggers.is_settled(facts.job))
            retry_at = planned.retry_at
        finally:
            facts.plan_at = min(facts.plan_at, retry_at)
        facts.planned, facts.ensured, facts.published = planned, False, False
        for warning in planned.warnings:
            self._emit(warning.message, warning)
        self._emit("plan", planned.refusal or planned.problem)
        for name, cause in planned.blocked.items():
            if cause.reason == "CreateContainerConfigError":
                self._emit(f"container {name}", Cause("Failed", f"Error: {cause.message}"), name)

    def _ensure_job(self) -> None:
        facts, planned = self.facts, self.facts.planned
        assert planned.make_plan and planned.request
        facts.ensured, self._make_plan = True, planned.make_plan
        if facts.plan or triggers.is_settled(facts.job):
            self._revise(planned.make_plan())
        self._deps.backend.ensure(self._uid, planned.request, persist=facts.always_restarts, prepare=self._prepare)

    async def _prepare(self) -> None:
        """The back end calls this just before it starts the job. Until then the pod has no folder. Raises OSError."""
        if self._make_plan and not self.facts.plan:
            self._revise(self._make_plan())
        # A write that the back end gives up on must still end before the next one begins.
        if error := await asyncio.shield(self._store_plan()):
            raise error

    def _revise(self, plan: Plan) -> None:
        """Take the plan as the newest, with any request to stop, unless nothing has changed."""
        facts = self.facts
        revision = facts.plan.revision if facts.plan else 0
        plan = dataclasses.replace(plan, stop=facts.stop, revision=revision)
        if plan != facts.plan:
            # Counting from the clock keeps revisions growing even if the stored plan was lost.
            facts.plan = dataclasses.replace(plan, revision=max(revision + 1, time.time_ns() // 1000))
            facts.stored = False
            self._send_plan()

    def _send_plan(self) -> None:
        if self.facts.plan:
            self._deps.links.send(self._uid, PlanMessage(self.facts.plan))

    async def _store_plan(self) -> OSError | None:
        async with self._writing:
            facts, plan = self.facts, self.facts.plan
            if facts.stored or not plan:
                return None
            try:
                await in_thread(files.store_plan, self.folder, plan)
            except OSError as error:
                facts.store_at = time.time() + STORE_RETRY
                facts.store_error = Cause("StateFolderError", f"Cannot write {self.folder.plan}: {error.strerror}")
                self._emit("store", facts.store_error)
                return error
            facts.stored, facts.store_error = facts.plan is plan, None
            return None

    async def _read_folder(self) -> None:
        facts = self.facts
        ended = facts.job is not None and facts.job.phase == "ended"
        facts.read_at = math.inf  # News that comes during the reading sets it back to 0.
        try:
            report, facts.folder = await in_thread(files.read_news, self.folder, job_ended=ended)
        finally:
            facts.read_at = min(facts.read_at, time.time())
        self.see_report(report)
        if facts.folder.damage:
            self._emit("report", Cause("StateFolderError", facts.folder.damage))
        if facts.has_job and not facts.linked and facts.folder.exit_status is not None:
            self._deps.backend.poll_soon(self._uid)

    async def _clear(self, remove: Callable[[PodFolder], None]) -> None:
        async with self._writing:
            self.facts.plan, self.facts.stored = None, True
            await in_thread(remove, self.folder)

    async def _publish(self) -> None:
        """Raises ApiError, with status 409 if the pod has changed since it was last seen."""
        facts, job, about = self.facts, self.facts.job, self.pod["metadata"]
        facts.published = True
        if job and job.cause and not (facts.report or facts.outcome):
            self._emit("wait", job.cause, warning=job.cause.reason not in ORDINARY_WAITS)
        self._emit("idle", sync.idle_allocation(facts))
        status = sync.status_of(facts, self._deps.info.address, time.time())
        job_id = facts.report.job_id if facts.report else job.id if job else ""
        annotations = about.get("annotations", {})
        is_new_job = bool(job_id) and annotations.get(JOB_ID) != job_id
        if is_new_job:
            about = about | {"annotations": annotations | {JOB_ID: job_id}}
        elif status == self.pod.get("status"):
            return
        try:
            written = await self._deps.api.request(
                "PUT", f"{self._path()}/status", {"metadata": about, "status": status}
            )
        except ApiError as error:
            if facts.deleted and error.status in (400, 413, 422):  # A refused status must not block a deletion.
                return
            raise
        written["metadata"].pop("managedFields", None)
        self.see_pod(written)
        if is_new_job:
            self._deps.events.emit(self.pod, "Submitted", f"Submitted as Slurm job {job_id}")

    async def _delete_pod(self) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        try:
            await self._deps.api.request("DELETE", self._path(), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        self.facts.deletion_sent = True

    def _path(self) -> str:
        return path_of("pods", self.pod["metadata"]["namespace"], self.pod["metadata"]["name"])

    def _emit(self, topic: str, cause: Cause | None, container: str = "", *, warning: bool = True) -> None:
        if cause and self.facts.pod:
            self._events.emit_once(self.pod, topic, cause, container, warning=warning)

    def _log_transition(self, stage: str, details: str) -> None:
        if stage != self._stage and (stage == "removed" or not self.facts.removed):
            name = "{namespace}/{name}".format_map(self.pod["metadata"]) if self.facts.pod else "(unknown)"
            log.info("pod %s %s: %s -> %s%s", name, self._uid, self._stage, stage, details and f" ({details})")
            self._stage = stage
