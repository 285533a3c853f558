"""Makes srun work in a container of hpk.internal/host. hpk/podnet/modes/srun.py says how."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from hpk.agent.runtime.crun.host_image import FOLDER
from hpk.agent.runtime.node.paths import Bind
from hpk.agent.runtime.processes import Children, spawn
from hpk.agent.runtime.users import User
from hpk.base.tasks import TaskSet
from hpk.podnet.modes import srun


def stand_ins(folder: Path) -> list[Bind]:
    """Blocks."""
    srun.write_stand_in(folder / "srun", Path(FOLDER))
    return [Bind(str(folder / "srun"), path) for path in srun.paths_to_cover()]


def serving(folder: Path, user: User, children: Children, relays: TaskSet) -> AbstractContextManager[None]:
    """`folder` is the container's FOLDER. `relays` gets a task for each call."""

    async def until_ended(pid: int) -> None:
        await children.watch(pid)

    def start(argv: list[str], connection: int) -> None:
        relays.spawn(until_ended(spawn(argv, (connection, 1, 2), os.environ)))

    return srun.serving(folder, user.uid, user.gid, start)
