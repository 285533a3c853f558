"""The log of one run of a container, as files named CONTAINER.ATTEMPT.NUMBER.log. Every call here blocks.

Nothing is renamed, since a reader on another node would see that late. Files are opened afresh for each write and
each read, since NFS promises no more than that what was closed is seen by the next open.
"""

import contextlib
import io
import os
import time
from collections import deque
from pathlib import Path

from hpk.core.codecs import logs
from hpk.core.codecs.logs import LogEntry
from hpk.state.files import fresh
from hpk.state.layout import PodFolder

_BLOCK = 256 << 10  # more than the largest entry


class LogFiles:
    def __init__(self, folder: PodFolder, container: str, attempt: int, kept: int) -> None:
        """`kept` is how many files rotation leaves."""
        self.folder, self.kept = folder.logs, kept
        self._prefix = f"{container}.{attempt}."

    def path(self, number: int) -> Path:
        return self.folder / f"{self._prefix}{number}.log"

    def numbers(self) -> list[int]:
        """Of the files that are there, oldest first."""
        try:
            names = [name for name in os.listdir(fresh(self.folder)) if name.startswith(self._prefix)]
        except FileNotFoundError:
            return []
        middles = [name.removeprefix(self._prefix).removesuffix(".log") for name in names]
        return sorted(int(middle) for middle in middles if middle.isdecimal())

    def extent(self) -> tuple[int, int]:
        """The newest file's number and length."""
        number = max(self.numbers(), default=0)
        try:
            with self.path(number).open("rb") as file:
                return number, file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return number, 0

    def ended(self) -> bool:
        """Whether the end marker is there."""
        for number in self.numbers()[-1:]:
            with contextlib.suppress(FileNotFoundError), self.path(number).open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - logs.HEADER_SIZE, 0))
                return [entry.kind for entry in logs.decode(file.read())[0]] == [logs.END]
        return False

    def remove(self) -> None:
        for number in self.numbers():
            self.path(number).unlink(missing_ok=True)


