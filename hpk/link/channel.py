"""Frames on one connection of the link: a byte for the kind, four for the length, and the payload."""

import asyncio
import json
import struct
from enum import IntEnum

from hpk.base.records import Json
from hpk.link.wire import LinkError, Wire

VERSION = 1
CHUNK = 64 << 10  # what a sender of data should put in one frame
MAX_FRAME = 4 << 20  # on a stream; it must hold a command's arguments
MAX_MESSAGE = 64 << 20  # on the link itself; a plan holds its pod's ConfigMaps and Secrets
_HEADER = struct.Struct("!BI")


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

    async def send_message(self, message: Json) -> None:
        await self.send(Kind.MESSAGE, encode(message))

    async def receive_message(self, limit: int = MAX_FRAME) -> Json:
        return decode((await self.receive(limit))[1])

    async def accept(self) -> None:
        """Tell the kubelet that its request is being served."""
        await self.send_message({})

    def close(self) -> None:
        self.wire.close()


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(payload: bytes) -> Json:
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise LinkError(f"a message is not JSON: {error}") from error
    if not isinstance(message, dict):
        raise LinkError("a message is not a JSON object")
    return message
