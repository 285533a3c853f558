import asyncio
import contextlib
import json
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import pytest

from hpk.core.codecs import channels, spdy
from hpk.core.codecs.channels import RESIZE, STATUS, STDERR, STDIN, STDOUT
from hpk.kubelet.server import remote
from hpk.kubelet.server import request as handlers
from tests.unit.streams.rig import HostProcess, Rig, until

EXEC, ATTACH, FORWARD = "/exec/ns/p/main", "/attach/ns/p/main", "/portForward/ns/p"
FAR_TOO_MUCH = 256 << 20  # the kernel's buffers on the way can hold some tens of megabytes


@pytest.fixture
async def main(rig: Rig) -> HostProcess:
    return await rig.container("exec sleep 600")


@pytest.fixture
async def shouter() -> AsyncIterator[int]:
    """The port of a server that answers in capitals once its input has ended."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write((await reader.read()).upper())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


def shell(script: str, flags: str = "output=1&error=1") -> str:
    return f"{EXEC}?{flags}&command=sh&command=-c&command={quote(script)}"


async def collect(socket: Any, protocol: str = "v5.channel.k8s.io") -> dict[int, bytes]:
    parts: dict[int, bytes] = {}
    async for message in socket:
        if unpacked := channels.unpack(protocol, message.data):
            parts[unpacked[0]] = parts.get(unpacked[0], b"") + unpacked[1]
    return parts


async def stalls_at(progress: Callable[[], int]) -> int:
    seen = 0
    while not seen or seen != progress():
        seen = progress()
        assert seen < FAR_TOO_MUCH
        await asyncio.sleep(0.3)
    return seen


@pytest.mark.parametrize("protocol", channels.WEBSOCKET_PROTOCOLS)
async def test_exec_over_each_websocket_protocol(rig: Rig, main: HostProcess, protocol: str) -> None:
    path = shell("head -n1; echo err >&2; exit 3", "input=1&output=1&error=1")
    async with rig.websocket(path, protocol) as socket:
        message = channels.pack(protocol, STDIN, b"\xff in\n")
        await (socket.send_str(message) if isinstance(message, str) else socket.send_bytes(message))
        status = channels.status(channels.WEBSOCKET_PROTOCOLS[protocol], exit_code=3)
        assert await collect(socket, protocol) == {STDOUT: b"\xff in\n", STDERR: b"err\n", STATUS: status}


@pytest.mark.parametrize("protocol", channels.SPDY_PROTOCOLS)
async def test_exec_over_each_spdy_protocol(rig: Rig, main: HostProcess, protocol: str) -> None:
    data = os.urandom(1 << 20)
    async with rig.spdy(shell("cat", "input=1&output=1"), protocol) as client:
        error, stdin, stdout = map(client.open, ("error", "stdin", "stdout"))
        for frame in (spdy.Ping(9), spdy.Data(stdin, data), spdy.Data(stdin, b"")):
            client.send(frame)
        assert await client.all_of(stdout) == data
        assert await client.all_of(error) == channels.status(channels.SPDY_PROTOCOLS[protocol])
        assert spdy.Ping(9) in client.frames


async def test_a_long_command_and_new_terminal_sizes_arrive(rig: Rig, main: HostProcess) -> None:
    async with rig.websocket(shell(f"cat; echo {'x' * 100_000} | wc -c", "input=1&output=1&tty=1")) as socket:
        await socket.send_bytes(bytes([RESIZE]) + b'{"Width":97,"Height":31}{"Width":80,"Height":24}')
        await socket.send_bytes(bytes([255, STDIN]))
        assert (await collect(socket))[STDOUT] == b"100001\n"
    assert main.children[0].sizes == [(31, 97), (24, 80)]


async def test_input_sent_just_before_leaving_arrives(rig: Rig, main: HostProcess, tmp_path: Path) -> None:
    data, target = os.urandom(8 << 20), tmp_path / "file"
    async with rig.websocket(shell(f"cat >{target}", "input=1&output=1"), "v4.channel.k8s.io") as socket:
        await socket.send_bytes(bytes([STDIN]) + data)
    await until(lambda: main.children)
    assert await main.children[0].wait() == 0 and target.read_bytes() == data


async def test_a_command_that_ignores_its_input_still_reports(rig: Rig, main: HostProcess) -> None:
    async with rig.spdy(shell("seq 200000; exit 4", "input=1&output=1")) as client:
        error, stdin, stdout = map(client.open, ("error", "stdin", "stdout"))
        client.send(spdy.Data(stdin, bytes(15 << 20)))
        assert (await client.all_of(stdout)).endswith(b"\n200000\n")
        assert await client.all_of(error) == channels.status(4, exit_code=4)


async def test_a_stalled_client_stalls_the_command_and_leaving_ends_it(rig: Rig, main: HostProcess) -> None:
    async with rig.spdy(shell("exec cat /dev/zero", "output=1")) as client:
        client.open("error"), client.open("stdout")
        await until(lambda: main.children)
        counters = Path(f"/proc/{main.children[0].process.pid}/io")
        await stalls_at(lambda: int(counters.read_text().split("wchar:")[1].split()[0]))
    assert await main.children[0].wait() == 128 + signal.SIGPIPE


@pytest.mark.parametrize("transport", ["spdy", "websocket"])
async def test_a_stalled_command_stalls_the_client(rig: Rig, main: HostProcess, transport: str) -> None:
    path, piece, sent = shell("exec sleep 600", "input=1"), bytes(1 << 16), 0

    async def push(write: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            nonlocal sent
            while True:
                await write()
                sent += len(piece)
                await asyncio.sleep(0)

        await until(lambda: main.children)
        pushing = asyncio.create_task(repeat())
        await stalls_at(lambda: sent)
        assert pushing.cancel()
        await main.children[0].destroy()

    if transport == "websocket":
        async with rig.websocket(path) as socket:
            await push(lambda: socket.send_bytes(piece))
    else:
        async with rig.spdy(path) as client:
            _, stdin = client.open("error"), client.open("stdin")
            await push(lambda: client.send(spdy.Data(stdin, piece)) or client.writer.drain())


async def test_bad_frames_end_only_their_own_connection(rig: Rig, main: HostProcess) -> None:
    async with rig.websocket(shell("cat", "input=1&output=1")) as bystander:
        for junk in (
            b"\x80\x03\0\1\0\xff\xff\xff",
            b"\x80\x02\0\6\0\0\0\4\0\0\0\1",
            b"\x80\x03\0\1\0\0\0\x0e" + bytes(14),
        ):
            for path, protocol in (shell("true"), "v4.channel.k8s.io"), (FORWARD, channels.PORT_FORWARD):
                async with rig.spdy(path, protocol) as client:
                    client.writer.write(junk)
                    assert await client.reader.read() == b""
        async with rig.websocket(shell("cat", "input=1&tty=1")) as socket:
            await socket.send_bytes(bytes([RESIZE]) + b"junk}")
            assert b"terminal size" in (await collect(socket))[STATUS]
        async with rig.websocket(shell("cat", "input=1")) as socket:
            with contextlib.suppress(ConnectionError):
                await socket.send_bytes(bytes(33 << 20))
            while (await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                pass
        await bystander.send_bytes(b"\0still here")
        await bystander.send_bytes(b"\xff\0")
        assert (await collect(bystander))[STDOUT] == b"still here"


async def test_what_cannot_work_says_why(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    assert await rig.get(shell("true")) == (404, b'container not found ("main")')
    await rig.container("exec sleep 600")
    assert await rig.get(shell("true", "tty=1")) == (400, b"you must specify at least 1 of stdin, stdout, stderr")
    assert b"neither SPDY/3.1 nor WebSocket" in (await rig.get(shell("true")))[1]
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await rig.websocket(shell("true"), "v9.channel.k8s.io")
    async with rig.websocket(f"{EXEC}?output=1&command=/no/such/program") as socket:
        assert "No such file" in json.loads((await collect(socket))[STATUS])["message"]
    monkeypatch.setattr(handlers, "REDIAL_SECONDS", 0)
    rig.agent.cancel()
    await until(lambda: not rig.links.connected("uid"))
    for path in (shell("true"), FORWARD):
        assert b"node n1 cannot reach login port" in (await rig.get(path))[1]


async def test_the_first_client_of_a_stdin_once_container_misses_nothing(rig: Rig) -> None:
    await rig.container("seq 100000; printf 'name? '; cat; echo bye", stdin=True, stdin_once=True)
    await until(lambda: rig.console.tail())
    async with rig.websocket(f"{ATTACH}?input=1&output=1") as socket:
        await socket.send_bytes(b"\0me\n")
        await socket.send_bytes(b"\xff\0")
        expected = b"".join(b"%d\n" % number for number in range(1, 100001)) + b"name? me\nbye\n"
        assert await collect(socket) == {STDOUT: expected, STATUS: channels.status(5)}


async def test_other_clients_come_and_go_and_see_only_what_is_new(rig: Rig) -> None:
    await rig.container("echo early; exec cat", stdin=True)
    await until(lambda: rig.console.tail())
    for word in (b"one\n", b"two\n"):
        async with rig.websocket(f"{ATTACH}?input=1&output=1") as socket:
            await socket.send_bytes(b"\0" + word)
            assert [await socket.receive_bytes(), await socket.receive_bytes()] == [b"\1", b"\1" + word]
            await socket.send_bytes(b"\xff\0")
            assert await collect(socket) == {STATUS: channels.status(5)}
    assert not rig.console.ended


async def test_port_forward_over_spdy(rig: Rig, shouter: int) -> None:
    async with rig.spdy(FORWARD, channels.PORT_FORWARD) as client:

        def connect(port: object, request: int) -> list[int]:
            return [client.open(role, port=str(port), requestid=str(request)) for role in ("error", "data")]

        pairs = [connect(shouter, request) for request in range(5)]
        abandoned, refused, senseless = connect(shouter, 5), connect(1, 6), connect("http", 7)
        client.send(spdy.Reset(abandoned[1]))
        for _, data in pairs:
            client.send(spdy.Data(data, b"word%d" % data * 100_000))
            client.send(spdy.Data(data, b""))
        for error, data in pairs:
            assert await client.all_of(data) == b"WORD%d" % data * 100_000 and await client.all_of(error) == b""
        assert await client.all_of(abandoned[0]) == b""
        assert b"port 1: Connection refused" in await client.all_of(refused[0])
        await client.expect(spdy.Reset(senseless[1], spdy.REFUSED_STREAM))


async def test_port_forward_over_websocket(rig: Rig, shouter: int) -> None:
    async with rig.websocket(FORWARD, port=f"{shouter},1") as socket:
        await socket.send_bytes(b"\0word")
        await socket.send_bytes(b"\xff\0")
        parts, port = await collect(socket), shouter.to_bytes(2, "little")
        assert [parts[0], parts[1], parts[2]] == [port + b"WORD", port, b"\1\0"] and b"refused" in parts[3]
    with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
        await rig.websocket(FORWARD, port="70000")


async def test_port_forward_over_spdy_inside_websocket(rig: Rig, shouter: int) -> None:
    opens = [spdy.Open(n, {"streamtype": role, "port": str(shouter)}) for n, role in ((1, "error"), (3, "data"))]
    async with rig.websocket(FORWARD, channels.TUNNELLED_PORT_FORWARD) as socket:
        await socket.send_bytes(b"".join(map(spdy.Encoder().encode, [*opens, spdy.Data(3, b"a"), spdy.Data(3, b"")])))
        decoder, frames = spdy.Decoder(), []
        while spdy.Data(3, b"") not in frames:
            frames += decoder.feed(await socket.receive_bytes())
        assert frames[:3] == [spdy.Accept(1), spdy.Accept(3), spdy.Data(3, b"A")]


@pytest.mark.parametrize("extra", [(), ("stderr",), ("resize",)])
async def test_a_terminal_needs_no_resize_stream(rig: Rig, main: HostProcess, extra: tuple[str, ...]) -> None:
    async with rig.spdy(shell("echo ran", "output=1&error=1&tty=1")) as client:
        error, stdout, *_ = map(client.open, ("error", "stdout", *extra))
        assert await client.all_of(stdout) == b"ran\n" and await client.all_of(error) == channels.status(4)
        if not extra:
            await client.expect(spdy.Accept(client.open("resize")))


async def test_a_client_that_leaves_out_a_stream_gets_an_error(
    rig: Rig, main: HostProcess, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(remote, "SET_UP_SECONDS", 2)
    async with rig.spdy(shell("true")) as client:
        error, _ = map(client.open, ("error", "stdout"))
        status = json.loads(await client.all_of(error))
    assert status["status"] == "Failure" and "streams for stderr" in status["message"] and not main.children


@pytest.mark.parametrize("fault", [asyncio.CancelledError, KeyError])
async def test_a_session_that_the_kubelet_drops_ends_with_an_error(
    rig: Rig, main: HostProcess, monkeypatch: pytest.MonkeyPatch, fault: type[BaseException]
) -> None:
    async def fail(*_: object) -> None:
        raise fault

    monkeypatch.setattr(remote, "_converse", fail)
    async with rig.spdy(shell("true", "output=1")) as client:
        error, _ = map(client.open, ("error", "stdout"))
        await client.expect(spdy.Accept(error))
        assert b'"Failure"' in await client.reader.read() + repr(client.frames).encode()
