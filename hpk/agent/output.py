"""Carries a container's output to its log and to whoever is attached.

`pump` reads a process, a `Console` hands one run's output to its viewers, and a `Logbook` writes it on a thread, so
that neither a slow nor a full disk holds up the agent.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from hpk.agent.runtime.interface import Process
from hpk.base.threads import in_thread
from hpk.core.codecs import logs
from hpk.core.codecs.logs import LogEntry
from hpk.model.plan import Container, Plan
from hpk.state.layout import PodFolder
from hpk.state.logs import LogFiles, LogReader, LogWriter

Viewer = Callable[[bytes, bytes], Awaitable[None]]  # gets logs.STDOUT or logs.STDERR, and the data

TAIL_BYTES, TAIL_LINES = 2048, 80  # the kubelet's limits for a termination message that comes from the log
STRAGGLER_SECONDS = 2
BATCH = 512 << 10  # a container that is this far ahead of a working disk waits
MAX_BACKLOG = 8 << 20  # output beyond this is dropped while the disk refuses it
PAUSE_SECONDS = 0.02  # between small writes, each of which costs a network filesystem a round trip
RETRY_SECONDS = 2


async def pump(process: Process, sink: Viewer) -> None:
    """Pass on a process's output, with empty data at the end of each kind.

    A child left in the background may hold the pipes open, so once the process has ended they get only a little
    longer. Time spent waiting for the sink does not count.
    """
    loop = asyncio.get_running_loop()
    ended = asyncio.ensure_future(process.wait())
    reads: set[asyncio.Timeout] = set()

    def hurry(_: object) -> None:
        for read in reads:
            if read.when() is None:
                read.reschedule(loop.time() + STRAGGLER_SECONDS)

    async def copy(kind: bytes, source: asyncio.StreamReader) -> None:
        patience, data = float(STRAGGLER_SECONDS), b"?"
        while data:
            data = b""
            with contextlib.suppress(OSError):  # Both a time-out and a closed terminal raise this.
                async with asyncio.timeout(patience if ended.done() else None) as read:
                    reads.add(read)
                    try:
                        data = await source.read(logs.MAX_DATA)
                    finally:
                        reads.remove(read)
                        if deadline := read.when():
                            patience = deadline - loop.time()
            await sink(kind, data)

    ended.add_done_callback(hurry)
    sources = {logs.STDOUT: process.stdout, logs.STDERR: process.stderr}
    copies = [asyncio.create_task(copy(kind, source)) for kind, source in sources.items() if source]
    try:
        await asyncio.gather(*copies)
    finally:
        for task in (ended, *copies):
            task.cancel()


class Console:
    def __init__(
        self,
        process: Process,
        folder: PodFolder,
        plan: Plan,
        container: Container,
        attempt: int,
        warn: Callable[[str], None],
    ) -> None:
        """`warn` is called with the reason each time that writing the log begins to fail."""
        self.container = container
        self._files = LogFiles(folder, container.name, attempt, plan.log_files)
        self.logbook = Logbook(LogWriter(self._files, plan.log_size), warn)
        self._lines = {logs.STDOUT: logs.Lines(), logs.STDERR: logs.Lines()}
        self._tail = b""
        self._viewers: list[Viewer] = []
        self._turn = asyncio.Lock()
        self._awaits_client = container.stdin_once
        self._task = asyncio.create_task(self._run(process))
        _remove_old_log(folder, container, attempt)

    @staticmethod
    def empty(folder: PodFolder, plan: Plan, container: Container, attempt: int) -> None:
        """Write the log of a run that never started."""
        writer = LogWriter(LogFiles(folder, container.name, attempt, plan.log_files), plan.log_size)
        with contextlib.suppress(OSError):  # There is no output to lose.
            writer.write([logs.LogEntry(logs.END, time.time_ns())])
        _remove_old_log(folder, container, attempt)

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def drained(self) -> None:
        """Wait until the run has ended and its output is in the log, or waits in memory because the disk is full."""
        await asyncio.shield(self._task)

    async def stored(self) -> None:
        """Wait until the run has ended and its output is in the log, however long the disk stays full."""
        await self.drained()
        await self.logbook.stored()

    def tail(self) -> str:
        return b"".join(self._tail.splitlines(keepends=True)[-TAIL_LINES:]).decode(errors="replace")

    @contextlib.asynccontextmanager
    async def attached(self, viewer: Viewer, *, stdin: bool) -> AsyncIterator[None]:
        """Show the output to `viewer` too. A slow viewer slows the container, and one that raises OSError is dropped.

        `kubectl run -i` attaches only after the command has begun. So the client that a stdinOnce container
        waits for also gets what was printed before it came.
        """
        async with self._turn:
            if stdin and self._awaits_client:
                self._awaits_client = False
                await self._replay(viewer)
            self._viewers.append(viewer)
        try:
            yield
        finally:
            self._viewers.remove(viewer)

    async def _run(self, process: Process) -> None:
        await pump(process, self._take)
        self.logbook.end()
        await self.logbook.flush()

    async def _take(self, kind: bytes, data: bytes) -> None:
        async with self._turn:
            if text := self._lines[kind].feed(data):
                if self.container.tty:
                    text = text.replace(b"\r\n", b"\n")
                self._tail = (self._tail + text[-TAIL_BYTES:])[-TAIL_BYTES:]
                await self.logbook.add(kind, text)
            viewers = list(self._viewers) if data else []
        for viewer in viewers:
            with contextlib.suppress(OSError):
                await viewer(kind, data)

    async def _replay(self, viewer: Viewer) -> None:
        await self.logbook.flush()
        with contextlib.closing(LogReader(self._files, 0, 0)) as reader:
            while entries := await in_thread(reader.read, last_try=True):
                for kind, _, data in entries:
                    if data:
                        await viewer(kind, data.replace(b"\n", b"\r\n") if self.container.tty else data)
        for kind, lines in self._lines.items():
            if lines.held:
                await viewer(kind, lines.held)


def _remove_old_log(folder: PodFolder, container: Container, attempt: int) -> None:
    """Remove the log of the run before the previous one, which nobody can ask for."""
    if attempt >= 2:
        with contextlib.suppress(OSError):
            LogFiles(folder, container.name, attempt - 2, kept=0).remove()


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
            await in_thread(self._writer.write, entries)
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
