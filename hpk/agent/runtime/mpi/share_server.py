"""Holds a node's member of the pod network: in the agent on the first node, and in a task on each of the others."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from pathlib import Path

from hpk.agent.runtime.mpi.member import MAX_MESSAGE, is_own
from hpk.agent.runtime.node import linux
from hpk.agent.runtime.node.scratch import base_on_this_node, scratch_folder
from hpk.base import streams
from hpk.base.errors import HpkError
from hpk.base.tasks import TaskSet
from hpk.base.threads import on_own_thread
from hpk.model.plan import Plan
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes.member import open_member
from hpk.state.files import read_record
from hpk.state.layout import PodFolder

_LOOPBACK = "127.0.0.1"


class MemberServer:
    """Hands ranks its namespaces, and lets them reach the PMIx server, which listens on the node's loopback."""

    def __init__(self, name: str, network: PodNetwork) -> None:
        self._network = network
        self._relays: dict[int, asyncio.Task[asyncio.Server]] = {}
        self._tasks = TaskSet()
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0{name}")
        listener.listen(1024)
        listener.setblocking(False)
        self._tasks.spawn(self._accept(listener))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if is_own(connection):
                self._tasks.spawn(self._admit(connection))
            else:
                connection.close()

    async def _admit(self, rank: socket.socket) -> None:
        assert self._network.namespace
        files = {"/etc/hosts": str(self._network.hosts), "/etc/resolv.conf": str(self._network.resolv_conf)}
        with rank, open("/proc/self/ns/user") as user, open(self._network.namespace) as net:
            try:
                for port in json.loads(await asyncio.get_running_loop().sock_recv(rank, MAX_MESSAGE)):
                    if port not in self._relays:
                        self._relays[port] = asyncio.create_task(self._open_relay(port))
                    await self._relays[port]
                socket.send_fds(rank, [json.dumps(files).encode()], [user.fileno(), net.fileno()])
            except (OSError, ValueError) as error:
                with contextlib.suppress(OSError):
                    rank.send(str(error).encode())

    async def _open_relay(self, port: int) -> asyncio.Server:
        def listen() -> socket.socket:
            linux.enter(self._network.namespace or "")
            return socket.create_server((_LOOPBACK, port))

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError), contextlib.closing(writer):
                await streams.join((reader, writer), await asyncio.open_connection(_LOOPBACK, port))

        return await asyncio.start_server(relay, sock=await on_own_thread(listen), backlog=1024)


async def _hold(folder: PodFolder, scratch: Path, name: str, index: int) -> None:
    plan = read_record(folder.plan, Plan)
    if not plan:
        raise HpkError(f"{folder.plan} is missing")
    async with open_member(plan, folder, scratch, index) as network:
        _server = MemberServer(name, network)
        await on_own_thread(sys.stdin.read)


def main() -> str | None:
    """Runs on every node of the job, as root of a user namespace, until its standard input ends."""
    pod, name, base, agent_node, agent_index = sys.argv[1:]
    if os.environ["SLURMD_NODENAME"] == agent_node:
        return None
    index = int(os.environ["SLURM_NODEID"]) or int(agent_index)  # The agent is member 0, on whichever node it runs.
    try:
        with scratch_folder(base_on_this_node(base), "member") as scratch:
            asyncio.run(_hold(PodFolder(Path(pod)), scratch, name, index))
    except (HpkError, OSError) as error:
        return f"hpk: node {os.environ['SLURMD_NODENAME']} cannot join the pod network: {error}"
    return None
