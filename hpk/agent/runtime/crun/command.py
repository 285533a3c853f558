"""Calls crun. It always detaches, so that the agent inherits the process and no crun stays beside it."""

import asyncio
import itertools
import json
import os
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.interface import StartError
from hpk.agent.runtime.node import linux
from hpk.agent.runtime.processes import Child, Children, Stdio, signaller, spawn
from hpk.base.records import Json


class Crun:
    """`folder` is in memory, since configurations hold Secrets. `launch` is the pod network's `spawn`."""

    def __init__(
        self, program: Path, folder: Path, children: Children, launch: Callable[[Callable[[], int]], int]
    ) -> None:
        linux.make_read_only(program)  # Otherwise crun copies itself to memory, and then finds no libraries.
        self.state = folder / "crun"
        self._command = [str(program), "--cgroup-manager=disabled", f"--root={self.state}"]
        self._folder = folder
        self._short = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"  # A socket's path must be short.
        self._children = children
        self._launch = launch
        self._calls = itertools.count(1)

    async def run(self, name: str, bundle: Path, configuration: Json, *, stdin: bool) -> tuple[int, Child]:
        (bundle / "config.json").write_text(_dumps(configuration))
        # A keyring for each container would soon pass the user's quota of 200 keys.
        words = ["run", "--no-new-keyring", f"--bundle={bundle}"]
        return await self._detach(words, name, stdin=stdin, tty=configuration["process"]["terminal"])

    async def exec(self, name: str, process: Json, *, stdin: bool) -> Child:
        path = self._folder / f"{next(self._calls)}.json"
        path.write_text(_dumps(process))
        try:
            return (await self._detach(["exec", f"--process={path}"], name, stdin=stdin, tty=process["terminal"]))[1]
        finally:
            path.unlink()

    async def _detach(self, words: Sequence[str], name: str, *, stdin: bool, tty: bool) -> tuple[int, Child]:
        # crun cannot be stopped half way, so a caller that gives up (a probe's time-out) leaves it to finish.
        task = asyncio.create_task(self._start(words, name, stdin=stdin, tty=tty))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_abandon)
            raise

    async def _start(self, words: Sequence[str], name: str, *, stdin: bool, tty: bool) -> tuple[int, Child]:
        call = next(self._calls)
        pid_file, console_path = self._folder / f"{call}.pid", Path(self._short, f"{call}.console")
        argv = [*self._command, *words, "--detach", f"--pid-file={pid_file}"]
        stdio = Stdio(stdin=stdin and not tty)
        try:
            with self._children.expecting(), socket.socket(socket.AF_UNIX) as console:
                if tty:
                    console.bind(str(console_path))
                    console.listen()
                    argv.append(f"--console-socket={console_path}")
                crun = self._launch(lambda: spawn([*argv, name], stdio.theirs, {}))
                stdio.handed_over()
                if code := (await self._children.watch(crun)).code:
                    raise StartError(stdio.error_output() or f"crun exited with {code}")
                pid = int(pid_file.read_text())
                ended = self._children.watch(pid)
                if tty:
                    stdio.use_terminal(_receive_terminal(console))
        except (OSError, StartError) as error:
            stdio.close()
            raise StartError(str(error)) from error
        finally:
            pid_file.unlink(missing_ok=True)
            console_path.unlink(missing_ok=True)
        return pid, await Child(stdio, ended, signaller(pid)).connect()


def _dumps(document: Json) -> str:
    return json.dumps(document, ensure_ascii=False)


def _abandon(task: "asyncio.Task[tuple[int, Child]]") -> None:
    if not task.cancelled() and not task.exception():
        task.result()[1].signal(signal.SIGKILL)


def _receive_terminal(console: socket.socket) -> int:
    console.setblocking(False)
    with console.accept()[0] as connection:
        connection.settimeout(5)
        descriptors = socket.recv_fds(connection, 4096, 1)[1]
    if not descriptors:
        raise StartError("crun sent no terminal")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]
