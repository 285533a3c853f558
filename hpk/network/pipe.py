"""Joins two streams, end to end."""

import asyncio
import contextlib

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def join(one: Stream, other: Stream) -> None:
    """Return once both directions have ended, or one has broken. Closes both."""
    halves = [asyncio.create_task(_copy(one[0], other[1])), asyncio.create_task(_copy(other[0], one[1]))]
    try:
        with contextlib.suppress(OSError):
            await asyncio.gather(*halves)
    finally:
        for half in halves:
            half.cancel()
        one[1].close()
        other[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 18):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():  # TLS cannot end one direction alone
        writer.write_eof()
