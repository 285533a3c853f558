"""A process's pipes or terminal, and its end."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable

from hpk.agent.runtime.children import Exit


class _Output(asyncio.StreamReaderProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        # A terminal ends with EIO, and a reader that is given an error drops what it still holds.
        super().connection_lost(None)


async def _reader(descriptor: int) -> asyncio.StreamReader:
    reader = asyncio.StreamReader()
    pipe = open(descriptor, "rb", buffering=0)  # noqa: SIM115 - the transport closes it
    await asyncio.get_running_loop().connect_read_pipe(lambda: _Output(reader), pipe)
    return reader


class Stdio:
    """The two ends of a process's standard streams. None stands for a stream that the agent has no end of."""

    def __init__(self, *, stdin: bool) -> None:
        self.stdin: int | None
        theirs, self.stdin = os.pipe() if stdin else (os.open(os.devnull, os.O_RDONLY), None)
        self.stdout, their_stdout = os.pipe()
        self.stderr: int | None
        self.stderr, their_stderr = os.pipe()
        self.theirs: tuple[int, ...] = (theirs, their_stdout, their_stderr)

    @property
    def is_terminal(self) -> bool:
        return self.stderr is None

    def handed_over(self) -> None:
        for descriptor in self.theirs:
            os.close(descriptor)
        self.theirs = ()

    def use_terminal(self, master: int) -> None:
        self.close()
        self.stdin, self.stdout, self.stderr = os.dup(master), master, None

    def open_terminal(self) -> None:
        master, slave = os.openpty()
        self.use_terminal(master)
        self.theirs = (slave, os.dup(slave), os.dup(slave))

    def complaint(self) -> str:
        """What a program that failed to start the process has printed."""
        descriptor = self.stdout if self.stderr is None else self.stderr
        os.set_blocking(descriptor, False)
        try:
            return os.read(descriptor, 4000).decode(errors="replace").strip()
        except OSError:
            return ""

    def close(self) -> None:
        self.handed_over()
        for descriptor in (self.stdin, self.stdout, self.stderr):
            if descriptor is not None:
                os.close(descriptor)


class Child:
    """Implements Process."""

    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader | None

    def __init__(self, stdio: Stdio, ended: "asyncio.Future[Exit]", send: Callable[[int], None]) -> None:
        self.ended = ended
        self._send = send
        self._stdio = stdio
        self._input = stdio.stdin
        self._accepts_input = self._input is not None
        self._writing = asyncio.Lock()
        self._room: asyncio.Future[None] | None = None
        if self._input is not None:
            os.set_blocking(self._input, False)

    @classmethod
    async def succeeded(cls) -> "Child":
        """For a command that the agent has carried out itself."""
        stdio, ended = Stdio(stdin=False), asyncio.get_running_loop().create_future()
        stdio.handed_over()
        ended.set_result(Exit(0))
        child = cls(stdio, ended, lambda _: None)
        await child.connect()
        return child

    async def connect(self) -> None:
        self.stdout = await _reader(self._stdio.stdout)
        self.stderr = None if self._stdio.stderr is None else await _reader(self._stdio.stderr)
        self.ended.add_done_callback(lambda _: self._close_input())

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._writing:
            while rest and self._accepts_input and self._input is not None:
                try:
                    rest = rest[os.write(self._input, rest) :]
                except BlockingIOError:
                    await self._wait_for_room(self._input)
                except OSError:
                    self.close_stdin()

    def close_stdin(self) -> None:
        self._accepts_input = False
        if not self._stdio.is_terminal:  # a terminal has no end of input, and may still be resized
            self._close_input()

    def resize(self, rows: int, columns: int) -> None:
        if self._stdio.is_terminal and self._input is not None:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows & 0xFFFF, columns & 0xFFFF, 0, 0))

    def signal(self, number: int) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                self._send(number)

    async def wait(self) -> int:
        return (await asyncio.shield(self.ended)).code

    async def _wait_for_room(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        self._room = loop.create_future()
        loop.add_writer(descriptor, self._stop_waiting)
        try:
            await self._room
        finally:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._room and self._input is not None:
            self._room.get_loop().remove_writer(self._input)
            if not self._room.done():
                self._room.set_result(None)
            self._room = None

    def _close_input(self) -> None:
        self._stop_waiting()
        if self._input is not None:
            os.close(self._input)
            self._input = None


def signaller(pid: int) -> Callable[[int], None]:
    """Signals one process. SIGKILL takes its process group too, which would otherwise keep the pipes open."""

    def send(number: int) -> None:
        os.kill(pid, number)
        if number == signal.SIGKILL:
            os.killpg(pid, number)

    return send


def signal_writer(control: int, ended: "asyncio.Future[Exit]") -> Callable[[int], None]:
    """Signals a keeper's container, through a pipe that is closed when it has ended."""
    ended.add_done_callback(lambda _: os.close(control))

    def send(number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(control, b"%d\n" % number)

    return send
