"""Waits for processes. The agent is PID 1, so it also inherits every orphan of the pod."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpk.agent.runtime import procfs
from hpk.agent.runtime.spawn import Argv, spawn
from hpk.base.libc import memfd_create

_UNCLAIMED_SECONDS = 5


class HelperError(Exception):
    """A helper program failed. The message is what it printed."""


class Exit(NamedTuple):
    code: int  # or 128 plus the signal
    peak_memory: int = 0  # the largest resident size of the process, or of one that it waited for
    out_of_memory: bool = False


class Children:
    """Waits only for pids that it is given, since asyncio and subprocess wait for their own children.

    A zombie that nobody has claimed after some seconds is an orphan.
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
        """A process whose pid is not yet known is about to be inherited, and may end before it is watched."""
        self._expecting += 1
        try:
            yield
        finally:
            self._expecting -= 1
            self._reap()

    async def run(self, argv: Argv) -> None:
        """Run a helper until it ends or detaches. Raises HelperError."""
        with open(os.devnull, "r+b") as null, open(memfd_create("errors"), "r+b") as errors:
            try:
                pid = spawn(argv, (null.fileno(), null.fileno(), errors.fileno()), {}, shielded=True)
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
                continue  # crun has returned, but the process that it forked through has yet to end and hand it over
            if found and not (ended := self._watched.pop(pid)).cancelled():
                code = os.waitstatus_to_exitcode(status)
                ended.set_result(Exit(code if code >= 0 else 128 - code, usage.ru_maxrss << 10))
        try:
            unclaimed = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if unclaimed and not self._expecting:
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        me, now = os.getpid(), self._loop.time()
        zombies = {pid for pid in procfs.pids() if (stat := procfs.stat(pid)) and stat.zombie and stat.parent == me}
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in zombies - self._watched.keys()}
        for pid, seen in list(self._first_seen.items()):
            # A zombie in a container's PID namespace keeps that container from ending, so it cannot wait.
            if now - seen >= _UNCLAIMED_SECONDS or procfs.is_nested(pid):
                del self._first_seen[pid]
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        if self._sweep:
            self._sweep.cancel()
        self._sweep = self._loop.call_later(_UNCLAIMED_SECONDS, self._reap) if self._first_seen else None
