"""Ways into the pod network from this host. They are Unix sockets in a private folder, which shuts out other users.

The API server dials pods, Services and the kubelet itself with HTTP CONNECT. `hpk expose` adds a socket for a Service.
"""

import asyncio
import contextlib
import functools
import logging
import random
from collections.abc import Awaitable, Callable
from pathlib import Path

from hpk.base.addresses import is_ip, within
from hpk.base.errors import HpkError
from hpk.base.streams import Stream, join
from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.network.directory import NOTHING, DirectoryPublisher, Members
from hpk.kubelet.network.services import Services
from hpk.model.messages import ConnectRequest
from hpk.model.network import DOMAIN, Service
from hpk.podnet.exposed import API_SOCKET, EGRESS_SOCKET, RELOAD, Exposure, read_exposed

log = logging.getLogger(__name__)

DIAL_SECONDS = 30
RELOAD_SECONDS = 5
OK = b"HTTP/1.1 200 OK\r\n\r\n"
Handler = Callable[[Stream], Awaitable[None]]


class NetworkProxy:
    def __init__(self, deps: Dependencies, publisher: DirectoryPublisher, members: Members, services: Services) -> None:
        self._deps, self._publisher, self._members, self._services = deps, publisher, members, services
        self._exposed: dict[Exposure, asyncio.Server] = {}
        self._tasks = TaskSet()
        self._reloading = asyncio.Lock()

    async def start(self) -> None:
        self._server = await self._listen(self._deps.info.sockets / EGRESS_SOCKET, self._serve_request)
        self._api_server = await self._listen(self._deps.info.sockets / API_SOCKET, self._serve_api)
        try:
            await self._reload()
        except (OSError, HpkError) as error:
            log.warning("cannot serve the exposed Services: %s", error)
        self._deps.spawn(self._follow())
        self._deps.spawn(self._end_if_lost(self._deps.info.sockets / EGRESS_SOCKET))

    async def _end_if_lost(self, socket: Path) -> None:
        """A new kubelet makes all sockets again. The supervisor sees to that only once its first probe is answered."""
        while socket.exists():
            await asyncio.sleep(RELOAD_SECONDS)
        raise HpkError(f"the kubelet has lost its socket {socket}")

    async def _follow(self) -> None:
        """`hpk expose` on another host cannot reach the egress socket, and only writes the list."""
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            with contextlib.suppress(OSError, HpkError):
                await self._reload()

    async def _listen(self, path: Path, handler: Handler) -> asyncio.Server:
        async def serve(stream: Stream) -> None:
            with contextlib.closing(stream[1]):
                try:
                    await handler(stream)
                except (OSError, HpkError, EOFError, asyncio.LimitOverrunError) as error:
                    log.debug("a connection to %s ended: %s", path.name, error)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.spawn(serve((reader, writer)))

        server = await asyncio.start_unix_server(accept, path, backlog=1024)
        path.chmod(0o600)
        return server

    async def _reload(self) -> None:
        async with self._reloading:
            wanted, sockets = await in_thread(read_exposed, self._deps.folder), self._deps.info.sockets
            for exposure in self._exposed.keys() - wanted:
                self._exposed.pop(exposure).close()
                exposure.socket(sockets).unlink(missing_ok=True)
            for exposure in wanted - self._exposed.keys():
                handler = functools.partial(self._serve_exposed, exposure)
                self._exposed[exposure] = await self._listen(exposure.socket(sockets), handler)

    async def _serve_exposed(self, exposure: Exposure, stream: Stream) -> None:
        carry = await self._dial(f"{exposure.service}.{exposure.namespace}.svc", exposure.port, sticky=True)
        await carry(stream)

    async def _serve_api(self, stream: Stream) -> None:
        """The API server's port can change with a restart, and this socket's path does not."""
        await join(stream, await asyncio.open_connection("127.0.0.1", self._deps.info.ports.apiserver))

    async def _serve_request(self, stream: Stream) -> None:
        reader, writer = stream
        line = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition("\r\n")[0]
        try:
            if line == RELOAD:
                await self._reload()
                writer.write(OK)
                return
            method, target, _ = line.split()
            host, _, port = target.rpartition(":")
            if method != "CONNECT" or not 0 < int(port) < 65536:
                raise ValueError("only CONNECT HOST:PORT is served")
            carry = await self._dial(host.strip("[]"), int(port))
        except (OSError, HpkError, ValueError) as error:
            # The API server shows the status line, and no body.
            writer.write(f"HTTP/1.1 502 {' '.join(str(error).split()) or 'timed out'}\r\n\r\n".encode())
        else:
            writer.write(OK)
            await carry(stream)

    async def _dial(self, host: str, port: int, *, sticky: bool = False) -> Handler:
        """Connect, and return what then carries a client's bytes."""
        if service := self._service_at(host):
            if not (endpoints := service.endpoints("TCP", port)):
                raise ConnectionRefusedError(f"Service {host} has no ready endpoint for port {port}")
            host, port = endpoints[0] if sticky and service.affinity else random.choice(endpoints)
        info = self._deps.info
        async with asyncio.timeout(DIAL_SECONDS):
            if owner := self._members.owners.get(host):
                channel = await self._deps.links.open(owner, ConnectRequest(host, port))
            elif info.network.mode == "overlay" and is_ip(host) and within(host, info.settings.network.pod_cidr):
                raise ConnectionRefusedError(f"no pod has the address {host}")
            else:
                return functools.partial(join, await asyncio.open_connection(host, port))

        async def carry(stream: Stream) -> None:
            with contextlib.closing(channel):
                await channel.relay(*stream)

        return carry

    def _service_at(self, host: str) -> Service | None:
        match host.removesuffix(".").removesuffix(f".{DOMAIN}").split("."):
            case [name, namespace, "svc"]:
                if service := self._services.find(namespace, name):
                    return service
                raise ConnectionRefusedError(f"there is no Service {name} in the namespace {namespace}")
        return self._publisher.entries.get(host, NOTHING).service
