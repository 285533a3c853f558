"""Runs a pod from its first container to its last, by carrying out what hpk.core.lifecycle decides."""

import asyncio
import dataclasses
import math
import os
import time
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from hpk.agent.container import NOT_READY_RETRY, ContainerRunner, PodDependencies
from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.memory import memory_kills
from hpk.agent.runtime.node.scratch import WATCH_SECONDS, ScratchWatch
from hpk.agent.runtime.select import open_runtime
from hpk.agent.streams import Streams
from hpk.agent.uplink import Reporter, Uplink
from hpk.agent.usage import Usage
from hpk.base.errors import HpkError
from hpk.base.shortage import RETRY_SECONDS, SHORTAGE, short_of_tasks
from hpk.base.tasks import Alarm, TaskSet
from hpk.core.lifecycle.actions import Actions, must_end_first, next_actions, restarts_regardless
from hpk.core.lifecycle.release import is_busy, last_work
from hpk.model.cause import Cause
from hpk.model.messages import Connected
from hpk.model.plan import Plan
from hpk.model.report import DEADLINE, RELEASED, SCRATCH_PURGED
from hpk.podnet.modes.open import open_network
from hpk.state.layout import PodFolder

DOUBT_LASTS = 60  # A SIGCONT longer ago than this was a resumption, not the start of a cancellation.
PURGE_PATIENCE = 5  # for containers to end after a purge; the agent's exit ends any that are left


