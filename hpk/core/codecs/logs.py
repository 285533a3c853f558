"""The format of a container's log, and the options of `kubectl logs`.

A log is a row of entries, each a header line and then the container's bytes as they came:

    @o 1766634617123456789 00006 509df46e
    hello

The header has the kind, the time in nanoseconds, the length and a CRC. The CRC matters on NFS, where a reader
can see a file's new length before its new bytes.
"""

import re
import time
import zlib
from typing import NamedTuple

STDOUT, STDERR = b"o", b"e"
NEXT = b"n"  # the log goes on in the next file
END = b"x"  # the run is over, and this is all of its output
MAX_DATA = 64 << 10
HEADER_SIZE = 38
LONG_LINE = 16 << 10  # a longer line is written before its end has come

_HEADER = re.compile(rb"@([oenx]) (\d{19}) (\d{5}) ([0-9a-f]{8})\n")


class LogEntry(NamedTuple):
    kind: bytes
    time: int
    data: bytes = b""


def notice(text: str, nanoseconds: int) -> LogEntry:
    """A line of hpk's own."""
    return LogEntry(STDERR, nanoseconds, f"[hpk: {text}]\n".encode(errors="replace"))


def encode(entry: LogEntry) -> bytes:
    start = b"@%b %019d %05d " % (entry.kind, entry.time, len(entry.data))
    return b"%b%08x\n%b" % (start, zlib.crc32(entry.data, zlib.crc32(start)), entry.data)


def decode(data: bytes) -> tuple[list[LogEntry], int]:
    """The sound entries at the start of `data`, and how many bytes they take."""
    entries, position = [], 0
    while header := _HEADER.match(data, position):
        kind, nanoseconds, length, checksum = header.groups()
        end = header.end() + int(length)
        content = data[header.end() : end]
        if end > len(data) or zlib.crc32(content, zlib.crc32(data[position : header.start(4)])) != int(checksum, 16):
            break
        entries.append(LogEntry(kind, int(nanoseconds), content))
        position = end
    return entries, position


def next_header(data: bytes) -> int | None:
    """Where to go on when `data` starts with a damaged entry."""
    found = _HEADER.search(data, 1)
    return found.start() if found else None


class Lines:
    """Holds back the start of a line until its end comes, so that stdout and stderr do not mix within a line."""

    def __init__(self) -> None:
        self.held = b""

    def feed(self, data: bytes) -> bytes:
        """What is ready for the log. Empty `data` means that no more will come."""
        pending = self.held + data
        ready = pending.rfind(b"\n") + 1
        if not data or len(pending) - ready >= LONG_LINE:
            ready = len(pending)
        self.held = pending[ready:]
        return pending[:ready]


class View:
    """Turns entries into what `kubectl logs` prints."""

    def __init__(self, *, skip: int = 0, since: int = 0, timestamps: bool = False, limit: int | None = None) -> None:
        """`skip` is in lines, `since` in nanoseconds since the epoch, and `limit` in bytes."""
        self._skip, self._since, self._timestamps, self._room = skip, since, timestamps, limit
        self._in_line = False

    @property
    def full(self) -> bool:
        return self._room == 0

    def render(self, entries: list[LogEntry]) -> bytes:
        text = b"".join(map(self._render, entries))
        if self._room is not None:
            text = text[: self._room]
            self._room -= len(text)
        return text

    def _render(self, entry: LogEntry) -> bytes:
        data = entry.data
        if self._skip:
            *skipped, data = data.split(b"\n", self._skip)
            self._skip -= len(skipped)
        if self._skip or not data or entry.time < self._since:
            return b""
        if not self._timestamps:
            return data
        stamp = _stamp(entry.time)
        start = b"" if self._in_line else stamp
        self._in_line = not data.endswith(b"\n")
        return start + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]


def _stamp(nanoseconds: int) -> bytes:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return b"%b.%09dZ " % (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode(), fraction)
