"""Backup files, and the few that a cluster keeps of itself. Every function here blocks.

A file is gzip, whose checksum shows damage. It holds a line that names the format, a line of JSON, and each key and
value after their sizes. Keys that expire are left out: those are Events, and the API server's note of its own address.
"""

import contextlib
import gzip
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.core.upkeep import EtcdStatus
from hpk.etcd import store
from hpk.etcd.bolt import DamagedError, Pair
from hpk.state.layout import ClusterFolder

_FORMAT = b"hpk backup 1\n"
_SIZES = struct.Struct(">II")
_LARGEST = 64 << 20  # far more than etcd takes for one key


@frozen
class Header:
    cluster: str  # its id
    time: float
    revision: int


class Running(Protocol):
    """What is needed of hpk.etcd.client, which etcd's launcher would take long to import."""

    def status(self) -> EtcdStatus: ...

    def contents(self, revision: int) -> Iterable[Pair]: ...


def write(path: Path, header: Header, pairs: Iterable[Pair]) -> None:
    """The file is private, and appears complete or not at all."""
    draft = path.with_name(f".{os.urandom(4).hex()}.draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with gzip.GzipFile("", "wb", 2, file) as packed:
                packed.write(_FORMAT + records.dumps(header).strip() + b"\n")
                for key, value in pairs:
                    packed.write(_SIZES.pack(len(key), len(value)) + key + value)
                packed.write(_SIZES.pack(0, 0))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_header(path: Path) -> Header:
    """Raises HpkError if it is not a backup."""
    with _opened(path) as (header, _):
        return header


def read_pairs(path: Path) -> Iterator[Pair]:
    """Raises HpkError, at the latest after the last pair, if the file is damaged."""
    with _opened(path) as (_, file):
        while (sizes := _SIZES.unpack(file.read(_SIZES.size))) != (0, 0):
            if sum(sizes) > _LARGEST:
                raise zlib.error("a key is too large")
            yield file.read(sizes[0]), file.read(sizes[1])
        if file.read(1):  # This also makes gzip compare its checksum.
            raise zlib.error("there is more after its end")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Header, gzip.GzipFile]]:
    if not path.is_file():
        raise HpkError(f"there is no file {path}")
    with gzip.GzipFile(path) as file:
        try:
            start = b""
            with contextlib.suppress(gzip.BadGzipFile):
                start = file.readline(len(_FORMAT))
            if start != _FORMAT:
                raise HpkError(f"{path} is not a backup that this version of `hpk backup` makes")
            yield records.loads(Header, file.readline(4096)), file
        except (EOFError, struct.error) as error:
            raise HpkError(f"{path} is cut short") from error
        except (gzip.BadGzipFile, zlib.error, records.BadRecordError) as error:
            raise HpkError(f"{path} is damaged: {error}") from error


def kept(folder: ClusterFolder) -> list[Path]:
    """The backups in the state folder, newest first. A name begins with a serial number, as hosts' clocks differ."""
    paths = (path for path in folder.backups.glob("*.backup") if path.name.partition("-")[0].isdecimal())
    return sorted(paths, key=lambda path: (_serial(path), path.name), reverse=True)


def new_path(folder: ClusterFolder) -> Path:
    folder.backups.mkdir(mode=0o700, exist_ok=True)
    serial = max(map(_serial, kept(folder)), default=0) + 1
    return folder.backups / f"{serial:06}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.backup"


def prune(folder: ClusterFolder, count: int) -> None:
    """Keep the newest, and always one. Drafts that a killed process left go too."""
    for path in kept(folder)[max(count, 1) :]:
        path.unlink(missing_ok=True)
    for draft in folder.backups.glob(".*.draft"):
        with contextlib.suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - 3600:
                draft.unlink()


def from_running(etcd: Running, cluster: str, path: Path) -> None:
    revision = etcd.status().revision
    write(path, Header(cluster, time.time(), revision), etcd.contents(revision))


def from_stopped(folder: ClusterFolder, cluster: str, path: Path) -> None:
    """Raises DamagedError if etcd's files are damaged, or if an etcd writes to them meanwhile."""
    database = folder.etcd / store.DATABASE

    def unchanged(pairs: Iterable[Pair], since: int) -> Iterator[Pair]:
        yield from pairs
        if database.stat().st_mtime_ns != since:
            raise DamagedError("changed while it was read")

    modified = database.stat().st_mtime_ns
    with store.contents(folder.etcd) as (revision, pairs):
        write(path, Header(cluster, time.time(), revision), unchanged(pairs, modified))


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])
