"""etcd's data folder: a database of every revision that is not yet compacted, and a log of the latest changes.

Functions here block, and raise DamagedError with a text that begins with the file's name.
"""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpk.etcd import bolt
from hpk.etcd.bolt import DamagedError, Pair

DATABASE, LOG = "member/snap/db", "member/wal"
# etcd can apply a change just before it logs it, so a kill may leave the database this far ahead of the log.
_LOG_LAG = 32
_REVISION = struct.Struct(">QcQ")  # the database's keys; a "t" follows if the revision is a deletion
_KEY, _CREATED, _MODIFIED, _VERSION, _VALUE, _LEASE = range(1, 7)  # the fields of the database's values
_LOG_ENTRY, _LOG_CHECKSUM = 2, 4  # kinds of record


def verify(data: Path) -> int:
    """Read all of the database and the newest file of the log, see that they belong together, and give the revision."""
    with _database(data) as buckets:
        revision = max((each for each, _ in _revisions(buckets)), default=b"")
        applied = int.from_bytes(dict(buckets[b"meta"]).get(b"consistent_index", b""))
    _verify_log(data, applied)
    return int.from_bytes(revision[:8])


def _verify_log(data: Path, applied: int) -> None:
    logs = sorted((data / LOG).glob("*.wal"))
    if not logs:
        if applied:  # Otherwise `create` has just made it.
            raise DamagedError(f"{LOG} is missing or empty")
        return
    try:
        logged = _last_index(logs[-1])
    except (ValueError, IndexError) as error:
        raise DamagedError(f"{LOG}/{logs[-1].name} is overwritten") from error
    if logged < applied - _LOG_LAG:
        raise DamagedError(f"{LOG} is cut short: it ends at change {logged} of {applied}")
    if not logs[0].name.startswith("0" * 16) and not any((data / DATABASE).parent.glob("*.snap")):
        raise DamagedError("member/snap lacks its .snap files")


def is_present(data: Path) -> bool:
    """As much of `verify` as is safe while etcd writes, perhaps on another host."""
    try:
        return (data / DATABASE).stat().st_size > 0
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextlib.contextmanager
def contents(data: Path) -> Iterator[tuple[int, Iterator[Pair]]]:
    """The revision of a stopped etcd, and its current keys but for those that expire."""
    with _database(data) as buckets:
        newest: dict[bytes, bytes] = {}  # It holds no values, since a first pass may meet gigabytes of them.
        revision = b""
        for revision, fields in _revisions(buckets):
            newest[_bytes(fields, _KEY)] = revision
    with _database(data) as buckets:
        wanted = {each for each in newest.values() if len(each) == _REVISION.size}
        live = (fields for each, fields in _revisions(buckets) if each in wanted and not fields.get(_LEASE))
        yield int.from_bytes(revision[:8]), ((_bytes(fields, _KEY), _bytes(fields, _VALUE)) for fields in live)


def create(data: Path, pairs: Iterable[Pair], revision: int) -> None:
    """Make a folder from which etcd starts with these keys, all newer than `revision`, and with no history."""
    last = revision + 1

    def revisions() -> Iterator[Pair]:
        nonlocal last
        for key, value in pairs:
            fields = {_KEY: key, _CREATED: last, _MODIFIED: last, _VERSION: 1, _VALUE: value}
            yield _REVISION.pack(last, b"_", 0), b"".join(map(_encode_field, fields.items()))
            last += 1

    def compaction() -> Iterator[Pair]:  # A watch from an earlier revision is then told to list again.
        yield b"finishedCompactRev", _REVISION.pack(last, b"_", 0)

    for folder in (data, data / "member", (data / DATABASE).parent):
        folder.mkdir(mode=0o700)
    with open(os.open(data / DATABASE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        bolt.write(file, {b"key": revisions(), b"meta": compaction()})
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _database(data: Path) -> Iterator[dict[bytes, Iterator[Pair]]]:
    try:
        with (data / DATABASE).open("rb") as file:
            buckets = bolt.Reader(file).buckets()
            if not {b"key", b"meta"} <= buckets.keys():
                raise DamagedError("holds no keys")
            yield buckets
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        if error.filename != str(data / DATABASE):
            raise
        raise DamagedError(f"{DATABASE} is missing") from error
    except DamagedError as error:
        raise DamagedError(f"{DATABASE} {error}") from error


def _revisions(buckets: dict[bytes, Iterator[Pair]]) -> Iterator[tuple[bytes, dict[int, int | bytes]]]:
    before = b""
    for revision, value in buckets[b"key"]:
        try:
            fields = _decode(value)
        except (ValueError, IndexError):
            fields = {}
        if revision <= before or revision[8:9] != b"_" or not _bytes(fields, _KEY):
            raise DamagedError("has an overwritten key")
        yield revision, fields
        before = revision


def _last_index(log: Path) -> int:
    """Each record follows a word with its size and padding. A crash may have torn the last, which etcd then drops."""
    last = int(log.stem.partition("-")[2], 16) - 1
    with log.open("rb") as file:
        size, frames = os.fstat(file.fileno()).st_size, []
        while word := int.from_bytes(file.read(8), "little"):
            length, start = word % (1 << 56), file.tell()
            if start + length > size:
                break
            frames.append((start, length))
            file.seek(start + length + (word >> 56 & 7))
        if not frames or _decode(os.pread(file.fileno(), frames[0][1], frames[0][0])).get(1) != _LOG_CHECKSUM:
            raise ValueError("no header")
        for start, length in reversed(frames):
            with contextlib.suppress(ValueError, IndexError):
                record = _decode(os.pread(file.fileno(), length, start))
                if record.get(1) == _LOG_ENTRY:
                    return int(_decode(_bytes(record, 3)).get(3, 0))
    return last


def _decode(data: bytes) -> dict[int, int | bytes]:
    """A protobuf message of integers and strings, by the fields' numbers. Raises ValueError or IndexError."""
    fields: dict[int, int | bytes] = {}
    at = 0
    while at < len(data):
        tag, number, shift = data[at], 0, 0
        while True:
            at += 1
            number |= (data[at] & 127) << shift
            shift += 7
            if data[at] < 128 or shift > 70:
                break
        at += 1
        if tag & 7 == 0 and tag and shift <= 70:
            fields[tag >> 3] = number
        elif tag & 7 == 2 and at + number <= len(data):
            fields[tag >> 3] = data[at : at + number]
            at += number
        else:
            raise ValueError("not a message")
    return fields


def _bytes(fields: dict[int, int | bytes], number: int) -> bytes:
    value = fields.get(number)
    return value if isinstance(value, bytes) else b""


def _encode_field(field: tuple[int, object]) -> bytes:
    number, value = field
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    assert isinstance(value, int)
    return _varint(number << 3) + _varint(value)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
