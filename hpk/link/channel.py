"""One connection of the link, from the bottom up: a Wire carries bytes, a Channel frames, and an Outbox messages.

A frame has one byte for its kind, four for its length, and then the payload.
"""

import asyncio
import contextlib
import errno
import logging
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import cast

from hpk.base import streams
from hpk.base.errors import HpkError
from hpk.base.records import BadRecordError
from hpk.model.messages import Failed, Message, decode, encode

log = logging.getLogger(__name__)

CHUNK = 64 << 10  # the most data that a sender should put in one frame
MAX_FRAME = 4 << 20  # on a stream, where a frame must hold a command's arguments
MAX_MESSAGE = 64 << 20  # on the link itself, where a plan holds its pod's ConfigMaps and Secrets
_HEADER = struct.Struct("!BI")
_READ_AHEAD = 128 << 10
_UNREACHABLE = errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH


class LinkError(HpkError, ConnectionError):
    """The connection is gone, could not be made, or was refused by the other end."""


class Wire(asyncio.Protocol):
    """Bytes with back-pressure both ways. Unlike asyncio's streams, it hands over what came before a break."""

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
        """Returns nothing once the connection has ended."""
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


class Kind(IntEnum):
    MESSAGE = 0  # a JSON object
    DATA = 1  # stdin, stdout, or either way of a TCP connection; empty at the end
    STDERR = 2


class Channel:
    """Every method raises LinkError if the connection is gone or the peer breaks the rules."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire

    async def send(self, kind: Kind, payload: bytes) -> None:
        await self.wire.write(_HEADER.pack(kind, len(payload)) + payload)

    async def receive(self, limit: int = MAX_FRAME) -> tuple[Kind, bytes]:
        try:
            kind, length = _HEADER.unpack(await self.wire.reader.readexactly(_HEADER.size))
            if length > limit:
                raise LinkError(f"a frame of {length} bytes is over the limit of {limit}")
            return Kind(kind), await self.wire.reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise self.wire.broken() from None
        except ValueError as error:
            raise LinkError(f"a frame of an unknown kind: {error}") from error

    async def send_message(self, message: Message) -> None:
        await self.send(Kind.MESSAGE, encode(message))

    async def receive_message(self, limit: int = MAX_FRAME) -> Message | None:
        return message_in((await self.receive(limit))[1])

    async def send_data(self, data: bytes) -> None:
        await self.send(Kind.DATA, data)

    async def receive_data(self) -> bytes:
        """Returns nothing once the other end has no more. Raises LinkError if it reports a failure instead."""
        kind, data = await self.receive()
        if kind is Kind.MESSAGE:
            message = message_in(data)
            raise LinkError(message.error if isinstance(message, Failed) else "the connection failed")
        return data

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Carry a TCP connection until both directions have ended, and close `writer`. Raises OSError if one breaks."""
        with contextlib.closing(writer):
            await streams.both_ways(
                streams.copy(self.receive_data, streams.write_to(writer)),
                streams.copy(streams.read_from(reader, CHUNK), self.send_data),
            )

    def close(self) -> None:
        self.wire.close()


def message_in(payload: bytes) -> Message | None:
    """Returns None for an unknown message. Raises LinkError for a damaged one."""
    try:
        return decode(payload)
    except BadRecordError as error:
        raise LinkError(str(error)) from error


class Outbox:
    """Holds the newest unsent message of each subject. A message is encoded only when its turn comes."""

    def __init__(self) -> None:
        self.emptied = asyncio.Event()
        self.emptied.set()
        self._filled = asyncio.Event()
        self._waiting: dict[object, Message] = {}

    def put(self, message: Message) -> None:
        self._waiting[message.subject] = message
        self._filled.set()
        self.emptied.clear()

    async def exchange(self, channel: Channel, on_message: Callable[[Message], None]) -> None:
        """Send and receive until the connection ends, which raises LinkError."""
        sender = asyncio.create_task(self._send(channel))
        try:
            while True:
                try:
                    if message := decode((await channel.receive(MAX_MESSAGE))[1]):
                        on_message(message)
                except BadRecordError as error:
                    log.warning("ignoring a message: %s", error)
        finally:
            sender.cancel()

    async def _send(self, channel: Channel) -> None:
        with contextlib.suppress(LinkError):  # The receiving half raises it too.
            while True:
                await self._filled.wait()
                while self._waiting:
                    payload = encode(self._waiting.pop(next(iter(self._waiting))))
                    if len(payload) <= MAX_MESSAGE:  # A larger one travels through the state folder alone.
                        await channel.send(Kind.MESSAGE, payload)
                self._filled.clear()
                self.emptied.set()
