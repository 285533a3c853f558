"""The little that a relay must know of DNS messages. Malformed ones raise ValueError."""

import socket
import struct
from collections.abc import Sequence

from hpk.base.frozen import frozen

SERVER_FAILURE = 2
_HEADER = struct.Struct("!2s5H")
_RESPONSE, _TRUNCATED, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x200, 0x100, 0x80
_A, _OPT = 1, 41
_PLAIN_SIZE = 512
_TTL = 5


@frozen
class Question:
    name: str
    kind: int
    head: bytes  # the query's header and question
    room: int  # for an answer over UDP


def parse_query(query: bytes) -> Question:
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
    return Question(".".join(labels), kind, head, max(room, _PLAIN_SIZE))


def code_of(answer: bytes) -> int:
    return int.from_bytes(answer[3:4]) & 0xF


def reply(question: Question, addresses: Sequence[str] = (), code: int = 0) -> bytes:
    records = [
        struct.pack("!HHHIH", 0xC000 | _HEADER.size, _A, 1, _TTL, 4) + socket.inet_aton(address)
        for address in (addresses if question.kind == _A else ())
    ]
    identifier, flags, *_ = _HEADER.unpack_from(question.head)
    flags = flags & _RECURSION_DESIRED | _RESPONSE | _RECURSION_AVAILABLE | code
    return _HEADER.pack(identifier, flags, 1, len(records), 0, 0) + question.head[_HEADER.size :] + b"".join(records)


def shorten(answer: bytes, question: Question) -> bytes:
    """Keep the answer records that fit in a datagram: some resolvers never ask again over TCP."""
    if len(answer) <= question.room:
        return answer
    identifier, flags, _, count, _, _ = _HEADER.unpack_from(answer)
    end, kept = len(question.head), 0
    while kept < count and (following := _end_of_record(answer, end)) <= question.room:
        end, kept = following, kept + 1
    flags |= _TRUNCATED if kept < count else 0
    return _HEADER.pack(identifier, flags, 1, kept, 0, 0) + answer[_HEADER.size : end]


def _end_of_record(message: bytes, at: int) -> int:
    while at < len(message) and 0 < message[at] < 0xC0:
        at += 1 + message[at]
    at += 2 if any(message[at : at + 1]) else 1
    return at + 10 + int.from_bytes(message[at + 8 : at + 10])
