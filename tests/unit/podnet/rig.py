"""Several overlay pods in one process, with real devices and tunnels and the kubelet's publisher, but no Slurm."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import os
import socket
import tempfile
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, cast

from hpk.base import records
from hpk.base.records import Json
from hpk.kubelet.network.directory import DirectoryPublisher, read_entries
from hpk.model.network import AgentContact, DirectoryEntry, NetworkPlan, Peer, Service, ServicePort
from hpk.model.plan import Plan
from hpk.model.policy import PodIdentity, Policy
from hpk.podnet import device, netlink
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes.open import open_network
from hpk.podnet.trial import enter_user_namespace
from hpk.state.files import write_record
from hpk.state.layout import ClusterFolder, Contact

NODE, API_PORT = "192.0.2.1", 6443
WAIT = 120


class Pod:
    def __init__(self, plan: Plan, network: PodNetwork, identity: PodIdentity) -> None:
        self.plan, self.network, self.ip = plan, network, network.pod_ip
        self.contact = records.loads(AgentContact, network.contact.encode())
        self.entry = DirectoryEntry(peer=Peer(self.contact, identity))

    def socket(self, kind: int = socket.SOCK_STREAM, port: int = 0, protocol: int = 0) -> socket.socket:
        made = cast(Any, self.network)._inside.run(lambda: socket.socket(type=kind, proto=protocol))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind(("", port))
        made.setblocking(False)
        return cast(socket.socket, made)

    async def serve(self, port: int) -> asyncio.Server:
        """Says who it is and whom it sees, and then echoes."""

        async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(f"{self.ip} {writer.get_extra_info('peername')[0]}\n".encode())
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                while data := await reader.read(1 << 16):
                    writer.write(data)
                    await writer.drain()

        return await asyncio.start_server(echo, sock=self.socket(port=port))

    async def open(self, ip: str, port: int, source: int = 0) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        client = self.socket(port=source)
        await asyncio.get_running_loop().sock_connect(client, (ip, port))
        return await asyncio.open_connection(sock=client)

    async def ask(self, ip: str, port: int) -> list[str]:
        reader, writer = await self.open(ip, port)
        with contextlib.closing(writer):
            return (await reader.readline()).decode().split()

    async def is_shut_out(self, ip: str, port: int) -> bool:
        with contextlib.suppress(TimeoutError):
            return not await asyncio.wait_for(self.ask(ip, port), 0.3)
        return True

    def enforce(self, policy: Policy) -> None:
        self.network.update(
            dataclasses.replace(self.plan, network=dataclasses.replace(self.plan.network, policy=policy))
        )


class Rig:
    def __init__(self, root: Path) -> None:
        self.folder = ClusterFolder(root)
        self.folder.pki.mkdir(parents=True)
        self.folder.key("network").write_bytes(os.urandom(32))
        write_record(self.folder.contact, Contact((NODE,), 1, API_PORT, 2))
        self.linked = True
        self.asked: list[str] = []
        self.pods: dict[str, Pod] = {}
        self.publisher = DirectoryPublisher(self.folder.network, cast(Any, self))
        self.publisher.inherit(read_entries(self.folder.network))

    def send(self, uid: str, message: Json) -> None:
        """Stands in for the kubelet's end of the link."""
        if self.linked and uid in self.pods:
            asyncio.get_running_loop().call_soon(self.pods[uid].network.receive, message)

    async def pod(self, *, labels: dict[str, str] | None = None, published: bool = True, **fields: Any) -> Pod:
        def ask(message: Json) -> None:
            self.asked.append(f"network/{message.key}")
            self.publisher.receive(ip, message)

        ip = f"10.244.0.{len(self.pods) + 2}"
        plan = Plan(ip, "default", "p", "p", (), network=NetworkPlan("overlay", ip, **{"fast_path": False} | fields))
        (scratch := self.folder.root / ip).mkdir()
        network = await open_network(plan, self.folder.pod(ip), scratch, ask)
        pod = self.pods[ip] = Pod(plan, network, PodIdentity("default", labels or {}))
        if published:
            self.publisher.publish(ip, pod.entry)
        return pod

    def service(self, ip: str, protocol: str, port: int, *endpoints: tuple[str, int], affinity: int = 0) -> None:
        self.publisher.publish(ip, DirectoryEntry(service=Service((ServicePort(protocol, port, endpoints),), affinity)))


def without_tun() -> None:
    def missing(name: str) -> int:
        raise FileNotFoundError(2, "No such file or directory")

    device.open_tap = missing


@contextlib.asynccontextmanager
async def open_rig() -> AsyncIterator[Rig]:
    with tempfile.TemporaryDirectory() as root:
        rig = Rig(Path(root))
        writing = asyncio.create_task(rig.publisher.write_files())
        async with asyncio.timeout(WAIT):
            yield rig
        await asyncio.gather(*(pod.network.close() for pod in rig.pods.values()))
        writing.cancel()


def isolated(test: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Run a test in a child with user and network namespaces of its own, and pass it a Rig."""

    async def with_rig(**arguments: Any) -> None:
        async with open_rig() as rig:
            await test(rig, **arguments)

    @functools.wraps(test)
    def run(**arguments: Any) -> None:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                enter_node()
                asyncio.run(with_rig(**arguments))
            except BaseException:  # noqa: BLE001 - the parent fails with it
                os.write(writing, traceback.format_exc().encode())
            os._exit(0)
        os.close(writing)
        with open(reading) as failure:
            text = failure.read()
        assert (os.waitpid(child, 0)[1], text) == (0, ""), text

    cast(Any, run).__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


def enter_node() -> None:
    enter_user_namespace(0, 0)
    device.Namespace.create().enter()
    netlink.set_link("lo", netlink.UP)
    netlink.add_address("lo", NODE, 32)
