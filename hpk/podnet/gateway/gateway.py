"""A pod's gateway: a second namespace, made when first needed, where the agent's relays and slirp4netns live.

In the pod's own namespace, their sockets would take its ports, and their interface would lead around its policies.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from hpk.base import streams as pipe
from hpk.base.errors import HpkError
from hpk.base.streams import Stream
from hpk.model.network import NetworkPlan
from hpk.podnet.device import open_device
from hpk.podnet.directory import Directory
from hpk.podnet.gateway.resolver import Resolver, read_message, write_message
from hpk.podnet.gateway.upstream import Upstream
from hpk.podnet.overlay.tracker import HOME_PORT, Tracker
from hpk.podnet.router import API_PORT, DNS_PORT
from hpk.state.layout import ClusterFolder

MAX_QUERIES = 512
_SYSCTLS = {
    "ipv4/ip_forward": "1",
    "ipv4/icmp_ratelimit": "0",  # every refusal must reach the pod
    "ipv4/conf/all/rp_filter": "0",
    "ipv4/conf/default/proxy_arp": "1",  # slirp4netns asks for the pod's address
}
SLIRP_SYSCTLS = {"ipv4/neigh/tap0/proxy_delay": "0"}


class Gateway:
    def __init__(self, plan: NetworkPlan, folder: ClusterFolder, directory: Directory, tracker: Tracker) -> None:
        self.device = open_device(plan.gateway_ip, plan.pod_cidr, _SYSCTLS, route=(f"{plan.ip}/32", ""))
        self._plan, self._tracker = plan, tracker
        self._upstream = Upstream(folder)
        self._resolver = Resolver(self._upstream, directory)
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._serve_datagrams(self._bind(socket.SOCK_DGRAM, DNS_PORT)))
        self._listen(DNS_PORT, self._serve_dns)
        self._listen(API_PORT, self._serve_api)
        if plan.joined:
            self._listen(HOME_PORT, self._serve_home)

    def _listen(self, port: int, serve: Callable[[Stream], Awaitable[None]]) -> None:
        async def attend(stream: Stream) -> None:
            with contextlib.closing(stream[1]), contextlib.suppress(OSError, EOFError, ValueError, HpkError):
                await serve(stream)

        async def accept(listener: socket.socket) -> None:
            server = await asyncio.start_server(
                lambda *stream: self._spawn(attend(stream)), sock=listener, backlog=1024
            )
            await server.serve_forever()

        listener = self._bind(socket.SOCK_STREAM, port)
        listener.listen(1024)
        self._spawn(accept(listener))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        os.close(self.device.fd)
        self.device.namespace.close()

    def _bind(self, kind: int, port: int) -> socket.socket:
        bound = self.device.namespace.run(
            lambda: socket.socket(type=kind, proto=socket.IPPROTO_TCP * (kind == socket.SOCK_STREAM))
        )
        bound.bind((self._plan.gateway_ip, port))
        bound.setblocking(False)
        return bound

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _serve_api(self, stream: Stream) -> None:
        opening = self._upstream.home(self._plan.api_ip, API_PORT) if self._plan.joined else self._upstream.api()
        await pipe.join(stream, await opening)

    async def _serve_home(self, stream: Stream) -> None:
        endpoint = self._tracker.home_endpoint(stream[1].get_extra_info("peername")[1])
        await pipe.join(stream, await self._upstream.home(*endpoint))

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
                self._spawn(answer(*await asyncio.get_running_loop().sock_recvfrom(server, 4096)))
