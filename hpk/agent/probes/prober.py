"""Runs the probes of one run of a container on their schedules, and carries out single probes and hooks."""

import asyncio
import errno
import signal
import time
from collections.abc import Awaitable, Callable

from hpk.agent.runtime.interface import RunningContainer, StartError
from hpk.base.shortage import RETRY_SECONDS, SHORTAGE, is_shortage, short_of_tasks
from hpk.core.lifecycle.actions import Tally, count
from hpk.model.plan import Container, Handler, Probe
from hpk.podnet.interface import PodNetwork

FIRST_READINESS = 1  # A kubelet first probes a new container's readiness after about this many seconds.
OUTPUT_KEPT = 10 << 10
# For this long, failures during a shortage of tasks do not count. One that lasts may be the container's own leak.
SHORTAGE_EXCUSES = 300
_AGENTS_OWN = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)  # No container causes these.


class Prober:
    def __init__(
        self,
        container: Container,
        attempt: Callable[[Handler, float], Awaitable[str]],
        on_change: Callable[[], None],
        on_failure: Callable[[str], None],
        on_unhealthy: Callable[[str, Probe], None],
        counts: dict[tuple[str, str], tuple[int, float]] | None = None,
    ) -> None:
        """`counts` gets the number of probes and their seconds, by kind and result."""
        self._counts = {} if counts is None else counts
        self.started = False
        self.ready = False
        self._container, self._attempt = container, attempt
        self._on_change, self._on_failure, self._on_unhealthy = on_change, on_failure, on_unhealthy
        self._born = time.monotonic()
        self._liveness: asyncio.Task[None] | None = None
        self._stopping = False
        self._short_since: dict[str, float] = {}  # by kind of probe

    def stopping(self) -> None:
        """A container that is being stopped is probed only for readiness."""
        self._stopping = True
        if self._liveness:
            self._liveness.cancel()

    async def run(self) -> None:
        container = self._container
        if container.startup and not await self._until_verdict("Startup", container.startup, (True, False)):
            self._on_unhealthy("startup", container.startup)
            return
        self.started, self.ready = True, container.readiness is None
        self._on_change()
        async with asyncio.TaskGroup() as group:
            if not self._stopping:
                self._liveness = group.create_task(self._watch_liveness())
            await self._watch_readiness()

    async def _watch_liveness(self) -> None:
        if probe := self._container.liveness:
            await self._until_verdict("Liveness", probe, (False,))
            self._on_unhealthy("liveness", probe)

    async def _watch_readiness(self) -> None:
        if probe := self._container.readiness:
            tally = Tally(verdict=False)
            await self._sleep_until(max(probe.initial_delay, FIRST_READINESS))
            while True:
                tally, due = await self._probe("Readiness", probe, tally)
                if tally.verdict != self.ready:
                    self.ready = bool(tally.verdict)
                    self._on_change()
                await self._sleep_until(due)

    async def _until_verdict(self, kind: str, probe: Probe, verdicts: tuple[bool, ...]) -> bool:
        # A kubelet's first probe comes up to a period late, and manifests that kill on one failure count on that.
        tally, due = Tally(verdict=None), float(max(probe.initial_delay, probe.period))
        while tally.verdict not in verdicts:
            await self._sleep_until(due)
            tally, due = await self._probe(kind, probe, tally)
        return bool(tally.verdict)

    async def _probe(self, kind: str, probe: Probe, tally: Tally) -> tuple[Tally, float]:
        began = time.monotonic()
        due = began - self._born + probe.period
        try:
            problem = await self._attempt(probe.handler, probe.timeout)
            if not (problem and short_of_tasks()):
                self._short_since.pop(kind, None)
            elif time.monotonic() < self._short_since.setdefault(kind, time.monotonic()) + SHORTAGE_EXCUSES:
                raise StartError(f"{SHORTAGE} ({problem})")
        except StartError as error:  # As on a kubelet, a probe that could not be tried does not count.
            self._on_failure(f"{kind} probe errored: {error}")
            self._note(kind, "unknown", began)
            return tally, due
        self._note(kind, "failed" if problem else "successful", began)
        if problem:
            self._on_failure(f"{kind} probe failed: {problem}")
        return count(tally, probe, not problem), due

    def _note(self, kind: str, result: str, began: float) -> None:
        number, seconds = self._counts.get((kind, result), (0, 0.0))
        self._counts[kind, result] = number + 1, seconds + time.monotonic() - began

    async def _sleep_until(self, age: float) -> None:
        await asyncio.sleep(self._born + age - time.monotonic())


async def run_hook(handler: Handler, container: RunningContainer, network: PodNetwork) -> str:
    """Return why it failed, or an empty string if it passed. One that cannot start for want of tasks waits."""
    while True:
        try:
            return await run_handler(handler, container, network, None)
        except StartError as error:
            if not is_shortage(error):
                return str(error)
        await asyncio.sleep(RETRY_SECONDS)


async def run_handler(handler: Handler, container: RunningContainer, network: PodNetwork, timeout: float | None) -> str:
    """Return why it failed, or an empty string if it passed. Raises StartError if it could not be tried."""
    try:
        async with asyncio.timeout(timeout):
            return await _run(handler, container, network)
    except TimeoutError:
        return f"timed out after {timeout}s"
    except (OSError, EOFError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in _AGENTS_OWN:
            raise StartError(str(error)) from error
        return str(error) or type(error).__name__


async def _run(handler: Handler, container: RunningContainer, network: PodNetwork) -> str:
    if handler.kind == "sleep":
        await asyncio.sleep(handler.seconds)
        return ""
    if handler.kind == "exec":
        return await _execute(handler, container)
    if not handler.port:
        raise StartError("the port's name is not one of the container's ports")
    host = handler.host or network.pod_ip
    if handler.kind == "tcp":
        (await network.connect(host, handler.port)).close()
        return ""
    from hpk.agent.probes import requests  # It is imported late, since few pods need it.

    return await (requests.http_get if handler.kind == "http" else requests.grpc_health)(handler, host, network)


async def _execute(handler: Handler, container: RunningContainer) -> str:
    try:
        process = await container.exec(handler.command)
    except OSError as error:
        raise StartError(str(error)) from error
    output = bytearray()

    async def collect(stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            output.extend(data[: OUTPUT_KEPT - len(output)])

    readers = [asyncio.create_task(collect(stream)) for stream in (process.stdout, process.stderr) if stream]
    try:
        code = await process.wait()
        if code:
            await asyncio.wait(readers, timeout=0.2)  # A child that it left behind may hold the pipes open.
    finally:
        process.signal(signal.SIGKILL)
    return (output.decode(errors="replace").strip() or f"command exited with {code}") if code else ""
