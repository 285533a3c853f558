"""The gateway's namespace, and its relays from the pod to the control plane."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Awaitable, Callable

from hpk.base import streams
from hpk.base.errors import HpkError
from hpk.base.streams import Stream
from hpk.base.tasks import TaskSet
from hpk.link.tls import SERVER_NAME, keep_alive, link_identity
from hpk.model.network import NetworkPlan
from hpk.podnet import node
from hpk.podnet.device import open_device
from hpk.podnet.directory import Directory
from hpk.podnet.gateway.dns import Resolver, read_message, write_message
from hpk.podnet.router import API_PORT, DNS_PORT
from hpk.state.layout import ClusterFolder, Contact

CONNECT_SECONDS = 3
MAX_QUERIES = 512
_SYSCTLS = {
    "ipv4/ip_forward": "1",
    "ipv4/icmp_ratelimit": "0",  # Every refusal must reach the pod.
    "ipv4/conf/all/rp_filter": "0",
    "ipv4/conf/default/proxy_arp": "1",  # slirp4netns asks by ARP for the pod's address.
}


class Upstream:
    """Opens connections from the node to the control plane on the pod's behalf."""

    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._identity = link_identity(folder, server=False)
        self._address = ""  # the one that worked last

    async def api(self) -> Stream:
        return await self._open(lambda contact: contact.api_port, None)

    async def dns(self) -> Stream:
        return await self._open(lambda contact: contact.dns_port, self._identity.context())

    async def home(self, ip: str, port: int) -> Stream:
        """Connect to an address of the cluster that the Node has joined."""
        reader, writer = await self._open(lambda contact: contact.home_port, self._identity.context())
        with contextlib.ExitStack() as undo:
            undo.callback(writer.close)
            writer.write(f"CONNECT {ip}:{port} HTTP/1.1\r\n\r\n".encode())
            if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                raise ConnectionRefusedError(f"the home cluster did not connect to {ip} port {port}")
            undo.pop_all()
        return reader, writer

    async def _open(self, port_of: Callable[[Contact], int], tls: ssl.SSLContext | None) -> Stream:
        """The contact file is read each time, since the control plane can move."""
        contact = node.read_contact(self._folder)
        failure = OSError(f"{self._folder.contact} names no address")
        for address in sorted(contact.addresses, key=lambda address: address != self._address):
            try:
                connection = await asyncio.wait_for(node.connect(address, port_of(contact)), CONNECT_SECONDS)
                keep_alive(connection)
                stream = await asyncio.open_connection(sock=connection, ssl=tls, server_hostname=tls and SERVER_NAME)
            except OSError as error:
                failure = error
            else:
                self._address = address
                return stream
        raise failure


class Gateway:
    def __init__(self, plan: NetworkPlan, folder: ClusterFolder, directory: Directory) -> None:
        self.device = open_device(plan.gateway_ip, plan.pod_cidr, _SYSCTLS, route=(f"{plan.ip}/32", ""))
        self._plan = plan
        self._upstream = Upstream(folder)
        self._resolver = Resolver(self._upstream.dns, directory)
        self._tasks = TaskSet()
        self._tasks.spawn(self._serve_datagrams(self._bind(socket.SOCK_DGRAM, DNS_PORT)))
        self._listen(DNS_PORT, self._serve_dns)
        self._listen(API_PORT, self._serve_api)

    def relay_home(self, port: int, endpoint_of: Callable[[int], tuple[str, int]]) -> None:
        """Relay connections on `port` to the home cluster. `endpoint_of` finds each one's target by its source port."""

        async def serve(stream: Stream) -> None:
            endpoint = endpoint_of(stream[1].get_extra_info("peername")[1])
            await streams.join(stream, await self._upstream.home(*endpoint))

        self._listen(port, serve)

    def _listen(self, port: int, serve: Callable[[Stream], Awaitable[None]]) -> None:
        async def attend(stream: Stream) -> None:
            with contextlib.closing(stream[1]), contextlib.suppress(OSError, EOFError, ValueError, HpkError):
                await serve(stream)

        async def accept(listener: socket.socket) -> None:
            server = await asyncio.start_server(
                lambda *stream: self._tasks.spawn(attend(stream)), sock=listener, backlog=1024
            )
            await server.serve_forever()

        listener = self._bind(socket.SOCK_STREAM, port)
        listener.listen(1024)
        self._tasks.spawn(accept(listener))

    def close(self) -> None:
        self._tasks.cancel()
        os.close(self.device.fd)
        self.device.namespace.close()

    def _bind(self, kind: int, port: int) -> socket.socket:
        protocol = socket.IPPROTO_TCP if kind == socket.SOCK_STREAM else 0  # asyncio needs this to set TCP_NODELAY.
        bound = self.device.namespace.run(lambda: socket.socket(type=kind, proto=protocol))
        bound.bind((self._plan.gateway_ip, port))
        bound.setblocking(False)
        return bound

    async def _serve_api(self, stream: Stream) -> None:
        opening = self._upstream.home(self._plan.api_ip, API_PORT) if self._plan.joined else self._upstream.api()
        await streams.join(stream, await opening)

    async def _serve_dns(self, stream: Stream) -> None:
        while True:
            write_message(stream, await self._resolver.answer(await read_message(stream), datagram=False))
            await stream[1].drain()

    async def _serve_datagrams(self, server: socket.socket) -> None:
        turns = asyncio.Semaphore(MAX_QUERIES)

        async def answer(query: bytes, client: tuple[str, int]) -> None:
            with contextlib.suppress(OSError, ValueError):
                server.sendto(await self._resolver.answer(query, datagram=True), client)
            turns.release()

        with server:
            while await turns.acquire():
                self._tasks.spawn(answer(*await asyncio.get_running_loop().sock_recvfrom(server, 4096)))