class Pod:
    def __init__(self, folder: PodFolder, scratch: Path, uplink: Uplink, reporter: Reporter) -> None:
        self._folder, self._scratch, self._uplink, self._reporter = folder, scratch, uplink, reporter
        self._deps: PodDependencies | None = None
        self._runners: dict[str, ContainerRunner] = {}
        self._actions = Actions()
        self._prepared: Plan | None = None  # the plan whose volumes are in place
        self._mounted = False
        self._stopping = False
        self._failure: Cause | None = None
        self._mount_problem: Cause | None = None
        self._stuck: Cause | None = None
        self._worked_at = reporter.started_at
        self._doubt_until = 0.0
        self._kills_before = memory_kills()
        self._tasks = TaskSet()
        self._crash: BaseException | None = None
        self._alarm = Alarm()
        self._watch = ScratchWatch(scratch)
        self._leave_at = math.inf  # when to end without waiting for the containers
        uplink.on_plan = self._changed
        uplink.listen(lambda message: reporter.resend() if isinstance(message, Connected) else None)
        reporter.describe = self._describe

    @property
    def _plan(self) -> Plan:
        return self._uplink.plan

    def stop(self, cause: Cause | None, grace: float | None = None) -> None:
        """End the pod. The first cause counts, and none does once the containers have given the pod its result."""
        if not self._stopping:
            self._stopping, self._failure = True, cause
        for name, runner in self._runners.items():
            after = [self._runners[other] for other in must_end_first(self._plan, name) if other in self._runners]
            runner.stop(self._plan.grace if grace is None else grace, f"Stopping container {name}", after)
        self._changed()

    def doubt(self) -> None:
        """Note that Slurm may be ending the job, so that the kubelet asks for Slurm's verdict if the pod ends now."""
        self._doubt_until = time.monotonic() + DOUBT_LASTS

    async def run(self) -> None:
        """Returns when nothing runs any more, or when the agent cannot go on."""
        try:
            while not (self._stopping or self._plan.stop) and short_of_tasks():
                self._reporter.event("FailedCreatePodSandBox", f"Waiting, since {SHORTAGE}", warning=True)
                await asyncio.sleep(RETRY_SECONDS)
            if self._stopping or self._plan.stop:
                self.stop(self._plan.stop.cause if self._plan.stop else None)
                return
            deps = await self._set_up()
            while time.time() < self._leave_at and not (self._stopping and self._idle()):
                wake_at = min(await self._step(deps), self._leave_at)
                await self._alarm.wait(asyncio.get_running_loop().time() + wake_at - time.time())
                if self._crash:
                    raise self._crash
        except Exception as error:  # noqa: BLE001
            if self._check_scratch():  # That explains any error.
                return
            if isinstance(error, HpkError | NotReadyError | OSError):
                self._failure = self._failure or Cause("SetupFailed", str(error))
                return
            traceback.print_exception(error)
            kind = type(error).__name__  # Its text may hold a Secret, and a pod's status is not private.
            self._failure = Cause("AgentError", f"hpk's agent failed with {kind}; see {self._folder.output}")

    async def logs_stored(self) -> None:
        for runner in self._runners.values():
            if runner.console and runner.idle.is_set():
                await runner.console.stored()

    async def close(self) -> None:
        if self._deps:
            await self._deps.runtime.close()
            await self._deps.network.close()

    async def _set_up(self) -> PodDependencies:
        link, plan = self._uplink.link, self._plan
        if plan.network.host_network and not plan.parallel:  # The pod's own name would not resolve there.
            plan = dataclasses.replace(plan, hostname=os.uname().nodename)
        network = await open_network(plan, self._folder, self._scratch, link.send)
        runtime = await open_runtime(plan, self._folder, self._scratch, network, self._warn)
        self._deps = PodDependencies(self._folder, runtime, network, self._reporter, {}, self._changed, self._spawn)
        streams = Streams(self._deps.running, network, link)
        self._uplink.listen(network.receive)
        self._uplink.listen(streams.receive)
        self._uplink.listen(Usage(self._deps, self._runners, link).receive)
        self._uplink.serve_with(streams.serve)
        for warning in network.warnings:
            self._reporter.event("NetworkDegraded", warning, warning=True)
        self._spawn(self._watch_storage(self._deps))
        self._watch.mark()
        self._watch_scratch()
        return self._deps

    async def _step(self, deps: PodDependencies) -> float:
        """Do what is due, and say when the next step is due if nothing happens."""
        if self._check_scratch():
            return math.inf
        plan = self._plan
        if plan is not self._prepared:
            await self._adopt(plan, deps)
        now = time.time()
        began = self._reporter.started_at - plan.active_before
        deadline = None if plan.active_deadline is None else began + plan.active_deadline
        if self._stopping:
            return math.inf
        observed = {name: runner.observed for name, runner in self._runners.items()}
        self._actions = next_actions(plan, observed, now)
        self._worked_at = max(self._worked_at, last_work(plan, observed, self._actions.due))
        release_at = self._worked_at + plan.release_after if plan.release_after else math.inf
        self._reporter.changed()
        if self._actions.complete:
            self.stop(None)
        elif deadline is not None and now >= deadline:
            self.stop(DEADLINE)
        elif now >= release_at and not is_busy(plan, observed) and (stuck := self._why_stuck()):
            self._stuck = stuck
            idle = f"Nothing useful has run for {now - self._worked_at:.0f} s, so the pod gives its allocation back"
            self.stop(Cause(RELEASED, f"{idle}: {stuck.message or stuck.reason}"))
        elif self._mounted:
            self._carry_out(plan)
        is_settled = plan is self._prepared and not any(runner.resize_error for runner in self._runners.values())
        retry = None if is_settled else now + NOT_READY_RETRY
        release = release_at if release_at > now else None
        return min(filter(None, (self._actions.wake_at, deadline, retry, release)), default=math.inf)

    def _why_stuck(self) -> Cause | None:
        """None if the pod only waits for something that takes its time, such as a sidecar's startup probe."""
        if not self._mounted:
            return self._mount_problem
        for name in self._actions.due:
            cause, run = self._waiting(name), self._runners[name].observed.run
            if cause and cause.reason == "CrashLoopBackOff" and run:
                ending = f"container {name} keeps ending, last with exit code {run.exit_code}"
                return Cause(cause.reason, f"{ending}: {run.message[-300:]}" if run.message else ending)
            if cause and cause.reason != "ContainerCreating":
                return cause
        return None

    async def _adopt(self, plan: Plan, deps: PodDependencies) -> None:
        for container in plan.containers:
            if container.name not in self._runners:
                self._runners[container.name] = ContainerRunner(container.name, deps)
            runner = self._runners[container.name]
            if runner.observed.run and runner.observed.run.image_name != container.image_name:
                runner.clear_backoff()  # It was the old image that crashed.
        if plan.stop:
            self.stop(plan.stop.cause, plan.stop.grace)
        deps.network.update(plan)
        try:
            await deps.runtime.prepare(plan)
        except NotReadyError as error:
            self._mount_problem = error.cause
            self._warn(error.cause)
        else:
            self._prepared, self._mounted = plan, True

    def _carry_out(self, plan: Plan) -> None:
        for name in self._actions.replace:
            self._runners[name].replace(plan.grace)
        for runner in self._runners.values():
            runner.resize(plan)
        if self._actions.start:
            self._runners[self._actions.start].start(plan)
        for name in self._actions.due:
            if (waiting := self._waiting(name)) and waiting.reason == "CrashLoopBackOff":
                message = f"Back-off restarting failed container {name} in pod {plan.name}_{plan.namespace}({plan.uid})"
                self._reporter.event("BackOff", message, name, warning=True)

    async def _watch_storage(self, deps: PodDependencies) -> None:
        message = await deps.runtime.eviction()
        self._reporter.event("Evicted", message, warning=True)
        self.stop(Cause("Evicted", message), 0)

    def _watch_scratch(self) -> None:
        if not self._check_scratch():
            asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch_scratch)

    def _check_scratch(self) -> bool:
        """End the pod if its scratch folder has been purged, and say whether it has."""
        if self._leave_at == math.inf and self._watch.purged():
            self._leave_at = time.time() + PURGE_PATIENCE
            self._reporter.do_without_mounts()
            self._reporter.event(SCRATCH_PURGED, self._watch.problem, warning=True)
            self.stop(Cause(SCRATCH_PURGED, self._watch.problem), 0)
        return self._leave_at < math.inf

    def _warn(self, cause: Cause) -> None:
        self._reporter.event(cause.reason, cause.message, warning=True)

    def _idle(self) -> bool:
        return all(runner.idle.is_set() for runner in self._runners.values())

    def _waiting(self, name: str) -> Cause | None:
        runner, plan = self._runners[name], self._plan
        if self._stopping or runner.observed.running:
            return None
        container, due = plan.container(name), name in self._actions.due
        if due and (cause := container.blocked or runner.problem):
            return cause
        if due and runner.backoff:
            where = f"container={name} pod={plan.name}_{plan.namespace}({plan.uid})"
            return Cause("CrashLoopBackOff", f"back-off {runner.backoff:.0f}s restarting failed {where}")
        # The API server lets no container run again that it has seen in a state that its policy makes final.
        return Cause("ContainerCreating") if restarts_regardless(container, runner.observed) else None

    def _describe(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"failure": self._failure, "initialized": self._actions.initialized}
        fields["containers"] = tuple(runner.report(self._waiting(name)) for name, runner in self._runners.items())
        if self._deps:
            network = self._deps.network
            fields |= {"host_ip": network.host_ip, "pod_ip": network.pod_ip, "network": network.contact}
        if self._stopping:
            fields["stuck"] = self._stuck
            fields["doubtful"] = (
                time.monotonic() < self._doubt_until
                or any(runner.killed_from_outside for runner in self._runners.values())
                or memory_kills() > self._kills_before
            )
        return fields

    def _changed(self) -> None:
        self._alarm.ring()
        self._reporter.changed()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.spawn(work)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._crash = task.exception()
            self._alarm.ring()
