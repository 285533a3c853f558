"""Makes the site's srun work inside the pod network: in `hpk shell`, and in a container of hpk.internal/host.

Slurm's daemons connect back to srun at its node's address, and nothing leads from there into the pod network. So a
stand-in is mounted over srun, and for each call a relay starts on the node's network. Both are in srun_relay.py.
"""

import asyncio
import contextlib
import os
import shlex
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from hpk.base.python import python_command
from hpk.podnet.modes import srun_relay


def write_stand_in(script: Path, socket_folder: Path) -> None:
    """`socket_folder` is where the stand-in will see the folder that `serving` is given."""
    command = [*python_command(srun_relay.__name__), "stand-in", str(socket_folder)]
    script.write_text(f'#!/usr/bin/env bash\nexec {shlex.join(command)} "$0" "$@"\n')
    script.chmod(0o755)


def paths_to_cover() -> list[str]:
    """Each srun on PATH. A link to a site's wrapper for all of Slurm's commands must stay. Blocks."""
    paths = {os.path.realpath(f"{each}/srun") for each in os.get_exec_path() if os.path.isabs(each)}
    return [path for path in sorted(paths) if path.endswith("/srun") and os.path.isfile(path)]


@contextlib.contextmanager
def serving(folder: Path, uid: int, gid: int, start: Callable[[list[str], int], None]) -> Iterator[None]:
    """No other user may reach `folder`. `start` runs a relay in a session of its own, with that standard input."""

    def accept() -> None:
        argv = [*python_command(srun_relay.__name__), "relay", str(uid), str(gid)]
        with contextlib.suppress(OSError), listener.accept()[0] as connection:  # The stand-in then fails.
            start(argv, connection.fileno())

    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX) as listener:
        with srun_relay.address_in(folder) as address:
            listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        loop.add_reader(listener, accept)
        try:
            yield
        finally:
            loop.remove_reader(listener)
