"""What the handlers share: finding the pod and agent that a request names, and upgrading it to WebSocket or SPDY.

Errors are worded as a real kubelet's, because clients match on them.
"""

import asyncio
import contextlib
import json
from collections import deque
from collections.abc import AsyncIterator, Collection
from typing import Protocol

from aiohttp import WSMsgType, web

from hpk.base.tasks import now
from hpk.core.codecs import channels, spdy
from hpk.core.codecs.channels import ProtocolError
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.link.channel import Wire
from hpk.link.client import LAST_DELAY

REDIAL_SECONDS = LAST_DELAY + 2  # After a restart of the kubelet, an agent that can reach it is back by then.
MAX_WEBSOCKET_MESSAGE = 32 << 20  # as on a real kubelet; Python clients send a whole file in one
MAX_WEBSOCKET_DATA = 32 << 10  # in a message that is sent; some clients take 64 KiB at most, and base64 adds a third
# The client hangs up first. If the kubelet did, the client's next ping would reset the connection, and with it
# the output that a slow client has yet to read.
LINGER_SECONDS = 600

_VERSION_HEADER = "X-Stream-Protocol-Version"


def failure(kind: type[web.HTTPError], reason: str, message: str) -> web.HTTPError:
    """An error as a Status object. Go clients read a refused upgrade as YAML, and so lose text with a colon."""
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": reason, "message": message}
    return kind(text=json.dumps({**status, "code": kind.status_code}), content_type="application/json")


def find_pod(deps: Dependencies, request: web.Request) -> KnownPod:
    name = request.match_info["pod"]
    known = deps.find(request.match_info["namespace"], name)
    if known is None:
        raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
    return known


async def wait_for_link(deps: Dependencies, known: KnownPod, purpose: str) -> None:
    name = known.pod["metadata"]["name"]
    deadline = now() + REDIAL_SECONDS
    while not deps.links.connected(known.folder.uid):
        if known.over or known.report is None:
            raise web.HTTPBadRequest(text=f'pod "{name}" is not running')
        if now() > deadline:
            raise failure(
                web.HTTPServiceUnavailable,
                "ServiceUnavailable",
                f'{purpose} needs a link from pod "{name}" to the kubelet, and there is none: '
                f"node {known.report.node} cannot reach {deps.info.address} port {deps.info.ports.link}. "
                "Status and logs still arrive through the state folder. `hpk doctor` tests the way back",
            )
        await asyncio.sleep(0.1)


def is_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").strip().lower() == "websocket"


def _negotiate(request: web.Request, header: str, supported: Collection[str]) -> str:
    offered = [name.strip() for line in request.headers.getall(header, [""]) for name in line.split(",")]
    for name in offered:
        if name in supported:
            return name
    problem = f"client supports {offered}, server accepts {list(filter(None, supported))}"
    raise failure(web.HTTPForbidden, "Forbidden", f"unable to negotiate protocol: {problem}")


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + MAX_WEBSOCKET_DATA] for start in range(0, len(data) or 1, MAX_WEBSOCKET_DATA)]


class WebSocket:
    def __init__(self, request: web.Request, supported: Collection[str]) -> None:
        self.protocol = _negotiate(request, "Sec-WebSocket-Protocol", supported)
        self._request = request
        self._writing = asyncio.Lock()
        self.response = web.WebSocketResponse(
            protocols=[self.protocol], compress=False, max_msg_size=MAX_WEBSOCKET_MESSAGE, timeout=LINGER_SECONDS
        )

    async def open(self) -> None:
        await self.response.prepare(self._request)

    async def receive(self) -> tuple[int, bytes] | None:
        """A channel and its data, which is empty if the client closes that channel. None once the client has left."""
        while (message := await self._message()) is not None:
            if unpacked := channels.unpack(self.protocol, message):
                return unpacked
        return None

    async def send(self, channel: int, data: bytes) -> None:
        for piece in _pieces(data):
            message = channels.pack(self.protocol, channel, piece)
            await (self.response.send_str(message) if isinstance(message, str) else self.response.send_bytes(message))

    async def finish(self) -> None:
        await self.response.close()

    async def read(self) -> bytes:
        """This and `write` make the WebSocket a plain pipe, which can carry SPDY."""
        while (message := await self._message()) is not None:
            if isinstance(message, bytes) and message:
                return message
        return b""

    async def write(self, data: bytes) -> None:
        async with self._writing:  # The pieces of two frames must not mix.
            for piece in _pieces(data):
                await self.response.send_bytes(piece)

    async def _message(self) -> bytes | str | None:
        message = await self.response.receive()
        data: bytes | str = message.data
        return data if message.type in (WSMsgType.BINARY, WSMsgType.TEXT) else None


class Pipe(Protocol):
    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


class Spdy:
    """The server's end of a SPDY connection. It answers pings as it reads."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._encoder, self._decoder = spdy.Encoder(), spdy.Decoder()
        self._frames: deque[spdy.Frame] = deque()
        self._newest = 0

    async def receive(self) -> spdy.Open | spdy.Data | spdy.Reset | None:
        """Returns None once the client has left. Raises ProtocolError."""
        while True:
            while not self._frames:
                if not (data := await self._pipe.read()):
                    return None
                self._frames.extend(self._decoder.feed(data))
            match frame := self._frames.popleft():
                case spdy.Open(stream) if stream <= self._newest or stream % 2 == 0:
                    raise ProtocolError(f"a client cannot open SPDY stream {stream}")
                case spdy.Open():
                    self._newest = frame.stream
                    return frame
                case spdy.Data() | spdy.Reset():
                    return frame
                case spdy.Ping():
                    with contextlib.suppress(
                        ConnectionError
                    ):  # What the client sent before it left must still be read.
                        await self.send(frame)
                case spdy.GoAway():
                    self._frames.appendleft(frame)
                    return None

    async def send(self, frame: spdy.Frame) -> None:
        await self._pipe.write(self._encoder.encode(frame))


class SpdyUpgrade:
    def __init__(self, request: web.Request, supported: Collection[str]) -> None:
        if "spdy/3.1" not in request.headers.get("Upgrade", "").lower():
            raise web.HTTPBadRequest(text="the request asks for neither SPDY/3.1 nor WebSocket")
        self.protocol = _negotiate(request, _VERSION_HEADER, supported)
        self._request = request
        headers = {"Connection": "Upgrade", "Upgrade": "SPDY/3.1", _VERSION_HEADER: self.protocol}
        self.response = web.StreamResponse(status=101, headers=headers)

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Spdy]:
        """Take the connection away from aiohttp, which knows no SPDY, and close it afterwards."""
        transport, wire = self._request.transport, Wire()
        if transport is None:
            raise ConnectionResetError
        transport.set_protocol(wire)
        wire.connection_made(transport)
        try:
            await self.response.prepare(self._request)
            yield Spdy(wire)
        finally:
            self._request.protocol.connection_lost(None)
