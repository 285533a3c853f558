"""port-forward: many TCP connections over one client's SPDY or WebSocket, each with its own stream to the agent."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable
from dataclasses import dataclass, field

from aiohttp import web

from hpk.base.streams import Write, copy
from hpk.core.codecs import channels, spdy
from hpk.core.codecs.channels import ProtocolError
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.kubelet.server.request import Spdy, SpdyUpgrade, WebSocket, find_pod, is_websocket, wait_for_link
from hpk.link.channel import CHUNK, LinkError
from hpk.model.messages import ConnectRequest

MAX_CONNECTIONS = 1024  # at once, for one client
MAX_PORTS = 100  # over a plain WebSocket, where a byte numbers the channels
FAREWELL_SECONDS = 5  # for the pod to take what a client sent before it left


class _Connection:
    """One forwarded connection. While the pod does not read, `put` waits, and so stops the client."""

    def __init__(self) -> None:
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(16)
        self._open = True

    async def put(self, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK):
            if self._open:
                await self._inbox.put(data[start : start + CHUNK])

    async def run(self, deps: Dependencies, known: KnownPod, port: int, write: Write, complain: Write) -> None:
        """Return when the pod has no more to send."""
        failure = f"error forwarding port {port} to pod {known.pod['metadata']['name']}"
        try:
            agent = await deps.links.open(known.folder.uid, ConnectRequest(port=port))
        except LinkError as error:
            self.close()
            return await complain(f"{failure}: {error}".encode())
        inward = asyncio.create_task(copy(self._inbox.get, agent.send_data))
        inward.add_done_callback(lambda _: self.close())
        try:
            while data := await agent.receive_data():
                await write(data)
        except LinkError as error:
            # kubectl drops all of its connections when one reports an error, so one that the pod broke ends silently.
            if agent.wire.closed.is_set():
                await complain(f"{failure}: the link to the pod broke: {error}".encode())
        finally:
            inward.cancel()
            agent.close()
            await asyncio.gather(inward, return_exceptions=True)

    def close(self) -> None:
        self._open = False
        while not self._inbox.empty():
            self._inbox.get_nowait()


class PortForward:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps

    def routes(self) -> list[web.RouteDef]:
        path = "/portForward/{namespace}/{pod}"
        return [web.get(path, self._serve), web.post(path, self._serve)]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        known = find_pod(self._deps, request)
        await wait_for_link(self._deps, known, "port-forward")
        if not is_websocket(request):
            upgrade = SpdyUpgrade(request, [channels.PORT_FORWARD])
            with contextlib.suppress(ConnectionError, ProtocolError):
                async with upgrade.connection() as connection:
                    await _SpdySession(self._deps, known, connection).run()
            return upgrade.response
        socket = WebSocket(request, [*channels.WEBSOCKET_PROTOCOLS, channels.TUNNELLED_PORT_FORWARD])
        ports = [] if socket.protocol == channels.TUNNELLED_PORT_FORWARD else _ports(request)
        with contextlib.suppress(ConnectionError, ProtocolError):
            await socket.open()
            await (
                self._forward(known, socket, ports) if ports else _SpdySession(self._deps, known, Spdy(socket)).run()
            )
        return socket.response

    async def _forward(self, known: KnownPod, socket: WebSocket, ports: list[int]) -> None:
        """One connection for each port. Its data has channel 2n, its errors 2n+1, and both begin with the port."""
        connections = {2 * index: _Connection() for index in range(len(ports))}
        for channel in range(2 * len(ports)):
            await socket.send(channel, ports[channel // 2].to_bytes(2, "little"))

        async def pass_input() -> None:
            while message := await socket.receive():
                if message[0] in connections:
                    await connections[message[0]].put(message[1])
            for connection in connections.values():
                await connection.put(b"")
            await asyncio.sleep(FAREWELL_SECONDS)

        def run(channel: int) -> Awaitable[None]:
            write, complain = functools.partial(socket.send, channel), functools.partial(socket.send, channel + 1)
            return connections[channel].run(self._deps, known, ports[channel // 2], write, complain)

        async def pass_output() -> None:
            await asyncio.gather(*map(run, connections), return_exceptions=True)

        work = [asyncio.create_task(pass_input()), asyncio.create_task(pass_output())]
        try:
            await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for part in work:
                part.cancel()
            await asyncio.gather(*work, return_exceptions=True)


def _ports(request: web.Request) -> list[int]:
    texts = [text for value in request.query.getall("port", []) for text in value.split(",")]
    if not 0 < len(texts) <= MAX_PORTS:
        raise web.HTTPBadRequest(text=f'query parameter "port" must name from 1 to {MAX_PORTS} ports')
    try:
        return [channels.port_number(text) for text in texts]
    except ProtocolError as error:
        raise web.HTTPBadRequest(text=str(error)) from error


@dataclass
class _Pair:
    """The two SPDY streams of a connection."""

    streams: dict[str, int] = field(default_factory=dict)  # "data" and "error"
    connection: _Connection = field(default_factory=_Connection)
    task: asyncio.Task[None] | None = None


class _SpdySession:
    def __init__(self, deps: Dependencies, known: KnownPod, client: Spdy) -> None:
        self._deps, self._known, self._client = deps, known, client
        self._pairs: dict[str, _Pair] = {}  # by request id
        self._running: dict[int, _Pair] = {}  # by data stream

    async def run(self) -> None:
        try:
            while frame := await self._client.receive():
                pair = self._running.get(frame.stream)
                if isinstance(frame, spdy.Open):
                    await self._open(frame)
                elif pair and isinstance(frame, spdy.Data):
                    await pair.connection.put(frame.data)
                elif pair and pair.task:
                    pair.task.cancel()
        finally:
            for pair in self._running.values():
                if pair.task:
                    pair.task.cancel()

    async def _open(self, frame: spdy.Open) -> None:
        role = frame.headers.get("streamtype", "")
        # Old clients send no request id, and open the error stream just before the data stream.
        request = frame.headers.get("requestid") or str(frame.stream - 2 * (role == "data"))
        pair = self._pairs.get(request, _Pair())
        crowded = not pair.streams and len(self._pairs) >= MAX_CONNECTIONS
        port = 0
        with contextlib.suppress(ProtocolError):
            port = channels.port_number(frame.headers.get("port", ""))
        if crowded or not port or role not in {"data", "error"} - pair.streams.keys():
            await self._client.send(spdy.Reset(frame.stream, spdy.REFUSED_STREAM))
            return
        self._pairs[request], pair.streams[role] = pair, frame.stream
        await self._client.send(spdy.Accept(frame.stream))
        if len(pair.streams) == 2:
            self._running[pair.streams["data"]] = pair
            pair.task = asyncio.create_task(self._forward(request, pair, port))
            await asyncio.sleep(0)  # A task that is cancelled before its first step would not clean up.

    async def _forward(self, request: str, pair: _Pair, port: int) -> None:
        def writer(role: str) -> Write:
            return lambda data: self._client.send(spdy.Data(pair.streams[role], data))

        with contextlib.suppress(ConnectionError):
            try:
                await pair.connection.run(self._deps, self._known, port, writer("data"), writer("error"))
                await writer("data")(b"")
            finally:
                pair.connection.close()
                del self._pairs[request], self._running[pair.streams["data"]]
                await writer("error")(b"")
