"""Starts one pod on the runner's node, and follows it until none of its processes is left."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from hpk.agent.runner.processes import find_pods, until_ended
from hpk.base.threads import in_thread
from hpk.model.runner import Ending, Order
from hpk.slurm.commands import clean_environment
from hpk.state.files import read_tail
from hpk.state.layout import PodFolder, RunnerFolder

T = TypeVar("T")

_OUTPUT_SENT = 2000
_RETRY_SECONDS = 2
_DETACH = '"${@:2}" >>"$1" 2>&1 </dev/null & echo $!'


class Launch:
    def __init__(self, folder: PodFolder, forkers: "Forkers", *, step: bool, pid: int = 0) -> None:
        """With a `pid`, it follows a pod that an earlier runner has started."""
        self.folder, self.step = folder, step
        self._forkers, self._pid = forkers, pid
        self._wanted = self._sent = 0
        self._child: subprocess.Popen[bytes] | None = None

    def signal(self, number: int) -> None:
        """Each signal is sent once, as soon as there is a process."""
        self._wanted = number or self._wanted
        if self._pid and self._wanted != self._sent:
            self._sent = self._wanted
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, self._sent)

    async def run(self, order: Order | None) -> Ending:
        """The result has no ticket, since a launch may outlive the order that began it."""
        setback = ""
        if order and order.command and not order.signal:
            try:
                self._pid = await self._start(order)
            except (OSError, subprocess.SubprocessError) as error:
                setback = f"its process could not be started: {error}"
        elif not self._pid:
            setback = "hpk was restarted before the pod had begun"
        while True:
            if self._pid:
                self._sent = 0
                self.signal(0)
                await until_ended(self._pid)
                self._pid = 0
                if self._child:
                    self._child.poll()
            self._pid, ending = await _patiently(lambda: _what_is_left(self.folder, setback))
            if not self._pid:
                return ending

    async def _start(self, order: Order) -> int:
        if order.step:
            return await in_thread(_start_step, order, self.folder)
        if order.forker and (pid := await self._forkers.fork(order.forker, self.folder, order.variables)):
            return pid
        self._child = await in_thread(_spawn, order.command, self.folder.output, os.environ | order.variables)
        return self._child.pid


class Forkers:
    """Keeps one forker. Another script, as after an upgrade or a change of settings, takes the place of the last."""

    def __init__(self, folder: RunnerFolder) -> None:
        self._folder = folder
        self._script = ""
        self._line: socket.socket | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._unfit = ""  # a script whose forker ended without ever answering
        self._turn = asyncio.Lock()

    async def fork(self, script: str, pod: PodFolder, variables: Mapping[str, str]) -> int:
        """The pid of the pod's keeper, or 0 if the pod's own script must do. That then names any fault of the node."""
        loop = asyncio.get_running_loop()
        async with self._turn:
            if script == self._unfit:
                return 0
            is_new = not self._line or script != self._script
            line = self._line if self._line and not is_new else await self._open(script)
            with contextlib.suppress(OSError):
                await loop.sock_sendall(line, json.dumps([str(pod.root), variables]).encode())
                if answer := await loop.sock_recv(line, 32):
                    return int(answer)
            self._unfit = script if is_new else ""
            self._hang_up()
            return 0

    async def close(self) -> None:
        """Wait until the forkers' scripts have cleared their scratch folders."""
        self._hang_up()
        for child in self._children:
            await until_ended(child.pid)

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
        self._line, self._children = None, [child for child in self._children if child.poll() is None]

    async def _open(self, script: str) -> socket.socket:
        self._hang_up()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        self._line, self._script = ours, script
        with theirs:
            command = "bash", script, str(self._folder.root)
            self._children.append(await in_thread(_spawn, command, self._folder.output, os.environ, theirs.fileno()))
        return ours


def _spawn(
    command: Sequence[str], output: Path, environment: Mapping[str, str], stdin: int = subprocess.DEVNULL
) -> "subprocess.Popen[bytes]":
    """The child stays in the job's process group, by which some sites' Slurm knows the job's processes."""
    with open(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        return subprocess.Popen(command, stdin=stdin, stdout=file, stderr=file, cwd="/", env=environment)


def _start_step(order: Order, folder: PodFolder) -> int:
    """srun is no child of the runner, and has a session of its own.

    Where Slurm ends a job by signalling its process tree or group, an srun in either would answer SIGTERM by killing
    its step, and the pod would lose its grace period.
    """
    os.close(os.open(folder.output, os.O_WRONLY | os.O_CREAT, 0o600))
    kept = {name: os.environ[name] for name in ("SLURM_JOB_ID", "TMPDIR") if name in os.environ}
    done = subprocess.run(
        ["bash", "-c", _DETACH, "bash", folder.output, *order.command],
        stdout=subprocess.PIPE,
        cwd="/",
        env=clean_environment() | kept | order.variables,
        start_new_session=True,
        check=True,
    )
    return int(done.stdout.split()[-1])


def _what_is_left(folder: PodFolder, setback: str) -> tuple[int, Ending]:
    """A process of the pod that goes on, as the step of a killed srun does, or else 0 and how the launch ended."""
    exited = read_tail(folder.exit) is not None
    if not exited and (pid := find_pods(folder.cluster).get(folder.uid)):
        return pid, Ending("")
    if holder := (read_tail(folder.lock) or "").strip():
        return 0, Ending("", holder, exited)
    return 0, Ending("", "", exited, (read_tail(folder.output) or "")[-_OUTPUT_SENT:], setback)


async def _patiently(read: Callable[[], T]) -> T:
    """A folder that cannot be read says nothing of its pod."""
    while True:
        with contextlib.suppress(OSError):
            return await in_thread(read)
        await asyncio.sleep(_RETRY_SECONDS)
