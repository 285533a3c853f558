"""exec and attach: joins a client's channels to a stream of the pod's agent."""

import asyncio
import contextlib
from typing import Literal, Protocol

from aiohttp import web

from hpk.core.codecs import channels, spdy
from hpk.core.codecs.channels import RESIZE, STATUS, STDERR, STDIN, STDOUT, ProtocolError
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.kubelet.server.request import (
    LINGER_SECONDS,
    Spdy,
    SpdyUpgrade,
    WebSocket,
    find_pod,
    is_websocket,
    wait_for_link,
)
from hpk.link.channel import CHUNK, Channel, Kind, LinkError, message_in
from hpk.model.messages import CommandRequest, Exited, Failed, Leave, Resize

SET_UP_SECONDS = 30  # for a SPDY client to open its streams
RESIZE_SECONDS = 1  # for it to open one for resizing too, so that the command can begin with the right size
LAST_WORD_SECONDS = 0.05  # to tell a client that the kubelet is stopping
FAREWELL_SECONDS = 30  # for the command to take the input of a client that has left


class Client(Protocol):
    async def receive(self) -> tuple[int, bytes] | None: ...

    async def send(self, channel: int, data: bytes) -> None: ...

    async def finish(self) -> None: ...


class RemoteCommands:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps

    def routes(self) -> list[web.RouteDef]:
        path = "/{kind:exec|attach}/{namespace}/{pod}/{container}"
        return [web.get(path, self._serve), web.post(path, self._serve)]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        known, command = find_pod(self._deps, request), _command_request(request)
        _check_running(known, command.container)
        await wait_for_link(self._deps, known, command.kind)
        wanted = [
            number for number, on in ((STDIN, command.stdin), (STDOUT, command.stdout), (STDERR, command.stderr)) if on
        ]
        if is_websocket(request):
            socket = WebSocket(request, channels.WEBSOCKET_PROTOCOLS)
            with contextlib.suppress(ConnectionError):
                await socket.open()
                await socket.send(min({*wanted, STATUS} - {STDIN}), b"")  # Some clients wait for a first message.
                await self._run(known, command, socket, channels.WEBSOCKET_PROTOCOLS[socket.protocol])
            return socket.response
        upgrade = SpdyUpgrade(request, channels.SPDY_PROTOCOLS)
        version = channels.SPDY_PROTOCOLS[upgrade.protocol]
        with contextlib.suppress(ConnectionError, ProtocolError, TimeoutError):
            async with upgrade.connection() as connection:
                client = _SpdyClient(connection)
                try:
                    await client.set_up({*wanted, STATUS}, resizable=command.tty and version >= 3)
                except ProtocolError as error:
                    if client.has_stream(STATUS):
                        await client.send(STATUS, _failure(command, version, error))
                        await client.finish()
                else:
                    await self._run(known, command, client, version)
        return upgrade.response

    async def _run(self, known: KnownPod, command: CommandRequest, client: Client, version: int) -> None:
        try:
            with contextlib.closing(await self._deps.links.open(known.folder.uid, command)) as agent:
                status = channels.status(version, exit_code=await _converse(client, agent))
        except (LinkError, ProtocolError) as error:
            status = _failure(command, version, error)
        except BaseException as error:  # Clients take a connection that ends without a status for a success.
            why = "the kubelet is stopping" if isinstance(error, asyncio.CancelledError) else "the kubelet failed"
            with contextlib.suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(LAST_WORD_SECONDS):
                    await client.send(STATUS, _failure(command, version, why))
            raise
        if status:
            await client.send(STATUS, status)
        await client.finish()


def _failure(command: CommandRequest, version: int, cause: object) -> bytes:
    doing = "executing command in" if command.kind == "exec" else "attaching to"
    return channels.status(version, error=f"error {doing} container: {cause}")


async def _converse(client: Client, agent: Channel) -> int:
    """Carry input and output, and return the exit code."""
    inward, outward = asyncio.create_task(_pass_input(client, agent)), asyncio.create_task(_pass_output(agent, client))
    try:
        await asyncio.wait([inward, outward], return_when=asyncio.FIRST_COMPLETED)
        if outward.done():
            return outward.result()
        inward.result()
        return await asyncio.wait_for(outward, FAREWELL_SECONDS)
    except TimeoutError:
        raise LinkError("the client has left") from None
    finally:
        inward.cancel()
        outward.cancel()
        await asyncio.gather(inward, outward, return_exceptions=True)


