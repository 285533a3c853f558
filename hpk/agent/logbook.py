"""Writes a run's log on a thread, so that neither a slow nor a full disk holds up the agent."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from hpk.core.codecs import logs
from hpk.core.codecs.logs import LogEntry
from hpk.state.logs import LogWriter

BATCH = 512 << 10  # a container that is this far ahead of a working disk waits
MAX_BACKLOG = 8 << 20  # output beyond this is dropped while the disk refuses it
PAUSE_SECONDS = 0.02  # between small writes, each of which costs a network filesystem a round trip
RETRY_SECONDS = 2


class Logbook:
    def __init__(self, writer: LogWriter, warn: Callable[[str], None]) -> None:
        self.on_write: Callable[[], None] | None = None  # called once, after the next write
        self._writer, self._warn = writer, warn
        self._entries: list[LogEntry] = []
        self._size = 0  # of `_entries`
        self._held = 0  # what the writer could not store
        self._dropped, self._why = 0, ""
        self._problem = ""
        self._busy = False
        self._urgent = asyncio.Event()
        self._written = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def add(self, kind: bytes, data: bytes) -> None:
        if self._problem and (self._dropped or self._held + self._size + len(data) > MAX_BACKLOG):
            self._dropped, self._why = self._dropped + len(data), self._problem
            return
        self._queue(kind, data)
        if self._size >= BATCH:
            await self.flush()

    def end(self) -> None:
        self._queue(logs.END, b"")

    async def flush(self) -> None:
        """Wait until all is written, or the disk has refused it."""
        while (self._entries or self._busy) and not self._problem:
            self._urgent.set()
            self._written.clear()
            await self._written.wait()

    async def stored(self) -> None:
        """Wait until all is written, however long the disk refuses."""
        while self._entries or self._busy or self._problem:
            self._written.clear()
            await self._written.wait()

    def _queue(self, kind: bytes, data: bytes) -> None:
        now = time.time_ns()
        if self._dropped:
            self._entries.append(logs.notice(f"{self._dropped} bytes of output are missing here: {self._why}", now))
            self._dropped = 0
        self._entries.append(LogEntry(kind, now, data))
        self._size += len(data) + logs.HEADER_SIZE
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._entries or self._problem:
            await self._write()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if self._problem else PAUSE_SECONDS):
                    await self._urgent.wait()

    async def _write(self) -> None:
        entries, self._entries, self._busy = self._entries, [], True
        self._held, self._size = self._held + self._size, 0
        try:
            await asyncio.to_thread(self._writer.write, entries)
            self._problem = ""
        except OSError as error:
            if not self._problem:
                self._warn(f"cannot write the container's log, so its output waits in memory: {error}")
            self._problem = error.strerror or str(error)
        self._held, self._busy = self._writer.backlog, False
        self._urgent.clear()
        self._written.set()
        if self.on_write and not self._problem:
            notify, self.on_write = self.on_write, None
            notify()
