"""Copies bytes between streams, with back-pressure. Each direction ends by itself, as in TCP."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Read = Callable[[], Awaitable[bytes]]  # returns nothing at the end
Write = Callable[[bytes], Awaitable[None]]  # is given nothing at the end


async def copy(read: Read, write: Write) -> None:
    """Pass on all that `read` gives, and then the empty piece that ends it."""
    while data := await read():
        await write(data)
    await write(b"")


def read_from(reader: asyncio.StreamReader, size: int = 1 << 18) -> Read:
    return lambda: reader.read(size)


def write_to(writer: asyncio.StreamWriter) -> Write:
    async def write(data: bytes) -> None:
        if data:
            writer.write(data)
            await writer.drain()
        elif writer.can_write_eof():  # TLS cannot end one direction alone
            writer.write_eof()

    return write


async def both_ways(*directions: Coroutine[Any, Any, None]) -> None:
    """Return once all directions have ended. If one fails, cancel the others and raise its error."""
    tasks = [asyncio.create_task(direction) for direction in directions]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def join(one: Stream, other: Stream) -> None:
    """Connect two streams end to end, until both directions have ended or one has broken. Closes both."""
    try:
        with contextlib.suppress(OSError):
            await both_ways(copy(read_from(one[0]), write_to(other[1])), copy(read_from(other[0]), write_to(one[1])))
    finally:
        one[1].close()
        other[1].close()