async def _pass_input(client: Client, agent: Channel) -> None:
    sizes = channels.Sizes()
    with contextlib.suppress(LinkError):  # _pass_output reports it, after the last output.
        while message := await client.receive():
            channel, data = message
            if channel == STDIN:
                for start in range(0, len(data) or 1, CHUNK):
                    await agent.send(Kind.DATA, data[start : start + CHUNK])
            elif channel == RESIZE:
                for rows, columns in sizes.feed(data):
                    await agent.send_message(Resize(rows, columns))
        await agent.send_message(Leave())


async def _pass_output(agent: Channel, client: Client) -> int:
    while True:
        try:
            kind, data = await agent.receive()
        except LinkError as error:
            raise LinkError(f"the link to the pod broke: {error}") from error
        if kind is Kind.MESSAGE:
            match message_in(data):
                case Failed(reason):
                    raise LinkError(reason)
                case Exited(code):
                    return code
            continue
        with contextlib.suppress(ConnectionError):  # _pass_input tells the agent, after the last input.
            await client.send(STDERR if kind is Kind.STDERR else STDOUT, data)


class _SpdyClient:
    """One SPDY stream for each channel."""

    def __init__(self, connection: Spdy) -> None:
        self._connection = connection
        self._streams: dict[int, int] = {}  # by channel
        self._channels: dict[int, int] = {}  # by stream
        self._early: list[tuple[int, bytes]] = []  # a message that has been read but not yet received

    def has_stream(self, channel: int) -> bool:
        return channel in self._streams

    async def set_up(self, needed: set[int], *, resizable: bool) -> None:
        """Raises ProtocolError. A client with a terminal may open a stream for resizing, or for stderr, or neither."""
        try:
            async with asyncio.timeout(SET_UP_SECONDS):
                while needed - self._streams.keys():
                    if not await self._take_frame() or self._early:
                        raise TimeoutError
        except TimeoutError:
            missing = [name for name, channel in channels.STREAM_TYPES.items() if channel in needed - {*self._streams}]
            raise ProtocolError(f"the client did not open its streams for {', '.join(missing)}") from None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RESIZE_SECONDS):
                while resizable and self._streams.keys() == needed and not self._early and await self._take_frame():
                    pass

    async def receive(self) -> tuple[int, bytes] | None:
        while not self._early:
            if not await self._take_frame():
                return None
        return self._early.pop()

    async def send(self, channel: int, data: bytes) -> None:
        await self._connection.send(spdy.Data(self._streams[channel], data))

    async def finish(self) -> None:
        """The client hangs up first. One that is still opening a stream would wait for the answer."""
        closed: set[int] = set()
        async with asyncio.timeout(LINGER_SECONDS):
            while True:
                for channel in self._streams:
                    if channel not in closed:
                        await self.send(channel, b"")
                        closed.add(channel)
                self._early.clear()
                if not await self._take_frame():
                    return

    async def _take_frame(self) -> bool:
        """Accept a new stream, or keep a stream's data. Returns False once the client has left."""
        frame = await self._connection.receive()
        if isinstance(frame, spdy.Open):
            channel = channels.STREAM_TYPES.get(frame.headers.get("streamtype", ""))
            if channel is None or channel in self._streams:
                await self._connection.send(spdy.Reset(frame.stream, spdy.REFUSED_STREAM))
            else:
                self._streams[channel], self._channels[frame.stream] = frame.stream, channel
                await self._connection.send(spdy.Accept(frame.stream))
        elif frame and (channel := self._channels.get(frame.stream)) is not None:
            data = frame.data if isinstance(frame, spdy.Data) else b""
            if data or channel == STDIN:
                self._early.append((channel, data))
        return frame is not None


def _command_request(request: web.Request) -> CommandRequest:
    stdin, stdout, stderr, tty = (request.query.get(name) == "1" for name in ("input", "output", "error", "tty"))
    stderr &= not tty
    if not (stdin or stdout or stderr):
        raise web.HTTPBadRequest(text="you must specify at least 1 of stdin, stdout, stderr")
    kind: Literal["exec", "attach"] = "exec" if request.match_info["kind"] == "exec" else "attach"
    command = tuple(request.query.getall("command", ()))
    if kind == "exec" and not command:
        raise web.HTTPBadRequest(text="you must specify a command")
    return CommandRequest(stdin, stdout, stderr, tty, kind, request.match_info["container"], command)


def _check_running(known: KnownPod, name: str) -> None:
    run = known.report.container(name).run if known.report else None
    if known.over or run is None or run.finished_at is not None:
        raise web.HTTPNotFound(text=f'container not found ("{name}")')
