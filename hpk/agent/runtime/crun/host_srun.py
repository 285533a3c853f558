"""Makes srun work in a container of hpk.internal/host.

Slurm's daemons connect back to srun at its node's address, and nothing leads from there into the pod network. So the
container gets a stand-in, and for each call the agent starts a relay on the node's network. Both are in srun_relay.py.
"""

import asyncio
import contextlib
import os
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

from hpk.agent.runtime.crun import srun_relay
from hpk.agent.runtime.crun.host_image import FOLDER
from hpk.agent.runtime.node.paths import Bind
from hpk.agent.runtime.processes import Children, spawn
from hpk.agent.runtime.users import User
from hpk.base.python import python_command
from hpk.base.tasks import TaskSet

_SOCKET = "srun.socket"


def stand_ins(folder: Path) -> list[Bind]:
    """Cover each srun on the job's PATH. A link to a site's wrapper for all of Slurm's commands must stay. Blocks."""
    script, command = folder / "srun", [*python_command(srun_relay.__name__), "stand-in", f"{FOLDER}/{_SOCKET}"]
    script.write_text(f'#!/usr/bin/env bash\nexec {shlex.join(command)} "$0" "$@"\n')
    script.chmod(0o755)
    paths = {os.path.realpath(f"{each}/srun") for each in os.get_exec_path() if os.path.isabs(each)}
    return [Bind(str(script), path) for path in sorted(paths) if path.endswith("/srun") and os.path.isfile(path)]


@contextlib.contextmanager
def serving(folder: Path, user: User, children: Children, relays: TaskSet) -> Iterator[None]:
    """`folder` is the container's FOLDER, which no other user can reach. `relays` gets a task for each call."""

    async def until_ended(pid: int) -> None:
        await children.watch(pid)

    def accept() -> None:
        argv = [*python_command(srun_relay.__name__), "relay", str(user.uid), str(user.gid)]
        with contextlib.suppress(OSError), listener.accept()[0] as connection:  # The stand-in then fails.
            relays.spawn(until_ended(spawn(argv, (connection.fileno(), 1, 2), os.environ)))

    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX) as listener:
        short = os.open(folder, os.O_PATH)  # A socket's path must be short.
        try:
            listener.bind(f"/proc/self/fd/{short}/{_SOCKET}")
        finally:
            os.close(short)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        loop.add_reader(listener, accept)
        try:
            yield
        finally:
            loop.remove_reader(listener)
