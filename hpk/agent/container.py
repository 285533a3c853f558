"""Takes one container of the pod through all its runs: start, hooks, probes, stop and exit.

The pod decides when a container starts or stops. The runner does it, and publishes the outcome in `observed`, from
which the pod decides again.
"""

import asyncio
import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from hpk.agent.output import Console
from hpk.agent.probes.prober import Prober, run_handler, run_hook
from hpk.agent.runtime.interface import NotReadyError, RunningContainer, Runtime, StartError
from hpk.agent.uplink import Reporter
from hpk.base.frozen import frozen
from hpk.base.shortage import SHORTAGE, is_shortage, short_of_tasks
from hpk.core.lifecycle.actions import Observed, needs_restart, next_backoff
from hpk.model.cause import Cause
from hpk.model.plan import HOST_IP, JOB_END, POD_IP, Container, Handler, Plan, Probe, Resources
from hpk.model.report import ContainerReport, Run
from hpk.podnet.interface import PodNetwork
from hpk.state.layout import PodFolder

LEAST_GRACE = 2  # the seconds between SIGTERM and SIGKILL, even if the preStop hook used up the grace period
NOT_READY_RETRY = 3
MESSAGE_LENGTH = 4096
END_VARIABLE = "HPK_JOB_END_TIME"


