"""The tunnel's two ends, joined by a socket pair."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator

import pytest

from hpk.base.records import Json
from hpk.base.streams import Stream
from hpk.join.mux import CHUNK, HEADER, WINDOW, FrameKind, Mux


async def pair() -> tuple[Stream, Stream]:
    one, other = socket.socketpair()
    return await asyncio.open_connection(sock=one), await asyncio.open_connection(sock=other)


class Tunnel:
    def __init__(self, near: Stream, far: Stream) -> None:
        self.notes: asyncio.Queue[Json] = asyncio.Queue()
        self._dialled: asyncio.Queue[Stream] = asyncio.Queue()
        self.near = Mux(near, self._dial, self.notes.put_nowait, odd=True)
        self.far = Mux(far, self._dial, self.notes.put_nowait, odd=False)
        self.tasks = [asyncio.create_task(end.run()) for end in (self.near, self.far)]

    async def _dial(self, target: str) -> Stream:
        if target != "server":
            raise ConnectionRefusedError("nobody listens")
        ours, theirs = await pair()
        self._dialled.put_nowait(theirs)
        return ours

    async def connect(self, end: Mux | None = None) -> tuple[Stream, Stream]:
        client, accepted = await pair()
        self.tasks.append(asyncio.create_task((end or self.near).forward("server", *accepted)))
        return client, await self._dialled.get()


@pytest.fixture
async def tunnel() -> AsyncIterator[Tunnel]:
    tunnel = Tunnel(*await pair())
    yield tunnel
    tunnel.near.close()
    await asyncio.gather(*tunnel.tasks, return_exceptions=True)


async def test_each_direction_ends_by_itself_whichever_end_opens(tunnel: Tunnel) -> None:
    for end in (tunnel.near, tunnel.far):
        client, server = await tunnel.connect(end)
        for (_, writer), (reader, _) in ((client, server), (server, client)):
            data = os.urandom(3 * WINDOW + 1)
            writer.write(data)
            writer.write_eof()
            assert await reader.read() == data
        await tunnel.tasks[-1]


async def test_a_connection_that_nobody_reads_holds_up_no_other(tunnel: Tunnel) -> None:
    flooder, deaf = await tunnel.connect()
    flooder[1].write(bytes(20 * WINDOW))
    client, server = await tunnel.connect()
    for _ in range(500):
        client[1].write(b"x")
        await server[0].readexactly(1)
    assert flooder[1].transport.get_write_buffer_size() > 15 * WINDOW
    await deaf[0].readexactly(20 * WINDOW)


async def test_a_refusal_gives_its_reason(tunnel: Tunnel) -> None:
    with pytest.raises(ConnectionError, match="cannot reach elsewhere: nobody listens"):
        await tunnel.near.open("elsewhere")


async def test_notes_cross(tunnel: Tunnel) -> None:
    tunnel.far.note({"ready": True})
    assert await tunnel.notes.get() == {"ready": True}


async def test_a_break_ends_every_connection(tunnel: Tunnel) -> None:
    ends = await tunnel.connect()
    tunnel.far.close()
    for reader, _ in ends:
        with contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""
    with pytest.raises(ConnectionError, match="the tunnel is down"):
        await tunnel.near.open("server")


@pytest.mark.parametrize(
    "junk",
    [
        b"You have new mail.\n",
        HEADER.pack(9, 0, 0),
        HEADER.pack(FrameKind.DATA, 1, CHUNK + 1),
        HEADER.pack(0, 0, 1) + b"{",
    ],
)
async def test_junk_ends_the_tunnel(junk: bytes) -> None:
    ours, (_, writer) = await pair()
    writer.write(junk)
    with pytest.raises(ConnectionError, match="the tunnel broke"):
        await Mux(ours, lambda target: asyncio.Future(), print, odd=True).run()
