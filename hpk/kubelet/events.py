"""Sends Events in the background. They are a courtesy, so under pressure the oldest are dropped."""

import asyncio
import collections
import logging
import time

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.kube.api import MERGE, Api, ApiError, path_of
from hpk.kube.events import event_body
from hpk.model.cause import Cause
from hpk.model.report import Report

log = logging.getLogger(__name__)

QUEUED = 2000
REMEMBERED = 2000
BUSY = 0.25
MESSAGE_LENGTH = 2048


@frozen
class _Event:
    namespace: str
    name: str
    uid: str
    field: str
    warning: bool
    reason: str
    message: str


class Events:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node
        # Warnings are few and matter most, so a flood of ordinary Events does not push them out.
        self._queues = {warning: collections.deque[tuple[_Event, float]](maxlen=QUEUED) for warning in (True, False)}
        self._sent: collections.OrderedDict[_Event, tuple[str, int]] = collections.OrderedDict()  # name, count
        self._pending = asyncio.Event()

    def emit(self, pod: Json, reason: str, message: str, container: str = "", *, warning: bool = False) -> None:
        about = pod["metadata"]
        field = _field_path(pod, container)
        event = _Event(
            about["namespace"], about["name"], about["uid"], field, warning, reason, message[:MESSAGE_LENGTH]
        )
        self._queues[warning].append((event, time.time()))
        self._pending.set()

    async def run(self) -> None:
        while await self._pending.wait():
            queue = self._queues[True] or self._queues[False]
            if not queue:
                self._pending.clear()
                continue
            if queue is self._queues[False] and time.time() - queue[-1][1] < BUSY:
                await asyncio.sleep(BUSY)  # Events are half of a short pod's writes, so in a burst the pods go first
            event, when = queue.popleft()
            try:
                await self._send(event, when)
            except ApiError as error:
                if error.status in (0, 429, 503):
                    queue.appendleft((event, when))
                    await asyncio.sleep(2)
                else:
                    log.debug("dropped the Event %s of pod %s: %s", event.reason, event.name, error)

    async def _send(self, event: _Event, when: float) -> None:
        name, count = self._sent.pop(event, ("", 0))
        if count:
            try:
                repeat = {"count": count + 1, "lastTimestamp": timestamp(when)}
                await self._api.request("PATCH", path_of("events", event.namespace, name), repeat, content_type=MERGE)
            except ApiError as error:
                if error.status != 404:
                    raise
                count = 0
        if not count:
            body = self._body(event, when)
            name = body["metadata"]["name"]
            await self._api.request("POST", path_of("events", event.namespace), body)
        self._sent[event] = name, count + 1
        if len(self._sent) > REMEMBERED:
            self._sent.popitem(last=False)

    def _body(self, event: _Event, when: float) -> Json:
        about = {"kind": "Pod", "namespace": event.namespace, "name": event.name, "uid": event.uid}
        about["fieldPath"] = event.field
        suffix, source = f"{time.time_ns():x}", {"component": "kubelet", "host": self._node}
        return event_body(about, suffix, event.reason, event.message, warning=event.warning, source=source, when=when)


class PodEvents:
    """Keeps one pod's Events from being repeated each time that its worker comes to the same conclusion."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._latest: dict[str, Cause] = {}  # by topic
        self._last_relayed = 0

    def emit_once(self, pod: Json, topic: str, cause: Cause, container: str, *, warning: bool) -> None:
        if self._latest.get(topic) != cause:
            self._latest[topic] = cause
            self._events.emit(pod, cause.reason, cause.message, container, warning=warning)

    def relay(self, pod: Json, report: Report, *, quietly: bool = False) -> None:
        """Emit those of the agent's Events that are new, or only count them as emitted."""
        for event in report.events:
            if event.number > self._last_relayed:
                self._last_relayed = event.number
                if not quietly:
                    self._events.emit(pod, event.reason, event.message, event.container, warning=event.warning)


def _field_path(pod: Json, container: str) -> str:
    for key in ("containers", "initContainers", "ephemeralContainers"):
        if any(spec["name"] == container for spec in pod["spec"].get(key, ())):
            return f"spec.{key}{{{container}}}"
    return ""
