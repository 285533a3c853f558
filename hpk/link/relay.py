"""Carries a TCP connection over a stream of the link. Each direction ends by itself, as in TCP."""

import asyncio
from collections.abc import Awaitable, Callable

from hpk.link.channel import CHUNK, Channel, Kind, decode
from hpk.link.wire import LinkError


async def send_all(channel: Channel, read: Callable[[], Awaitable[bytes]]) -> None:
    """Send what `read` returns, up to and including the empty piece that ends it."""
    while True:
        data = await read()
        await channel.send(Kind.DATA, data)
        if not data:
            return


async def receive_all(channel: Channel, write: Callable[[bytes], Awaitable[None]]) -> None:
    """Write what arrives, until the other end has no more. Raises LinkError if it reports a failure instead."""
    while True:
        kind, data = await channel.receive()
        if kind is Kind.MESSAGE:
            raise LinkError(decode(data).get("error", "the connection failed"))
        if not data:
            return
        await write(data)


async def relay(channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Return once both directions have ended, or raise OSError when one breaks. Closes `writer`, not `channel`."""

    async def write(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    async def inward() -> None:
        await receive_all(channel, write)
        if writer.can_write_eof():
            writer.write_eof()

    halves = [asyncio.create_task(inward()), asyncio.create_task(send_all(channel, lambda: reader.read(CHUNK)))]
    try:
        await asyncio.gather(*halves)
    finally:
        for half in halves:
            half.cancel()
        writer.close()