@frozen
class PodDependencies:
    """What the runners of one pod share. They call `changed` to make the pod decide again."""

    folder: PodFolder
    runtime: Runtime
    network: PodNetwork
    reporter: Reporter
    running: dict[str, tuple[RunningContainer, Console]]  # the containers that run now, by name
    changed: Callable[[], None]
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class ContainerRunner:
    def __init__(self, name: str, pod: PodDependencies) -> None:
        self.name = name
        self.observed = Observed()
        self.problem: Cause | None = None  # why the last try to start it failed
        self.backoff: float | None = None
        self.resize_error = ""
        self.killed_from_outside = False
        self.console: Console | None = None  # of the newest run
        self.idle = asyncio.Event()  # no run is starting or running
        self.idle.set()
        self._pod = pod
        self._previous: Run | None = None
        self._sized: Container | None = None  # the spec whose resources the newest run has
        self._granted: Resources | None = None  # by the newest plan
        self.probes: dict[tuple[str, str], tuple[int, float]] = {}  # by kind and result, how many and their seconds
        self._prober: Prober | None = None
        self._stop_asked = asyncio.Event()
        self._kill_at = float("inf")
        self._grace_timer: asyncio.Timeout | None = None
        self._after: Sequence[ContainerRunner] = ()
        self._spent = 0.0, 0

    def report(self, waiting: Cause | None) -> ContainerReport:
        started, ready = (self._prober.started, self._prober.ready) if self._prober else (False, False)
        in_hook = self.observed.starting and self.observed.running
        resources = self._sized.resources if self._sized and self.observed.running else self._granted
        state = self.observed.run, self._previous, waiting, started, ready, in_hook
        return ContainerReport(self.name, *state, *self._spent, resources, self.resize_error)

    def start(self, plan: Plan) -> None:
        self._observe(starting=True)
        self.idle.clear()
        self._stop_asked.clear()
        self._kill_at, self._after = float("inf"), ()
        self._pod.spawn(self._run_once(plan, _with_job_facts(plan, self.name, self._pod)))

    def stop(self, grace: float, message: str, after: Sequence["ContainerRunner"] = ()) -> None:
        """Run the preStop hook, wait for `after`, signal, and kill after `grace`. A later call can only shorten it."""
        if self.idle.is_set():
            return
        if not self._stop_asked.is_set():
            self._pod.reporter.event("Killing", message, self.name)
            self._after = after
            self._stop_asked.set()
            if self._prober:
                self._prober.stopping()
        now = asyncio.get_running_loop().time()
        if now + grace < self._kill_at:
            self._kill_at = now + grace
            if self._grace_timer and not self._grace_timer.expired():
                self._grace_timer.reschedule(max(self._kill_at, now + LEAST_GRACE))

    def replace(self, grace: float) -> None:
        self._observe(replaced=True)
        self.stop(grace, f"Container {self.name} definition changed, will be restarted")

    def resize(self, plan: Plan) -> None:
        """Give a running container the plan's resources, in place or by a restart, as its resizePolicy says."""
        spec, sized, error = plan.container(self.name), self._sized, ""
        running, self._granted = self._pod.running.get(self.name), spec.resources
        if running and sized and spec.resources != sized.resources and not self._stop_asked.is_set():
            if needs_restart(sized, spec):
                self._observe(replaced=True)
                self.stop(plan.grace, f"Container {self.name} resize requires restart")
            elif not (error := running[0].set_limits(spec, plan.share)):
                self._sized = spec
                self._pod.reporter.event("ResizeCompleted", f"Pod resize completed for container {self.name}")
        self.resize_error = error

    def clear_backoff(self) -> None:
        self.backoff = None
        self._observe(not_before=0)

    def _observe(self, **changes: Any) -> None:
        self.observed = dataclasses.replace(self.observed, **changes)
        self._pod.changed()

    async def _run_once(self, plan: Plan, spec: Container) -> None:
        pod, last = self._pod, self.observed.run
        assert spec.image
        run = Run(last.attempt + 1 if last else spec.first_attempt, spec.image_name, spec.image.id, time.time())
        try:
            process = await self._start(spec, run.attempt)
        except NotReadyError as error:
            self.problem = error.cause
            pod.reporter.event("Failed", f"Error: {error}", self.name, warning=True)
            self._observe(starting=False, not_before=time.time() + NOT_READY_RETRY)
        except StartError as error:
            Console.empty(pod.folder, plan, spec, run.attempt)
            pod.reporter.event("Failed", f"Error: {error}", self.name, warning=True)
            self._begin(run)
            self._end(run, 128, "StartError", str(error), time.time())
        else:
            await self._supervise(plan, spec, run, process)
        self.idle.set()
        pod.changed()

    async def _start(self, spec: Container, attempt: int) -> RunningContainer:
        target = self._pod.running.get(spec.target)
        if spec.target and not target:
            raise NotReadyError("CreateContainerError", f"its target, container {spec.target}, is not running")
        # A start that fails for want of tasks is not a run. With Apptainer it would look like one, so ask first.
        if not short_of_tasks():
            try:
                return await self._pod.runtime.start(spec, attempt, target[0] if target else None)
            except StartError as error:
                if not is_shortage(error):
                    raise
        raise NotReadyError("CreateContainerError", SHORTAGE)

    async def _supervise(self, plan: Plan, spec: Container, run: Run, process: RunningContainer) -> None:
        pod = self._pod
        warn = functools.partial(pod.reporter.event, "FailedLogWrite", container=self.name, warning=True)
        self.console = console = Console(process, pod.folder, plan, spec, run.attempt, warn)
        pod.running[self.name], self._sized = (process, console), spec
        pod.reporter.event("Created", f"Created container: {self.name}", self.name)
        pod.reporter.event("Started", f"Started container {self.name}", self.name)
        self._begin(run)

        helpers = [
            pod.spawn(self._hook_and_probe(plan, spec, process)),
            pod.spawn(self._stop_when_asked(spec, process)),
        ]
        code = await process.wait()
        finished_at, stopped = time.time(), self._stop_asked.is_set()
        self._spent = self._spent[0] + process.spent[0], max(self._spent[1], process.spent[1])
        for helper in helpers:
            helper.cancel()
        await console.drained()
        del pod.running[self.name]

        if code in (137, 143) and not (self._stop_asked.is_set() or process.out_of_memory):
            self.killed_from_outside = True
        message = process.termination_message() or (console.tail() if code and spec.message_from_logs else "")
        reason = "OOMKilled" if process.out_of_memory else "Error" if code else "Completed"
        await process.remove()
        self._end(dataclasses.replace(run, stopped=stopped), code, reason, message, finished_at)

    def _begin(self, run: Run) -> None:
        self._previous, self.problem = self.observed.run, None
        self._observe(run=run, replaced=False, unhealthy=False)

    def _end(self, run: Run, code: int, reason: str, message: str, now: float) -> None:
        self._prober = None
        self.backoff = None if self.observed.replaced else next_backoff(self.backoff, now - run.started_at)
        ended = dataclasses.replace(
            run, finished_at=now, exit_code=code, reason=reason, message=message[-MESSAGE_LENGTH:]
        )
        self._observe(run=ended, starting=False, not_before=now + (self.backoff or 0))

    async def _hook_and_probe(self, plan: Plan, spec: Container, process: RunningContainer) -> None:
        def attempt(handler: Handler, timeout: float) -> Awaitable[str]:
            return run_handler(handler, process, self._pod.network, timeout)

        def failed(message: str) -> None:
            if not self._stop_asked.is_set():
                self._pod.reporter.event("Unhealthy", message, self.name, warning=True)

        def unhealthy(kind: str, probe: Probe) -> None:
            suffix = ", will be restarted" if spec.restart != "Never" else ""
            if not self._stop_asked.is_set():
                self._observe(unhealthy=True)
                self.stop(probe.grace or plan.grace, f"Container {self.name} failed {kind} probe{suffix}")

        problem = await run_hook(spec.post_start, process, self._pod.network) if spec.post_start else ""
        self._observe(starting=False)
        if problem:
            self._pod.reporter.event("FailedPostStartHook", f"PostStartHook failed: {problem}", self.name, warning=True)
            self.stop(plan.grace, "FailedPostStartHook")
            return
        self._prober = Prober(spec, attempt, lambda: self._observe(has_started=True), failed, unhealthy, self.probes)
        if self._stop_asked.is_set():
            self._prober.stopping()
        await self._prober.run()

    async def _stop_when_asked(self, spec: Container, process: RunningContainer) -> None:
        await self._stop_asked.wait()
        loop = asyncio.get_running_loop()
        if self._kill_at > loop.time():
            await self._within_grace(self._kill_at, self._before_signal(spec, process))
        process.signal(_signal_number(spec.stop_signal))
        await self._within_grace(max(self._kill_at, loop.time() + LEAST_GRACE), process.wait())
        process.signal(signal.SIGKILL)

    async def _before_signal(self, spec: Container, process: RunningContainer) -> None:
        if spec.pre_stop and (problem := await run_hook(spec.pre_stop, process, self._pod.network)):
            self._pod.reporter.event("FailedPreStopHook", f"PreStopHook failed: {problem}", self.name, warning=True)
        for other in self._after:
            await other.idle.wait()

    async def _within_grace(self, deadline: float, work: Awaitable[Any]) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline) as self._grace_timer:
                    await work
        finally:
            self._grace_timer = None


