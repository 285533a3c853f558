"""The one owner of a pod's facts. It takes in news, and carries out what hpk.core.sync decides."""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.core import moving, sync, terms
from hpk.core.facts import Action, BeginStop, Do, Planned, PodFacts, Retire, Sleep
from hpk.core.request.affinity import NoNodeError
from hpk.core.request.annotations import JOB_ID
from hpk.core.status.outcome import Outcome
from hpk.core.status.pod import ORDINARY_WAITS, has_run
from hpk.core.terms import OtherTerm
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import PodEvents
from hpk.kubelet.inputs import triggers
from hpk.kubelet.inputs.planner import Planner
from hpk.kubelet.inputs.pulls import PULLING
from hpk.kubelet.pods import files
from hpk.kubelet.pods.turns import Turns
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.messages import PlanMessage
from hpk.model.plan import Plan
from hpk.model.report import CONTINUING, ContainerReport, Report
from hpk.state.layout import PodFolder, key_of
from hpk.state.terms import read_history

log = logging.getLogger(__name__)

STORE_RETRY = AFFINITY_RETRY = 2
ADOPT_WAIT = 3  # seconds for which the kubelet's start waits for a pod's folder
_CALL_THE_API = (Do.PLAN, Do.PUBLISH, Do.DELETE_POD)


