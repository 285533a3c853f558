"""Answers a pod's DNS queries by asking CoreDNS, and adds the names of members that are not pods.

Messages are parsed only as far as a relay needs. Malformed ones raise ValueError.
"""

import asyncio
import contextlib
import logging
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.streams import Stream
from hpk.model.network import DOMAIN
from hpk.podnet.directory import Directory
from hpk.podnet.protocol import MEMBER_NAMES

log = logging.getLogger(__name__)

SERVER_FAILURE = 2
_HEADER = struct.Struct("!2s5H")
_RESPONSE, _TRUNCATED, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x200, 0x100, 0x80
_A, _OPT = 1, 41
_PLAIN_SIZE = 512
_TTL = 5
CONNECTIONS = 16  # CoreDNS answers the queries of one connection in turn, so a slow name would hold up others.
IDLE_SECONDS = 5  # CoreDNS hangs up after 8 seconds.
ANSWER_SECONDS = 8


@frozen
class ParsedQuery:
    name: str
    kind: int
    head: bytes  # the header and the question section
    room: int  # the size of the largest answer that the client takes over UDP


def parse_query(query: bytes) -> ParsedQuery:
    labels, at = [], _HEADER.size
    try:
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode("latin-1").lower())
            at += 1 + length
        (kind,) = struct.unpack_from("!H2x", query, at + 1)
    except (IndexError, struct.error):
        raise ValueError("a DNS query is cut short") from None
    head, rest = query[: at + 5], query[at + 5 :]
    room = int.from_bytes(rest[3:5]) if rest[:3] == _OPT.to_bytes(3) else 0
    return ParsedQuery(".".join(labels), kind, head, max(room, _PLAIN_SIZE))


def code_of(answer: bytes) -> int:
    return int.from_bytes(answer[3:4]) & 0xF


def reply(parsed: ParsedQuery, addresses: Sequence[str] = (), code: int = 0) -> bytes:
    records = [
        struct.pack("!HHHIH", 0xC000 | _HEADER.size, _A, 1, _TTL, 4) + socket.inet_aton(address)
        for address in (addresses if parsed.kind == _A else ())
    ]
    identifier, flags, *_ = _HEADER.unpack_from(parsed.head)
    flags = flags & _RECURSION_DESIRED | _RESPONSE | _RECURSION_AVAILABLE | code
    return _HEADER.pack(identifier, flags, 1, len(records), 0, 0) + parsed.head[_HEADER.size :] + b"".join(records)


def shorten(answer: bytes, parsed: ParsedQuery) -> bytes:
    """Keep the answer records that fit in a datagram: some resolvers never ask again over TCP."""
    if len(answer) <= parsed.room:
        return answer
    identifier, flags, _, count, _, _ = _HEADER.unpack_from(answer)
    end, kept = len(parsed.head), 0
    while kept < count and (following := _end_of_record(answer, end)) <= parsed.room:
        end, kept = following, kept + 1
    flags |= _TRUNCATED if kept < count else 0
    return _HEADER.pack(identifier, flags, 1, kept, 0, 0) + answer[_HEADER.size : end]


def _end_of_record(message: bytes, at: int) -> int:
    while at < len(message) and 0 < message[at] < 0xC0:
        at += 1 + message[at]
    at += 2 if any(message[at : at + 1]) else 1
    return at + 10 + int.from_bytes(message[at + 8 : at + 10])


async def read_message(stream: Stream) -> bytes:
    return await stream[0].readexactly(int.from_bytes(await stream[0].readexactly(2)))


def write_message(stream: Stream, message: bytes) -> None:
    stream[1].write(len(message).to_bytes(2) + message)


class Resolver:
    def __init__(self, connect: Callable[[], Awaitable[Stream]], directory: Directory) -> None:
        self._connect, self._directory = connect, directory
        self._idle: dict[Stream, asyncio.TimerHandle] = {}
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._last_warning = ""

    async def answer(self, query: bytes, *, datagram: bool) -> bytes:
        """Raises ValueError if the query is malformed."""
        parsed = parse_query(query)
        try:
            async with asyncio.timeout(ANSWER_SECONDS), self._turns:
                answer = await self._ask(query)
        except (OSError, EOFError, HpkError) as error:
            if repr(error) != self._last_warning:
                self._last_warning = repr(error)
                log.warning("no answer from the cluster's DNS server: %s", str(error) or "timed out")
            answer = reply(parsed, code=SERVER_FAILURE)
        if code_of(answer):
            name, members = parsed.name.removesuffix(f".{DOMAIN}"), (await self._directory.lookup(MEMBER_NAMES)).names
            if addresses := members.get(name) or members.get(f"{name}.svc"):
                answer = reply(parsed, addresses)
        return shorten(answer, parsed) if datagram else answer

    async def _ask(self, query: bytes) -> bytes:
        while self._idle:
            stream, timer = self._idle.popitem()
            timer.cancel()
            with contextlib.suppress(OSError, EOFError):  # The server may have hung up meanwhile.
                return await self._exchange(stream, query)
        return await self._exchange(await self._connect(), query)

    async def _exchange(self, stream: Stream, query: bytes) -> bytes:
        try:
            write_message(stream, query)
            answer = await read_message(stream)
        except BaseException:
            stream[1].transport.abort()
            raise
        self._idle[stream] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, stream)
        return answer

    def _retire(self, stream: Stream) -> None:
        del self._idle[stream]
        stream[1].close()
