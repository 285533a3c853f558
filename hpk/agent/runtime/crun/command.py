"""Calls crun, and writes the OCI configuration that it reads.

crun always detaches, so that the agent inherits the process and no crun stays beside it.
"""

import asyncio
import itertools
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from hpk.agent.runtime.crun import affinity
from hpk.agent.runtime.crun.users import Spawn
from hpk.agent.runtime.interface import StartError
from hpk.agent.runtime.node import linux
from hpk.agent.runtime.node.memory import oom_score_adjustment
from hpk.agent.runtime.node.paths import Bind, in_mount_order
from hpk.agent.runtime.processes import Child, Children, Stdio, signaller, spawn
from hpk.agent.runtime.users import User, capabilities
from hpk.base.records import Json
from hpk.model.plan import Container
from hpk.state.files import write_atomically


class Crun:
    """`folder` is in memory, since configurations hold Secrets."""

    def __init__(self, program: Path, folder: Path, children: Children) -> None:
        linux.make_read_only(program)  # Otherwise crun copies itself to memory, and then finds no libraries.
        self.state = folder / "crun"
        self._command = [str(program), "--cgroup-manager=disabled", f"--root={self.state}"]
        self._folder = folder
        self._short = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"  # A socket's path must be short.
        self._children = children
        self._calls = itertools.count(1)

    async def run(
        self, name: str, bundle: Path, configuration: Json, launch: Spawn, *, stdin: bool
    ) -> tuple[int, Child]:
        _write_private(bundle / "config.json", affinity.for_run(configuration))
        # A keyring for each container would soon pass the user's quota of 200 keys.
        words = ["run", "--no-new-keyring", f"--bundle={bundle}"]
        return await self._detach(words, name, launch, stdin=stdin, tty=configuration["process"]["terminal"])

    async def exec(self, name: str, process: Json, launch: Spawn, *, stdin: bool) -> Child:
        path = self._folder / f"{next(self._calls)}.json"
        _write_private(path, affinity.for_exec(process))
        try:
            words = ["exec", f"--process={path}"]
            pid, child = await self._detach(words, name, launch, stdin=stdin, tty=process["terminal"])
            affinity.after_exec(pid)
            return child
        finally:
            path.unlink(missing_ok=True)

    async def _detach(
        self, words: Sequence[str], name: str, launch: Spawn, *, stdin: bool, tty: bool
    ) -> tuple[int, Child]:
        # crun cannot be stopped half way, so a caller that gives up (a probe's time-out) leaves it to finish.
        task = asyncio.create_task(self._start(words, name, launch, stdin=stdin, tty=tty))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_abandon)
            raise

    async def _start(
        self, words: Sequence[str], name: str, launch: Spawn, *, stdin: bool, tty: bool
    ) -> tuple[int, Child]:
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
                crun = launch(lambda: spawn([*argv, name], stdio.theirs, {}))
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


def _write_private(path: Path, content: Json) -> None:
    write_atomically(path, json.dumps(content, ensure_ascii=False).encode(errors="surrogateescape"), mode=0o600)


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


def oci_process(container: Container, user: User, argv: Sequence[str], env: Mapping[str, str], *, tty: bool) -> Json:
    bounding = sorted(f"CAP_{name}" for name in capabilities(container.security))
    held = bounding if user.uid == 0 else []
    return {
        "args": list(argv),
        "env": [f"{name}={value}" for name, value in env.items()],
        "cwd": str(PurePosixPath("/", container.working_dir)),
        "terminal": tty,
        "user": {"uid": user.uid, "gid": user.gid, "umask": 0o022},
        "capabilities": {"bounding": bounding, "effective": held, "permitted": held},
        "noNewPrivileges": container.security.no_new_privileges,
        "oomScoreAdj": oom_score_adjustment(container),
    }


def oci_configuration(
    container: Container,
    user: User,
    env: Mapping[str, str],
    *,
    root: Path,
    binds: Sequence[Bind],
    hostname: str,
    namespaces: Mapping[str, str],
) -> Json:
    """`namespaces` maps each kind to the path of one to join, or to "" for a new one. users.py completes this."""
    linux: Json = {
        "namespaces": [{"type": kind} | ({"path": path} if path else {}) for kind, path in namespaces.items()]
    }
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(root), "readonly": container.security.read_only_root},
        "hostname": hostname,
        "process": oci_process(container, user, container.argv, env, tty=container.tty),
        "mounts": _mounts(in_mount_order(binds)),
        "linux": linux,
    }


def _mounts(binds: Sequence[Bind]) -> list[Json]:
    special = [
        ("/proc", "proc", "nosuid noexec nodev"),
        ("/dev", "tmpfs", "nosuid mode=755 size=65536k"),
        ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620"),
    ]
    bound = {bind.target for bind in binds}
    return [
        {"destination": target, "type": kind, "source": kind, "options": options.split()}
        for target, kind, options in special
        if target not in bound
    ] + [
        {
            "destination": bind.target,
            "type": "bind",
            "source": bind.source,
            "options": ["rbind", "ro"] if bind.read_only else ["rbind"],
        }
        for bind in binds
    ]
