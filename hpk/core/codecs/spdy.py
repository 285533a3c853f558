"""The part of SPDY/3.1 that Kubernetes uses. Bytes in, frames out; no socket and no clock.

Kubernetes' own SPDY library ignores flow-control windows, so this one does too: TCP gives the back-pressure.
"""

import struct
import zlib
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.core.codecs.channels import ProtocolError

MAX_CONTROL = 16 << 10  # for a control frame, and for its headers once inflated
REFUSED_STREAM, CANCEL = 3, 5

_SYN_STREAM, _SYN_REPLY, _RST_STREAM, _PING, _GOAWAY, _HEADERS = 1, 2, 3, 6, 7, 8
_CONTROL, _VERSION, _FIN, _ID = 1 << 31, 3, 1, (1 << 31) - 1
_TWO_WORDS = struct.Struct("!II")


def _counted(text: bytes) -> bytes:
    return len(text).to_bytes(4) + text


# The protocol fixes this dictionary for the compression of headers.
_WORDS = (
    b"options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,accept-ranges,age,"
    b"allow,authorization,cache-control,connection,content-base,content-encoding,content-language,content-length,"
    b"content-location,content-md5,content-range,content-type,date,etag,expect,expires,from,host,if-match,"
    b"if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,pragma,"
    b"proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,transfer-encoding,upgrade,"
    b"user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,HTTP/1.1,url,public,set-cookie,"
    b"keep-alive,origin"
)
DICTIONARY = b"".join(map(_counted, _WORDS.split(b","))) + (
    b"100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505"
    b"203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized"
    b"403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service Unavailable"
    b"Jan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMT"
    b"chunked,text/html,image/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,"
    b"text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


@frozen
class Open:
    stream: int
    headers: dict[str, str] = field(default_factory=dict)


@frozen
class Accept:
    stream: int


@frozen
class Data:
    """Empty data ends the sender's half of the stream."""

    stream: int
    data: bytes


@frozen
class Reset:
    stream: int
    status: int = CANCEL


@frozen
class Ping:
    number: int


@frozen
class GoAway:
    status: int = 0


Frame = Open | Accept | Data | Reset | Ping | GoAway


class Encoder:
    """Headers are compressed as one stream, so frames must be sent in the order in which they were encoded."""

    def __init__(self) -> None:
        self._deflate = zlib.compressobj(1, memLevel=1, zdict=DICTIONARY)

    def encode(self, frame: Frame) -> bytes:
        match frame:
            case Data(stream, data):
                return _TWO_WORDS.pack(stream, len(data) or _FIN << 24) + data
            case Open(stream, headers):
                return _control(_SYN_STREAM, struct.pack("!IIH", stream, 0, 0) + self._headers(headers))
            case Accept(stream):
                return _control(_SYN_REPLY, stream.to_bytes(4) + self._headers({}))
            case Reset(stream, status):
                return _control(_RST_STREAM, _TWO_WORDS.pack(stream, status))
            case Ping(number):
                return _control(_PING, number.to_bytes(4))
            case GoAway(status):
                return _control(_GOAWAY, _TWO_WORDS.pack(0, status))

    def _headers(self, headers: dict[str, str]) -> bytes:
        block = b"".join(_counted(text.encode()) for pair in headers.items() for text in pair)
        return self._deflate.compress(len(headers).to_bytes(4) + block) + self._deflate.flush(zlib.Z_SYNC_FLUSH)


def _control(kind: int, body: bytes) -> bytes:
    return _TWO_WORDS.pack(_CONTROL | _VERSION << 16 | kind, len(body)) + body


class Decoder:
    """Hands out a data frame in pieces as it arrives, so it never holds more than one control frame."""

    def __init__(self) -> None:
        self._inflate = zlib.decompressobj(zdict=DICTIONARY)
        self._pending = b""

    def feed(self, data: bytes) -> list[Frame]:
        """Raises ProtocolError, after which the connection is of no more use."""
        buffer, position = self._pending + data, 0
        frames: list[Frame] = []
        while len(buffer) - position >= _TWO_WORDS.size:
            first, second = _TWO_WORDS.unpack_from(buffer, position)
            flags, length = divmod(second, 1 << 24)
            start = position + _TWO_WORDS.size
            body = buffer[start : start + length]
            if first & _CONTROL:
                _check_control(first, length)
                if len(body) < length:
                    break
                frames += self._control(first & 0xFFFF, flags, body)
            else:
                if body:
                    frames.append(Data(first, body))
                if len(body) < length:  # Treat the rest as a shorter frame of the same stream.
                    self._pending = _TWO_WORDS.pack(first, second - len(body))
                    return frames
                if flags & _FIN:
                    frames.append(Data(first, b""))
            position = start + length
        self._pending = buffer[position:]
        return frames

    def _control(self, kind: int, flags: int, body: bytes) -> list[Frame]:
        least = {_SYN_STREAM: 10, _SYN_REPLY: 4, _RST_STREAM: 8, _PING: 4, _GOAWAY: 8, _HEADERS: 4}.get(kind, 0)
        if len(body) < least:
            raise ProtocolError(f"a SPDY control frame of type {kind} is cut short")
        first, second = int.from_bytes(body[:4]), int.from_bytes(body[4:8])
        stream = first & _ID
        end: list[Frame] = [Data(stream, b"")] if flags & _FIN else []
        if kind == _SYN_STREAM:
            return [Open(stream, self._headers(body[10:])), *end]
        if kind in (_SYN_REPLY, _HEADERS):
            self._headers(body[4:])  # These are unused, but the compression of later headers builds on them.
            return [Accept(stream), *end] if kind == _SYN_REPLY else end
        plain: dict[int, Frame] = {_RST_STREAM: Reset(stream, second), _PING: Ping(first), _GOAWAY: GoAway(second)}
        return [plain[kind]] if kind in plain else []

    def _headers(self, compressed: bytes) -> dict[str, str]:
        try:
            block = self._inflate.decompress(compressed, MAX_CONTROL)
        except zlib.error as error:
            raise ProtocolError(f"SPDY headers cannot be inflated: {error}") from error
        if len(block) == MAX_CONTROL or self._inflate.eof:
            raise ProtocolError(f"SPDY headers are over the limit of {MAX_CONTROL} bytes, or end their stream")
        texts, position = [], 4
        while position < len(block):
            start = position + 4
            position = start + int.from_bytes(block[position:start])
            texts.append(block[start:position].decode(errors="replace"))
        if position != len(block) or len(texts) != 2 * int.from_bytes(block[:4]):
            raise ProtocolError("SPDY headers are malformed")
        return {name.lower(): value for name, value in zip(texts[::2], texts[1::2], strict=True)}


def _check_control(first: int, length: int) -> None:
    if (version := first >> 16 & 0x7FFF) != _VERSION:
        raise ProtocolError(f"SPDY version {version} is not supported")
    if length > MAX_CONTROL:
        raise ProtocolError(f"a SPDY control frame of {length} bytes is over the limit of {MAX_CONTROL}")
