"""Turns a container into the record that its ranks read, and makes what they need on the shared filesystem."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpk.agent.runtime.apptainer.command import Launch, find_apptainer
from hpk.agent.runtime.base import Runtime
from hpk.agent.runtime.binds import Bind, in_mount_order, make_mount_points, outside
from hpk.agent.runtime.children import Children, HelperError
from hpk.agent.runtime.mpi.rank import Ranks
from hpk.agent.runtime.rootfs import runnable_image
from hpk.agent.runtime.users import environment, find_user
from hpk.agent.runtime.volumes import Volumes
from hpk.network.base import PodNetwork
from hpk.plan.model import Container, Image
from hpk.state.files import write_atomically
from hpk.state.layout import PodFolder
from hpk.tools.paths import Tools


@dataclass(frozen=True)
class FirstNode:
    """What the agent has set up for the pod."""

    runtime: Runtime
    folder: PodFolder
    scratch: Path
    network: PodNetwork
    children: Children
    volumes: Volumes
    tools: Tools


async def describe(container: Container, node: FirstNode, record: Path, *, share: str, by_srun: bool) -> Ranks:
    """`record` is where the result will be written. `share` is empty on the nodes' own network."""
    image = runnable_image(container)
    record.parent.mkdir(0o700, parents=True, exist_ok=True)
    binds = _binds(container, node, record, own_hosts=not share)
    working_dir = os.path.join("/", container.working_dir)
    if in_volume := outside(working_dir, binds, None):
        in_volume.mkdir(parents=True, exist_ok=True)
    exists = in_volume or working_dir == "/" or await _look_into(node, image, ["-match", "-ls"], [working_dir])
    tables = node.scratch / "tables" / record.stem
    tables.mkdir(parents=True)
    await _look_into(node, image, ["-force", "-dest", str(tables)], ["etc/passwd", "etc/group"])
    env = environment(container, find_user(tables, container.security, image.user), "", tty=False)
    if "HOSTNAME" not in container.env:
        del env["HOSTNAME"]  # each rank has its node's
    flags: list[str] = []
    if container.gpus:
        from hpk.agent.runtime.gpus import apptainer_flags

        flags = apptainer_flags(container)
    return Ranks(
        Launch(find_apptainer(node.tools), image.path, container.argv, env, working_dir, tuple(binds), tuple(flags)),
        label=record.stem,
        scratch_base=str(node.scratch.parent),
        make_working_dir=not exists,
        read_only_root=container.security.read_only_root,
        memory_limit=container.memory_limit,
        signals_on_stdin=by_srun,
        network=share,
    )


def _binds(container: Container, node: FirstNode, record: Path, *, own_hosts: bool) -> list[Bind]:
    binds = []
    if own_hosts:
        write_atomically(record.with_suffix(".hosts"), node.network.hosts.read_bytes())
        binds.append(Bind(str(record.with_suffix(".hosts")), "/etc/hosts"))
    # MPI's shared memory belongs in the node's own /dev/shm, not in an emptyDir on the shared filesystem.
    binds += [node.volumes.resolve(mount) for mount in container.mounts if mount.path.rstrip("/") != "/dev/shm"]
    if container.message_path and not container.message_path.startswith("/dev/"):  # /dev is the node's own
        record.with_suffix(".message").touch()
        binds.append(Bind(str(record.with_suffix(".message")), container.message_path))
    binds = in_mount_order(binds)
    make_mount_points(binds, None)
    return binds


async def _look_into(node: FirstNode, image: Image, flags: Sequence[str], paths: Sequence[str]) -> bool:
    words = ["-no-xattrs", "-no-wildcards", "-follow", "-processors", "1", "-offset", str(image.offset), *flags]
    try:
        await node.children.run([node.tools.program("unsquashfs"), *words, image.path, *paths])
    except HelperError:
        return False
    return True