class LogWriter:
    """Begins a new file before one would pass `size` bytes."""

    def __init__(self, files: LogFiles, size: int) -> None:
        self._files, self._size = files, size
        self._number = self._offset = 0
        self._planned = 0  # the length that the last file in `_unwritten` will have
        self._unwritten: deque[bytearray] = deque([bytearray()])  # for this file, and for those that follow it

    @property
    def backlog(self) -> int:
        return sum(map(len, self._unwritten))

    def write(self, entries: list[LogEntry]) -> None:
        """Raises OSError. The entries are then kept, and the next call writes them first."""
        for entry in entries:
            self._queue(entry)
        while True:
            self._store(self._unwritten[0])
            if len(self._unwritten) == 1:
                return
            self._unwritten.popleft()
            self._number, self._offset = self._number + 1, 0

    def _queue(self, entry: LogEntry) -> None:
        data = entry.data
        while True:
            room = min(self._size - self._planned - 2 * logs.HEADER_SIZE, logs.MAX_DATA)
            cut = len(data) if len(data) <= room else data.rfind(b"\n", 0, max(room, 0)) + 1
            if not cut and (room == logs.MAX_DATA or not self._planned):
                cut = room  # a line that no entry or no file can hold
            if cut or not data:
                self._append(entry._replace(data=data[:cut]))
                if not (data := data[cut:]):
                    return
            else:
                self._append(LogEntry(logs.NEXT, entry.time))
                self._unwritten.append(bytearray())
                self._planned = 0

    def _append(self, entry: LogEntry) -> None:
        encoded = logs.encode(entry)
        self._unwritten[-1] += encoded
        self._planned += len(encoded)

    def _store(self, data: bytearray) -> None:
        if not data:
            return
        if not self._number and not self._offset:
            self._files.folder.mkdir(mode=0o700, exist_ok=True)
        # NFS reports a full disk only on close, so a failed write is repeated whole, at the same place.
        with open(os.open(self._files.path(self._number), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self._offset)
            file.write(data)
        if not self._offset and self._number >= self._files.kept:
            self._files.path(self._number - self._files.kept).unlink(missing_ok=True)
        self._offset += len(data)
        data.clear()


class LogReader:
    """Reads on from file to file. It waits at bytes that make no sense for up to `patience` seconds."""

    def __init__(self, files: LogFiles, number: int, patience: float) -> None:
        self.has_begun = self.ended = False
        self.number = number
        self._files, self._patience = files, patience
        self._file: io.FileIO | None = None
        self._offset = 0
        self._stuck_since: float | None = None

    @property
    def position(self) -> tuple[int, int]:
        return self.number, self._offset

    def read(self, *, last_try: bool = False) -> list[LogEntry]:
        """The next entries, with markers, or none for now. With `last_try`, damage is passed without waiting."""
        if self.ended:
            return []
        block = self._read_block()
        entries, length = logs.decode(block)
        if not entries:
            return self._step_over(block, last_try)
        self._offset, self._stuck_since = self._offset + length, None
        self.has_begun, self.ended = True, entries[-1].kind == logs.END
        if entries[-1].kind == logs.NEXT:
            self._move_to(self.number + 1)
        return entries

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _read_block(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):  # A removed file can still be read while it is open.
            again = io.FileIO(fresh(self._files.path(self.number)))
            self.close()
            self._file = again
        try:
            return os.pread(self._file.fileno(), _BLOCK, self._offset) if self._file else b""
        except OSError:  # another node has removed it
            self.close()
            return b""

    def _step_over(self, block: bytes, last_try: bool) -> list[LogEntry]:
        """Pass damage, a file that was cut short, or one that rotation has removed, unless it is best to wait."""
        skip = logs.next_header(block) or (_BLOCK - logs.HEADER_SIZE if len(block) == _BLOCK else 0)
        later = [] if skip else [number for number in self._files.numbers() if number > self.number]
        if later and later[-1] - self.number >= self._files.kept:
            self._move_to(later[0])
            return [LogEntry(logs.NEXT, 0)]
        if not (skip or later) or not (last_try or self._has_had_time(block[skip:] if skip else self._start(later[0]))):
            return []
        notice = logs.notice(f"output is missing here: {self._files.path(self.number)} is damaged", time.time_ns())
        if skip:
            self._offset += skip
        else:
            self._move_to(later[0])
        return [notice]

    def _has_had_time(self, beyond: bytes) -> bool:
        """Whether the missing bytes should be here by now, going by the age of those beyond them, or by our wait."""
        self._stuck_since = self._stuck_since or time.time()
        written = [entry.time / 1e9 for entry in logs.decode(beyond)[0][:1]]
        return time.time() - min([self._stuck_since, *written]) > self._patience

    def _start(self, number: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), self._files.path(number).open("rb") as file:
            return file.read(_BLOCK)
        return b""

    def _move_to(self, number: int) -> None:
        self.close()
        self.number, self._offset, self._stuck_since = number, 0, None


def find_tail(files: LogFiles, lines: int) -> tuple[int, int]:
    """Where the last `lines` lines begin: the number of a file, and how many lines of it to skip."""
    number, found, is_last = 0, 0, True
    for number in reversed(files.numbers()):
        newlines, last_byte = _count_lines(files, number)
        found += newlines
        if is_last and last_byte:
            found, is_last = found + (last_byte != b"\n"), False
        if found > lines:
            break
    return number, max(found - lines, 0)


def _count_lines(files: LogFiles, number: int) -> tuple[int, bytes]:
    newlines, last_byte = 0, b""
    with contextlib.closing(LogReader(files, number, 0)) as reader:
        while reader.number == number and (entries := reader.read(last_try=True)):
            text = b"".join(entry.data for entry in entries)
            newlines, last_byte = newlines + text.count(b"\n"), text[-1:] or last_byte
    return newlines, last_byte