def _with_job_facts(plan: Plan, container: str, pod: PodDependencies) -> Container:
    """Fill in what was not known when the plan was made: the addresses, and the end of the job."""
    spec, network, ends_at = plan.container(container), pod.network, pod.reporter.ends_at
    end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ends_at)) if ends_at else ""
    ours = {END_VARIABLE: str(ends_at)} if ends_at and plan.tells_end else {}

    def fill(text: str) -> str:
        return text.replace(POD_IP, network.pod_ip).replace(HOST_IP, network.host_ip).replace(JOB_END, end)

    return dataclasses.replace(
        spec,
        argv=tuple(map(fill, spec.argv)),
        env=ours | {name: network.env.get(name) or fill(value) for name, value in spec.env.items()},
        mounts=tuple(dataclasses.replace(mount, sub_path=fill(mount.sub_path)) for mount in spec.mounts),
    )


def _signal_number(name: str) -> int:
    """An image may say SIGQUIT, quit, 3 or SIGRTMIN+3."""
    if name.isdecimal():
        return int(name) if 0 < int(name) <= signal.SIGRTMAX else signal.SIGTERM
    base, sign, offset = name.upper().removeprefix("SIG").replace("-", "+-").partition("+")
    try:
        return signal.Signals[f"SIG{base}"] + (int(offset) if sign else 0)
    except (KeyError, ValueError):
        return signal.SIGTERM
