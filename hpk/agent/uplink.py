"""The agent's exchange with the kubelet, over the link and through the state folder.

The `Uplink` brings plans and other messages in, and the `Reporter` gets the report out.
"""

import asyncio
import collections
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.link.channel import Channel
from hpk.link.client import LinkClient, Serve
from hpk.model.messages import Connected, Disconnected, Message, PlanMessage, ReportMessage
from hpk.model.plan import Plan
from hpk.model.report import Event, Report
from hpk.state.files import write_record
from hpk.state.layout import PodFolder

POLL_LINKED = 60
POLL_UNLINKED = 3
GATHER = 0.05  # Changes come in bursts, and each report costs the API server a write.
RETRY = 2
LAST_REPORT_PATIENCE = 600  # for a full disk to get room, if the kubelet does not end the job first
EVENTS_KEPT = 40
EVENT_REPEAT = 30
EVENT_LENGTH = 1024


class Uplink:
    def __init__(self, folder: PodFolder, plan: Plan) -> None:
        self.plan = plan
        self.on_plan: Callable[[], None] = lambda: None
        self.link = LinkClient(folder.cluster, plan.uid, self._receive, self._serve)
        self._folder = folder
        self._linked = False
        self._seen = b""
        self._alarm = Alarm()
        self._listeners: list[Callable[[Message], None]] = []
        self._early: dict[object, Message] = {}
        self._server: asyncio.Future[Serve] = asyncio.get_running_loop().create_future()

    def listen(self, listener: Callable[[Message], None]) -> None:
        """Pass on the messages that are not plans, beginning with the newest of each subject that came before."""
        self._listeners.append(listener)
        for message in self._early.values():
            listener(message)

    def serve_with(self, server: Serve) -> None:
        self._server.set_result(server)

    def poll_soon(self) -> None:
        self._alarm.ring()

    async def run(self) -> None:
        await asyncio.gather(self.link.run(), self._poll())

    async def _serve(self, request: Message | None, channel: Channel) -> None:
        server = await asyncio.shield(self._server)
        await server(request, channel)

    def _receive(self, message: Message) -> None:
        if isinstance(message, PlanMessage):
            self._offer(message.plan)
            return
        if isinstance(message, Connected | Disconnected):
            self._linked = isinstance(message, Connected)
            if not self._linked:
                self.poll_soon()
        self._early[message.subject] = message
        for listener in self._listeners:
            listener(message)

    def _offer(self, plan: Plan) -> None:
        if plan.revision > self.plan.revision and plan.term == self.plan.term:
            self.plan = plan
            self.on_plan()

    async def _poll(self) -> None:
        path, problem = self._folder.plan, ""
        while True:
            await self._alarm.wait(now() + (POLL_LINKED if self._linked else POLL_UNLINKED))
            try:
                text = await in_thread(path.read_bytes)
                if text != self._seen:
                    self._seen = text
                    self._offer(records.loads(Plan, text))
            except (OSError, HpkError) as error:
                if str(error) != problem:
                    problem = str(error)
                    print(f"hpk: keeping the last plan, since {path} is unusable: {error}", file=sys.stderr)


class Reporter:
    def __init__(
        self, folder: PodFolder, link: LinkClient, job_id: str, node: str, term: int = 0, ends_at: int = 0
    ) -> None:
        self.describe: Callable[[], dict[str, Any]] = dict  # the fields that the pod fills in
        self._folder, self._link = folder, link
        self._path = folder.report
        self._held: int | None = None
        with contextlib.suppress(OSError):
            self._held = os.open(folder.root, os.O_PATH)
        self._report = Report(0, job_id, node, time.time(), term=term, ends_at=ends_at)
        self._events: collections.deque[Event] = collections.deque(maxlen=EVENTS_KEPT)
        self._emitted: dict[tuple[str, str], tuple[str, float]] = {}
        self._changed = asyncio.Event()
        self._writing: asyncio.Future[None] | None = None
        self._deadline = float("inf")
        self.started_at, self.ends_at = self._report.started_at, ends_at

    def changed(self) -> None:
        self._changed.set()

    def event(self, reason: str, message: str, container: str = "", *, warning: bool = False) -> None:
        last_message, last_time = self._emitted.get((reason, container), ("", 0))
        if warning and message == last_message and time.monotonic() - last_time < EVENT_REPEAT:
            return
        self._emitted[reason, container] = message, time.monotonic()
        number = self._events[-1].number + 1 if self._events else 1
        self._events.append(Event(number, warning, reason, message[:EVENT_LENGTH], container))
        self.changed()

    def resend(self) -> None:
        if self._report.sequence:
            self._link.send(ReportMessage(self._report))

    def give_up_soon(self) -> None:
        self._deadline = 0

    def do_without_mounts(self) -> None:
        """Reach the pod's folder through a descriptor from now on.

        The Apptainer parent's mount points lie in the scratch folder, and the kernel detaches a mount whose point goes.
        """
        self.give_up_soon()
        if self._held is not None:
            with contextlib.suppress(OSError):
                os.fchdir(self._held)
                self._path = Path(self._path.name)

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await asyncio.sleep(GATHER)
            self._changed.clear()
            if self._renew():
                self.resend()
            if not await self._write():
                await asyncio.sleep(RETRY)
                self.changed()

    async def finish(self, logs_stored: Awaitable[None]) -> Report:
        """Call once `run` is cancelled. Holds the job for a while if the disk has no room for the report or logs."""
        logs = asyncio.ensure_future(logs_stored)
        self._deadline = min(self._deadline, time.monotonic() + LAST_REPORT_PATIENCE)
        while True:
            self._renew(finished=True)
            written = await self._write()  # The file goes first, since it outlasts the link.
            self.resend()
            await self._link.flush()
            await asyncio.wait([logs], timeout=RETRY)
            if (written and logs.done()) or time.monotonic() > self._deadline:
                return self._report
            await asyncio.sleep(RETRY)

    def _renew(self, **fields: Any) -> bool:
        report = dataclasses.replace(self._report, events=tuple(self._events), **self.describe(), **fields)
        if report == self._report:
            return False
        self._report = dataclasses.replace(report, sequence=report.sequence + 1)
        return True

    async def _write(self) -> bool:
        if self._writing:  # The thread of a cancelled caller must not put an older report on top of this one.
            await asyncio.wait([self._writing])
        report = self._report
        self._writing = asyncio.ensure_future(in_thread(write_record, self._path, report))
        try:
            await asyncio.shield(self._writing)
        except OSError as error:
            self.event("StateFolderError", f"Cannot write {self._folder.report}: {error.strerror}", warning=True)
            return False
        return True
