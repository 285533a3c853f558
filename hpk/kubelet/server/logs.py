"""`kubectl logs`. It reads the state folder, so it works with the link down; the link only wakes followers."""

import asyncio
import contextlib
import time
from datetime import datetime

from aiohttp import web

from hpk.base.backoff import Backoff
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread
from hpk.config.settings import PodSettings
from hpk.core.codecs.logs import LogEntry, View, notice
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.kubelet.server.request import find_pod
from hpk.model.messages import Connected, Disconnected, LogsWanted, LogsWritten, Message, ReportMessage
from hpk.model.report import Run
from hpk.state.logs import LogFiles, LogReader, find_tail

FIRST_POLL, LAST_POLL = 0.05, 2.0

_WAITING = {
    "ErrImagePull": "image can't be pulled",
    "ImagePullBackOff": "trying and failing to pull image",
    "Queued": "ContainerCreating (Queued)",  # Clients look for the kubelet's word to decide that they should retry.
}


@frozen
class LogOptions:
    follow: bool
    previous: bool
    timestamps: bool
    tail: int | None
    limit: int | None
    since: int  # nanoseconds since the epoch


class Logs:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._followers: dict[str, set[asyncio.Event]] = {}
        self._closing = TaskSet()
        deps.links.subscribe(self._on_message)

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/containerLogs/{namespace}/{pod}/{container}", self._serve)]

    def _on_message(self, uid: str, message: Message) -> None:
        if isinstance(message, LogsWritten | ReportMessage | Connected | Disconnected):
            for news in self._followers.get(uid, ()):
                news.set()

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        options, known, name = _options(request), find_pod(self._deps, request), request.match_info["container"]
        run = _choose_run(known, name, options.previous)
        source = _Source(known, name, run.attempt, self._deps.info.settings.pods)
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        await response.prepare(request)
        news, uid = asyncio.Event(), known.folder.uid
        self._followers.setdefault(uid, set()).add(news)
        known.see_log_readers(1)
        try:
            await self._send(request, response, source, options, news)
        except ConnectionError:
            pass
        except OSError as error:
            await response.write(f"unable to retrieve container logs: {error}\n".encode())
        finally:
            known.see_log_readers(-1)
            self._followers[uid].remove(news)
            if not self._followers[uid]:
                del self._followers[uid]
        return response

    async def _send(
        self,
        request: web.Request,
        response: web.StreamResponse,
        log: "_Source",
        options: LogOptions,
        news: asyncio.Event,
    ) -> None:
        number = skip = 0
        if log.running and not options.follow:
            number = min(await in_thread(log.files.numbers), default=0)
        if options.tail is not None:
            await log.wait_until_whole(request)
            number, skip = await in_thread(find_tail, log.files, options.tail)
        view = View(skip=skip, since=options.since, timestamps=options.timestamps, limit=options.limit)
        # Without this stop, a container that prints faster than the client reads would keep the request open.
        stop = await in_thread(log.files.extent) if log.running and not options.follow else None
        reader, backoff = LogReader(log.files, number, log.lag), Backoff(FIRST_POLL, LAST_POLL)
        try:
            while not (reader.ended or view.full or request.transport is None):
                news.clear()
                entries, last_try = await log.read(reader)
                if entries:
                    await response.write(view.render(entries))
                    if stop and reader.position >= stop:
                        return
                    backoff.reset()
                elif stop:
                    return
                elif last_try:
                    if log.finished:
                        what = "the end of this log" if reader.has_begun else "this log"
                        await response.write(notice(f"{what} is not in the state folder", 0).data)
                    return
                else:
                    if not backoff.delay:
                        self._deps.links.send(log.known.folder.uid, LogsWanted())
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(news.wait(), backoff.next())
                    if news.is_set():
                        backoff.reset()
        finally:
            self._closing.spawn(in_thread(reader.close))  # Even closing a file can wait for its server.


class _Source:
    """The log of one run, and what the agent's report says of how much of it there will be."""

    def __init__(self, known: KnownPod, name: str, attempt: int, settings: PodSettings) -> None:
        self.known, self.lag = known, settings.file_lag
        self.files = LogFiles(known.folder, name, attempt, settings.log_files)
        self._folder, self._name, self._attempt = known.folder.root, name, attempt

    @property
    def running(self) -> bool:
        return self._finished_at() is None and not self.known.over

    @property
    def finished(self) -> bool:
        """The agent saw the run end, and so has written an end marker."""
        return self._finished_at() is not None

    @property
    def more_may_come(self) -> bool:
        """A report on the link can overtake the files. An agent that died has left no end marker to wait for."""
        finished_at = self._finished_at()
        return not self.known.over if finished_at is None else abs(time.time() - finished_at) < self.lag

    async def read(self, reader: LogReader) -> tuple[list[LogEntry], bool]:
        """Returns the next entries, and whether this was the last try, which it is once the pod's folder has gone."""

        def read(expected: bool) -> tuple[list[LogEntry], bool]:
            last_try = not (expected and self._folder.exists())
            return reader.read(last_try=last_try), last_try

        return await in_thread(read, self.more_may_come)

    async def wait_until_whole(self, request: web.Request) -> None:
        """Wait for the end marker of a run that has ended, since its last lines are those before the marker."""
        while not self.running and self.more_may_come and request.transport:
            if await in_thread(lambda: self.files.ended() or not self._folder.exists()):
                return
            await asyncio.sleep(FIRST_POLL * 5)

    def _finished_at(self) -> float | None:
        report = self.known.container(self._name)
        runs = [run for run in (report.previous, report.run) if run and run.attempt >= self._attempt]
        if not runs:
            return None
        return runs[0].finished_at if runs[0].attempt == self._attempt else runs[0].started_at


def _choose_run(known: KnownPod, name: str, previous: bool) -> Run:
    report = known.container(name)
    subject = f'container "{name}" in pod "{known.pod["metadata"]["name"]}"'
    if previous:
        if run := report.run if report.waiting and not known.over else report.previous:
            return run
        raise web.HTTPBadRequest(text=f"previous terminated {subject} not found")
    if report.run:
        return report.run
    lists = "containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"
    statuses = [entry for key in lists for entry in known.pod.get("status", {}).get(key, ())]
    state: Json = next((entry.get("state", {}) for entry in statuses if entry["name"] == name), {})
    if "terminated" in state:
        raise web.HTTPBadRequest(text=f"{subject} is terminated")
    if known.over:
        raise web.HTTPBadRequest(text=f"{subject} is not available")
    reason = state.get("waiting", {}).get("reason", "ContainerCreating")
    raise web.HTTPBadRequest(text=f"{subject} is waiting to start: {_WAITING.get(reason, reason)}")


def _options(request: web.Request) -> LogOptions:
    query = request.query

    def flag(name: str) -> bool:
        return query.get(name, "false").lower() not in ("false", "0")

    def number(name: str, least: int) -> int | None:
        if name not in query:
            return None
        if not least <= (value := int(query[name])) < 1 << 63:
            raise ValueError(f"{name} must be {least} or more")
        return value

    try:
        since = 0.0
        if seconds := number("sinceSeconds", 1):
            since = time.time() - seconds
        elif query.get("sinceTime"):
            since = datetime.fromisoformat(query["sinceTime"]).timestamp()
        tail, limit = number("tailLines", 0), number("limitBytes", 1)
    except (ValueError, OverflowError) as error:
        raise web.HTTPBadRequest(text=f"invalid options for logs: {error}") from error
    return LogOptions(flag("follow"), flag("previous"), flag("timestamps"), tail, limit, int(since * 10**9))
