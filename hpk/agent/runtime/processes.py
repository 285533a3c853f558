"""The agent's child processes: `spawn` starts one, `Children` waits for it, and a `Child` holds its streams.

The agent is PID 1, so it also inherits every orphan of the pod, and must reap those.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hpk.agent.runtime.node import procfs
from hpk.base.frozen import frozen
from hpk.base.libc import LIBC, memfd_create

Argv = Sequence[str | Path]

# Slurm signals every process of a job, and a helper must last while the containers shut down.
_JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SET_DEFAULTS, _SET_MASK, _SET_SESSION = 0x04, 0x08, 0x80
_Opaque = ctypes.c_uint64 * 64  # more than any of libc's structures here
_ORPHAN_SECONDS = 5


def spawn(argv: Argv, stdio: Sequence[int], env: Mapping[str, str], *, shielded: bool = False) -> int:
    """Start a program in a session of its own, with every signal at its default, as a container's command expects.

    os.posix_spawn will not do: glibc leaves two signals of its own ignored unless they are named, which Python cannot
    do. A `shielded` program starts with the signals that end a job blocked.
    """
    actions, attributes, pid = _Opaque(), _Opaque(), ctypes.c_int()
    defaults: Iterable[int] = range(1, signal.NSIG)
    with contextlib.ExitStack() as stack:
        _check(LIBC.posix_spawn_file_actions_init(actions))
        stack.callback(LIBC.posix_spawn_file_actions_destroy, actions)
        _check(LIBC.posix_spawnattr_init(attributes))
        stack.callback(LIBC.posix_spawnattr_destroy, attributes)
        for target, source in enumerate(stdio):
            _check(LIBC.posix_spawn_file_actions_adddup2(actions, source, target))
        if LIBC.posix_spawnattr_setflags(attributes, _SET_DEFAULTS | _SET_MASK | _SET_SESSION):  # before glibc 2.26
            _check(LIBC.posix_spawnattr_setflags(attributes, _SET_DEFAULTS | _SET_MASK))
            argv, defaults = ("setsid", *argv), signal.valid_signals()
        _check(LIBC.posix_spawnattr_setsigdefault(attributes, _set_of(defaults)))
        _check(LIBC.posix_spawnattr_setsigmask(attributes, _set_of(_JOB_SIGNALS if shielded else ())))
        words, variables = _strings(argv), _strings(f"{name}={value}" for name, value in env.items())
        _check(LIBC.posix_spawnp(ctypes.byref(pid), words[0], actions, attributes, words, variables), str(argv[0]))
    return pid.value


def _set_of(numbers: Iterable[int]) -> "ctypes.Array[ctypes.c_uint64]":
    return _Opaque(sum(1 << (number - 1) for number in numbers if number not in (signal.SIGKILL, signal.SIGSTOP)))


def _strings(items: Iterable[str | Path]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [os.fsencode(item) for item in items]
    if any(b"\0" in item for item in encoded):
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _check(code: int, *name: str) -> None:
    if code:
        raise OSError(code, os.strerror(code), *name)


class HelperError(Exception):
    """A helper program failed. The message is what it printed."""


@frozen
class Exit:
    code: int  # or 128 plus the signal
    peak_memory: int = 0  # the largest resident size of the process, or of one that it waited for
    out_of_memory: bool = False
    cpu_seconds: float = 0  # of the process, and of those that it waited for


class Children:
    """Waits only for pids that it is given, since asyncio and subprocess wait for their own children.

    A zombie that nobody has waited for after some seconds is taken for an orphan, and reaped.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: dict[int, asyncio.Future[Exit]] = {}
        self._expecting = 0
        self._first_seen: dict[int, float] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def watch(self, pid: int) -> "asyncio.Future[Exit]":
        ended = self._watched[pid] = self._loop.create_future()
        self._reap()
        return ended

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """Reap no orphan meanwhile: a process whose pid is not yet known may be inherited, and end at once."""
        self._expecting += 1
        try:
            yield
        finally:
            self._expecting -= 1
            self._reap()

    async def run(self, argv: Argv, *, output: int | None = None) -> None:
        """Run a helper until it ends or detaches. Raises HelperError."""
        with open(os.devnull, "r+b") as null, open(memfd_create("errors"), "r+b") as errors:
            try:
                pid = spawn(argv, (null.fileno(), output or null.fileno(), errors.fileno()), {}, shielded=True)
            except OSError as error:
                raise HelperError(str(error)) from error
            if code := (await self.watch(pid)).code:
                errors.seek(0)
                said = " ".join(errors.read(2000).decode(errors="replace").split())
                raise HelperError(f"{Path(argv[0]).name}: {said or f'exit status {code}'}")

    def _reap(self) -> None:
        for pid in list(self._watched):
            try:
                found, status, usage = os.wait4(pid, os.WNOHANG)
            except ChildProcessError:
                continue  # It becomes the agent's child only when crun's intermediate process has ended.
            if found and not (ended := self._watched.pop(pid)).cancelled():
                code = os.waitstatus_to_exitcode(status)
                seconds = usage.ru_utime + usage.ru_stime
                ended.set_result(Exit(code if code >= 0 else 128 - code, usage.ru_maxrss << 10, cpu_seconds=seconds))
        try:
            unwatched = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if unwatched and not self._expecting:
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        me, now = os.getpid(), self._loop.time()
        zombies = {pid for pid in procfs.pids() if (stat := procfs.stat(pid)) and stat.zombie and stat.parent == me}
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in zombies - self._watched.keys()}
        for pid, seen in list(self._first_seen.items()):
            # A zombie in a container's PID namespace keeps that container from ending, so it is reaped at once.
            if now - seen >= _ORPHAN_SECONDS or procfs.is_nested(pid):
                del self._first_seen[pid]
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        if self._sweep:
            self._sweep.cancel()
        self._sweep = self._loop.call_later(_ORPHAN_SECONDS, self._reap) if self._first_seen else None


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

    def error_output(self) -> str:
        """Return what crun printed when it failed to start the process."""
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
    """A process that the agent has started, as an interface.Process."""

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
        """Make a child that has already exited with 0, for a command that the agent carried out itself."""
        stdio, ended = Stdio(stdin=False), asyncio.get_running_loop().create_future()
        stdio.handed_over()
        ended.set_result(Exit(0))
        return await cls(stdio, ended, lambda _: None).connect()

    async def connect(self) -> "Child":
        self.stdout = await _reader(self._stdio.stdout)
        self.stderr = None if self._stdio.stderr is None else await _reader(self._stdio.stderr)
        self.ended.add_done_callback(lambda _: self._close_input())
        return self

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
        if not self._stdio.is_terminal:  # A terminal has no end of input, and may still be resized.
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
