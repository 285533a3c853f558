"""A connection as a coroutine sees it: bytes in and out, with back-pressure both ways."""

import asyncio
import errno
from collections.abc import Callable
from typing import cast

from hpk.base.errors import HpkError

_READ_AHEAD = 128 << 10
_UNREACHABLE = errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH


class LinkError(HpkError, ConnectionError):
    """The connection is gone, could not be made, or was refused by the other end."""


class Wire(asyncio.Protocol):
    """Unlike asyncio's streams, it hands over all that had arrived before the connection broke."""

    def __init__(self, on_connect: Callable[["Wire"], None] = lambda wire: None) -> None:
        self.reader = asyncio.StreamReader(_READ_AHEAD)
        self.closed = asyncio.Event()
        self.error: Exception | None = None
        self._on_connect = on_connect
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.reader.set_transport(transport)
        self._on_connect(self)

    def data_received(self, data: bytes) -> None:
        self.reader.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.error = error
        self.reader.feed_eof()
        self.closed.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def read(self) -> bytes:
        """Empty once the connection has ended."""
        return await self.reader.read(_READ_AHEAD)

    async def write(self, data: bytes) -> None:
        """Queue the data at once, so that concurrent writers keep their order, and then wait for room."""
        if self.closed.is_set() or self.transport.is_closing():
            raise self.broken()
        self.transport.write(data)
        await self._writable.wait()

    @property
    def timed_out(self) -> bool:
        """The peer did not hang up: the network stopped reaching it."""
        return isinstance(self.error, OSError) and self.error.errno in _UNREACHABLE

    def broken(self) -> LinkError:
        return LinkError(f"the connection was lost: {self.error}" if self.error else "the connection was closed")

    def close(self) -> None:
        """Send what is queued, then hang up."""
        if not self.closed.is_set() and not self.transport.is_closing():
            self.transport.close()

    def abort(self) -> None:
        if not self.closed.is_set() and not self.transport.is_closing():
            self.transport.abort()
