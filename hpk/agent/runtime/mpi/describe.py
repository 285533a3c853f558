"""Turns a container into the record that its ranks read, and makes what they need on the shared filesystem."""

import os
from collections.abc import Sequence
from pathlib import Path

from hpk.agent.runtime.apptainer.command import Launch, find_apptainer
from hpk.agent.runtime.base import NotReadyError, Runtime
from hpk.agent.runtime.binds import Bind, in_mount_order, make_mount_points, outside
from hpk.agent.runtime.children import Children, HelperError
from hpk.agent.runtime.mpi.rank import Ranks
from hpk.agent.runtime.rootfs import runnable_image
from hpk.agent.runtime.users import environment, find_user
from hpk.agent.runtime.volumes import Volumes
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.model.network import API_NAME
from hpk.model.plan import Container, Image
from hpk.podnet.interface import PodNetwork
from hpk.podnet.names import node_file
from hpk.podnet.node import read_contact
from hpk.state.files import write_atomically
from hpk.state.layout import PodFolder
from hpk.tools.paths import Tools


@frozen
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
    hosts, api = (None, {}) if share else _on_the_nodes_network(node)
    binds = _binds(container, node, record, hosts)
    working_dir = os.path.join("/", container.working_dir)
    if in_volume := outside(working_dir, binds, None):
        in_volume.mkdir(parents=True, exist_ok=True)
    exists = in_volume or working_dir == "/" or await _look_into(node, image, ["-match", "-ls"], [working_dir])
    tables = node.scratch / "tables" / record.stem
    tables.mkdir(parents=True)
    await _look_into(node, image, ["-force", "-dest", str(tables)], ["etc/passwd", "etc/group"])
    env = environment(container, find_user(tables, container.security, image.user), "", tty=False)
    env |= {name: value for name, value in api.items() if name in env}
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


def _on_the_nodes_network(node: FirstNode) -> tuple[bytes, dict[str, str]]:
    """The ranks' /etc/hosts, and the variables that lead them to the API."""
    if not node.network.namespace:
        return node.network.hosts.read_bytes(), {}
    try:
        contact = read_contact(node.folder.cluster)
    except HpkError as error:
        raise NotReadyError("CreateContainerError", str(error)) from error
    ports = dict.fromkeys(("KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS"), str(contact.api_port))
    hosts = f"{node_file('hosts')}\n{contact.addresses[0]} {API_NAME}\n"
    return hosts.encode(), {"KUBERNETES_SERVICE_HOST": API_NAME} | ports


def _binds(container: Container, node: FirstNode, record: Path, hosts: bytes | None) -> list[Bind]:
    binds = []
    if hosts:
        write_atomically(record.with_suffix(".hosts"), hosts)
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
