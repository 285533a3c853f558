"""Runs a command of the user's inside the pod network. This process is its agent, and the command keeps its ids."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from hpk.base.errors import HpkError
from hpk.base.libc import CLONE_NEWNET, CLONE_NEWNS, LIBC, checked, setns, unshare
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.model.messages import MemberJoin
from hpk.model.plan import Plan
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes import names, srun
from hpk.podnet.modes.member import Member
from hpk.podnet.protocol import SHELL
from hpk.podnet.trial import enter_user_namespace
from hpk.state.layout import ClusterFolder

JOIN_SECONDS = 30
_MS_BIND = 0x1000


def run_inside(
    folder: ClusterFolder, tools: Path, join: MemberJoin, argv: Sequence[str], env: Mapping[str, str]
) -> int:
    """Returns the command's exit status, as a shell gives it. The process must have one thread."""
    uid, gid = os.geteuid(), os.getegid()
    enter_user_namespace(0, 0)
    setup, setup_end = os.pipe()
    if not (child := os.fork()):  # Fork first, because the network starts threads.
        os.close(setup_end)
        _exec_when_ready(setup, uid, gid, argv, env)
    os.close(setup)
    with tempfile.TemporaryDirectory(prefix="hpk-shell-") as scratch:
        return asyncio.run(_with_srun(_attend(child, setup_end, folder, tools, join, Path(scratch)), scratch, uid, gid))


async def _with_srun(attending: Awaitable[int], scratch: str, uid: int, gid: int) -> int:
    def start(argv: list[str], connection: int) -> None:
        subprocess.Popen(argv, stdin=connection, start_new_session=True)  # The next Popen reaps it.

    with srun.serving(Path(scratch), uid, gid, start):
        return await attending


async def _attend(child: int, setup: int, folder: ClusterFolder, tools: Path, join: MemberJoin, scratch: Path) -> int:
    loop, name = asyncio.get_running_loop(), SHELL + os.urandom(8).hex()
    async with contextlib.aclosing(Member(folder.pod(name), name, join)) as member:
        with open(setup, "w") as pipe:
            try:
                place = await asyncio.wait_for(member.welcome, JOIN_SECONDS)
            except TimeoutError:
                raise HpkError("the kubelet does not answer; see `hpk status`") from None
            plan = Plan(name, join.namespace or "", name, socket.gethostname(), (), network=place, tools=str(tools))
            network = await member.open(plan, scratch)
            for warning in network.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            for number in (signal.SIGINT, signal.SIGQUIT):  # A terminal sends these to the command too.
                signal.signal(number, signal.SIG_IGN)
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, _signal, child, number)
            json.dump(_setup_for(network, scratch), pipe)
        code = os.waitstatus_to_exitcode((await in_thread(os.waitpid, child, 0))[1])
    return code if code >= 0 else 128 - code


def _signal(child: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, number)


def _setup_for(network: PodNetwork, scratch: Path) -> Json:
    """The node's /etc/hosts stays where there is cluster DNS, since Slurm's commands may depend on it."""
    switch = scratch / "nsswitch.conf"
    switch.write_text(names.switch_text())
    files = [switch, network.resolv_conf if network.namespace else network.hosts]
    env = names.resolver_variables(network.resolv_conf) | {"HPK_SHELL_IP": network.pod_ip}
    return {"namespace": network.namespace, "files": list(map(str, files)), "env": env, "scratch": str(scratch)}


def _exec_when_ready(setup: int, uid: int, gid: int, argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    status = 126
    try:
        with open(setup) as pipe:
            text = pipe.read()
        if text:  # Otherwise the network could not be joined, and the parent says why.
            given = json.loads(text)
            _move_in(given, uid, gid)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(argv[0], list(argv), {**env, **given["env"]})
    except (OSError, HpkError) as error:
        print(f"error: cannot run {argv[0]}: {getattr(error, 'strerror', error)}", file=sys.stderr, flush=True)
        status = 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        os._exit(status)


def _move_in(setup: Json, uid: int, gid: int) -> None:
    if setup["namespace"]:
        setns(os.open(setup["namespace"], os.O_RDONLY), CLONE_NEWNET)
    unshare(CLONE_NEWNS)
    for source in map(Path, setup["files"]):
        if (target := Path("/etc", source.name)).exists():
            _bind(source, target)
    if setup["namespace"]:
        try:
            _cover_srun(Path(setup["scratch"]))
        except OSError as error:
            print(f"warning: srun will not work in this shell: {error}", file=sys.stderr, flush=True)
    enter_user_namespace(uid, gid)


def _cover_srun(scratch: Path) -> None:
    """The stand-in lies on a tmpfs of its own, since the site may mount the scratch folder noexec."""
    folder = scratch / "stand-in"
    folder.mkdir()
    checked(LIBC.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, None), folder)
    srun.write_stand_in(folder / "srun", scratch)
    for path in srun.paths_to_cover():
        _bind(folder / "srun", Path(path))


def _bind(source: Path, target: Path) -> None:
    checked(LIBC.mount(bytes(source), bytes(target), None, _MS_BIND, None), target)