class Worker:
    """Methods that bring news only note it. `sync` acts on it, and is never called twice at once."""

    def __init__(
        self, deps: Dependencies, planner: Planner, turns: Turns, uid: str, wake: Callable[[str], None]
    ) -> None:
        self.folder, self.facts = deps.folder.pod(uid), PodFacts()
        self._deps, self._planner, self._turns, self._uid, self._wake = deps, planner, turns, uid, wake
        self._current = self.folder  # the folder of the current term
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
    def key(self) -> str:
        return self._current.uid

    @property
    def report(self) -> Report | None:
        return self.facts.report

    @property
    def job(self) -> Job | None:
        job, request = self._deps.backend.job(self.key), self.facts.planned.request
        if job and job.cause and job.cause.reason == "SlurmRefused" and request and request.misfit:
            return dataclasses.replace(job, cause=Cause(job.cause.reason, f"{job.cause.message}; {request.misfit}"))
        return job

    @property
    def over(self) -> bool:
        return self.facts.outcome is not None and not moving.moves(self.facts)

    @property
    def moves(self) -> bool:
        return moving.moves(self.facts)

    @property
    def backs_off(self) -> bool:
        return bool(self.facts.history.retry_at)

    @property
    def successor(self) -> Job | None:
        successor = self.facts.handover.successor
        return self._deps.backend.job(self._folder_of(successor).uid) if successor else None

    def container(self, name: str) -> ContainerReport:
        return self.facts.history.container(self.facts.report, name)

    @property
    def has_ranks(self) -> bool:
        return bool(self.facts.plan and self.facts.plan.parallel)

    # News.

    async def adopt(self, numbers: Collection[int]) -> None:
        """Read what an earlier kubelet left of these terms. If that takes long, this pod alone waits for it."""
        self._deps.unread.add(self._uid)
        await asyncio.wait([self._deps.spawn(self._read_what_is_left(numbers))], timeout=ADOPT_WAIT)

    async def _read_what_is_left(self, numbers: Collection[int]) -> None:
        facts, backoff = self.facts, Backoff(0.1, 10)
        while True:
            try:
                history = await in_thread(read_history, self._deps.folder, self._uid)
                self._current = self._deps.folder.pod(key_of(self._uid, history.term))
                plan = await in_thread(files.read_plan, self._current)
                break
            except OSError as error:  # To plan the pod afresh could give it a second address.
                log.warning("pod %s: %s", self._uid, error)
                self._emit(
                    "adopt",
                    Cause("StateFolderError", f"Cannot read {error.filename or self._current.plan}: {error.strerror}"),
                )
                await asyncio.sleep(backoff.next())
        facts.history, facts.handover = history, terms.found_again(history, numbers, time.time())
        if facts.report and facts.report.term != history.term:
            facts.report = None
        report, facts.folder = await in_thread(files.read_news, self._current, job_ended=False)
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
        if report is None or facts.outcome or (known and report.sequence <= known.sequence):
            return
        if report.term != facts.history.term:  # The last job's agent may still be taking its leave.
            return
        facts.report, facts.published = report, False
        if facts.pod:
            self._planner.observe(self._uid, report)
        if report.finished or not known:
            self._deps.backend.poll_soon(self.key)

    def see_link(self, *, up: bool) -> None:
        if up:
            self._send_plan()
        else:
            self.facts.read_at = 0
            self._deps.backend.poll_soon(self.key)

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
        self._see_handover()
        if cause := sync.paused(facts):
            self._emit("pause", cause)
        elif was_paused and job and job.state == "RUNNING":
            self._emit("pause", Cause("Resumed", "Slurm has resumed the pod's job"), warning=False)
        # This comes before the status is written, so that a controller's next pod finds the back-off in place.
        if not facts.start_noted and (start := sync.start_of(facts)):
            facts.start_noted = True
            self._deps.backend.note_start(start)
        # The agent's Events follow the status, so that whoever sees one does not then read an older state.
        if facts.pod and facts.report and (facts.published or facts.final or facts.gone):
            self._events.relay(facts.pod, facts.report)
        for milestone in sync.milestones(facts):
            facts.since.setdefault(milestone, now)
        self._log_transition(*sync.stage(facts))
        if facts.pod:
            self._deps.on_progress(self)
        return sync.next_action(facts, self._deps.info.settings.pods, now)

    def _see_handover(self) -> None:
        facts, handover, backend = self.facts, self.facts.handover, self._deps.backend
        facts.ends_at = backend.ends_at(self.key) or facts.ends_at or (facts.report.ends_at if facts.report else 0)
        facts.gang_grace = backend.gang_grace(self.key)
        for other in handover.others():
            other.job = backend.job(self._folder_of(other).uid)
        handover.routed = handover.turn and not facts.stop and self._turns.is_routed(self._uid)
        handover.gang_runs = moving.moves(facts) and self._turns.gang_runs(facts)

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
                backend.interrupt(self.key)
            case Do.CANCEL_JOB:
                facts.cancelled = True
                backend.cancel(self.key)
            case Outcome(failure):
                facts.outcome, facts.published = action, False
                facts.planned = Planned(blocked=facts.planned.blocked, inputs=facts.planned.inputs)
                self._make_plan = None
                self._planner.vacate(self._uid) if moving.moves(facts) else self._planner.release(self._uid)
                if not facts.final:
                    self._emit("plan", failure, warning=not (failure and failure.reason == CONTINUING))
            case Do.QUEUE_SUCCESSOR:
                self._queue_successor()
            case Do.READ_SUCCESSOR:
                await self._read_successor()
            case Do.DROP_SUCCESSOR:
                self._emit("successor", moving.successor_trouble(facts))
                facts.handover.drop_successor(time.time())
            case Do.ASK_FOR_TURN:
                self._ask_for_turn()
            case Retire(number):
                await self._retire(facts.handover.retired[number])
            case Do.RESUME:
                await self._resume()
            case Do.PUBLISH:
                await self._publish()
            case Do.DELETE_POD:
                await self._delete_pod()
            case Do.TIDY:
                await self._clear(files.tidy)
                facts.tidied = True
            case Do.REMOVE_FOLDER | Do.FORGET:
                if facts.outcome and terms.moves_on(facts.outcome.failure, facts.plan, facts.history):
                    self._planner.release(self._uid)  # It was deleted on its way to another job.
                await self._clear(files.remove_all)
                backend.forget(self.key)
                facts.removed = True
                self._log_transition("removed", "")

    def _queue_successor(self) -> None:
        facts, handover, now = self.facts, self.facts.handover, time.time()
        assert facts.planned.request
        try:
            request = self._planner.successor_request(self.pod, facts.planned.request)
        except NoNodeError as error:
            self._emit("successor", Cause("FailedScheduling", f"The pod's next job cannot be queued yet: {error}"))
            handover.queue_at = now + AFFINITY_RETRY
            return
        successor = handover.successor = handover.successor or OtherTerm(facts.next_term, since=now)
        successor.ensured, request = True, dataclasses.replace(request, after=moving.predecessor(facts))
        folder, until = (
            self._folder_of(successor),
            (facts.ends_at or now + terms.LONGEST_STANDBY) + terms.STANDBY_MARGIN,
        )

        async def store_plan() -> None:
            async with self._writing:  # If the term has become the current one, that has seen to its plan.
                if (plan := self.facts.plan) and self.facts.handover.successor is successor:
                    plan = dataclasses.replace(plan, term=successor.number, standby_until=until, stop=None)
                    await in_thread(files.store_plan, folder, plan)

        async def prepare() -> None:
            await asyncio.shield(store_plan())
            if self.key == folder.uid:
                await self._prepare()

        self._deps.backend.ensure(folder.uid, request, persist=facts.always_restarts, prepare=prepare)
        self._emit("successor", moving.successor_notice(facts), warning=False)

    async def _read_successor(self) -> None:
        successor = self.facts.handover.successor
        assert successor
        locked, successor.exited = await in_thread(files.read_signs, self._folder_of(successor))
        successor.read_at = time.time()
        if locked and not successor.locked_at:
            successor.locked_at = successor.read_at
            self._deps.backend.poll_soon(self._folder_of(successor).uid)

    def _ask_for_turn(self) -> None:
        self.facts.handover.asked_at = time.time()
        granted = self._turns.ask(self.facts)
        for facts in granted:  # The members of a gang get theirs in one step, so that none takes another's stop amiss.
            facts.handover.turn, facts.published = True, False
            self._wake(facts.pod["metadata"]["uid"] if facts.pod else "")
        if not granted:
            self._emit("turn", moving.idle_successor(self.facts, time.time()))

    async def _retire(self, term: OtherTerm) -> None:
        folder = self._folder_of(term)
        if term.has_job:
            term.cancel_at = math.inf
            self._deps.backend.cancel(folder.uid)
            return
        async with self._writing:
            await in_thread(files.retire, folder)
        self._deps.backend.forget(folder.uid)
        del self.facts.handover.retired[term.number]

    async def _resume(self) -> None:
        """Make the next term the current one. A pod that leaves nothing to remember starts over as a new one does."""
        facts, now = self.facts, time.time()
        history = moving.next_history(facts, self._deps.info.settings.pods, now)
        async with self._writing:
            if history.term:
                await in_thread(files.store_history, self.folder, history)
            else:
                await in_thread(files.remove, self.folder)
                self._deps.backend.forget(self.key)
            self._deps.backend.poll_soon(self.key)
            if moving.is_released(facts) and facts.plan and facts.plan.gang:
                self._deps.backend.disband(facts.plan.gang)  # An empty job must not wait out this member's back-off.
            self._log_transition("between jobs", history.cause.message if history.cause else "")
            self.facts, self._events = moving.resumed(facts, history, now), PodEvents(self._deps.events)
            self._current = self._deps.folder.pod(key_of(self._uid, history.term))
        if facts.handover.successor and facts.plan:  # Planning waits for the API server, and the successor need not.
            self._revise(facts.plan, ends_at=self._deps.backend.ends_at(self.key) or 0)

    def _folder_of(self, term: OtherTerm) -> PodFolder:
        return self._deps.folder.pod(key_of(self._uid, term.number))

    async def _plan(self) -> None:
        facts = self.facts
        facts.plan_at, retry_at = math.inf, 0.0  # A trigger that comes during the planning sets it back to 0.
        try:
            planned = await self._planner.plan(self.pod, facts.plan, submitted=triggers.is_settled(facts.job))
            retry_at = planned.retry_at
        finally:
            facts.plan_at = min(facts.plan_at, retry_at)
        facts.planned, facts.ensured, facts.published = planned, False, False
        # A restarted kubelet may pull an image that has not changed, or have to wait for Slurm or the API server.
        if planned.request and PULLING not in planned.blocked.values():
            facts.history = terms.after_planning(facts.history, planned.inputs if planned.ready else "", time.time())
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
        request = dataclasses.replace(planned.request, after=facts.history.after)
        self._deps.backend.ensure(self.key, request, persist=facts.always_restarts, prepare=self._prepare)

    async def _prepare(self) -> None:
        """The back end calls this just before it starts the job. Until then the pod has no folder. Raises OSError."""
        if plan := self.facts.plan or (self._make_plan() if self._make_plan else None):
            self._revise(plan, ends_at=self._deps.backend.ends_at(self.key) or 0)
        # A write that the back end gives up on must still end before the next one begins.
        if error := await asyncio.shield(self._store_plan()):
            raise error

    def _revise(self, plan: Plan, *, ends_at: float | None = None) -> None:
        """Take the plan as the newest, with any request to stop, unless nothing has changed."""
        facts = self.facts
        revision = facts.plan.revision if facts.plan else 0
        if ends_at is None:
            ends_at = facts.plan.ends_at if facts.plan and not facts.plan.standby_until else 0
        plan = dataclasses.replace(
            terms.in_term(plan, facts.history), stop=facts.stop, revision=revision, ends_at=ends_at
        )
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
                await in_thread(files.store_plan, self._current, plan)
            except OSError as error:
                facts.store_at = time.time() + STORE_RETRY
                facts.store_error = Cause("StateFolderError", f"Cannot write {self._current.plan}: {error.strerror}")
                self._emit("store", facts.store_error)
                return error
            facts.stored, facts.store_error = facts.plan is plan, None
            return None

    async def _read_folder(self) -> None:
        facts = self.facts
        ended = facts.job is not None and facts.job.phase == "ended"
        earlier = facts.folder.damage  # What `adopt` found has not been said yet, and the agent may have mended it.
        facts.read_at = math.inf  # News that comes during the reading sets it back to 0.
        try:
            report, facts.folder = await in_thread(files.read_news, self._current, job_ended=ended)
        finally:
            facts.read_at = min(facts.read_at, time.time())
        self.see_report(report)
        if damage := facts.folder.damage or earlier:
            self._emit("report", Cause("StateFolderError", damage))
        if facts.has_job and not facts.linked and facts.folder.exit_status is not None:
            self._deps.backend.poll_soon(self.key)

    async def _clear(self, remove: Callable[[PodFolder], None]) -> None:
        async with self._writing:
            self.facts.plan, self.facts.stored = None, True
            await in_thread(remove, self._current)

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
        if news := ({JOB_ID: job_id} if is_new_job else {}) | moving.end_annotation(facts):
            about = about | {"annotations": annotations | news}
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
