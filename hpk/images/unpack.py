"""Reading tar streams that may be compressed, damaged or hostile, without writing any of their files."""

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

import zstandard

from hpk.images.errors import PullError

CHUNK = 2**20
DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstandard.ZstdError)


class Slice(io.RawIOBase):
    """`size` bytes of a file, from `offset` on."""

    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        file.seek(offset)
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        self._left -= len(data)
        buffer[: len(data)] = data
        return len(data)


def decompressed(source: "io.BufferedReader[Any]") -> IO[bytes]:
    """The content tells the format, since media types and names are often wrong. A plain `source` is returned."""
    start = source.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=source))
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return io.BufferedReader(cast(Any, zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)))
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(source)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(source)
    return source


def too_large() -> PullError:
    return PullError("it is larger than images.max_size allows")


class TarStream:
    """One pass over a tar stream, in bounded memory, that counts and hashes what it reads."""

    def __init__(self, source: IO[bytes], limit: int, algorithm: str | None = None, *, skip: bool = False) -> None:
        """With `skip`, it seeks past the files' content instead of reading it."""
        self._source, self._limit, self._skip = source, limit, skip
        self._hash = hashlib.new(algorithm) if algorithm else None
        self._position = 0
        self._last = b""
        self._archive: tarfile.TarFile

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        with _as_damage():
            try:
                self._archive = tarfile.TarFile(fileobj=cast(Any, self), encoding="utf-8")
            except tarfile.ReadError:
                if self._position == 0:  # some builders write a layer of no bytes at all
                    return
                raise
            while member := self._archive.next():
                cast(Any, self._archive).members.clear()
                yield member
                if self._ends_within_padding(member):
                    return
            # tarfile takes a damaged header for the end of the archive.
            if self._last.strip(b"\0") and len(self._last) > 1:
                raise tarfile.ReadError("a header is damaged")

    def _ends_within_padding(self, member: tarfile.TarInfo) -> bool:
        """umoci ends a layer with its last file's last byte. Container runtimes accept that, and tarfile does not."""
        if self._skip or self._position == self._archive.offset:
            return False
        self.seek(self._archive.offset)
        self._last = b""
        return member.offset_data + member.size <= self._position < self._archive.offset

    def content(self, member: tarfile.TarInfo) -> IO[bytes]:
        return cast(IO[bytes], self._archive.extractfile(member) if member.issparse() else self)

    def digest(self) -> str:
        """The digest of the whole stream, with whatever follows the last entry."""
        assert self._hash
        while self.read(CHUNK):
            pass
        return f"{self._hash.name}:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK:  # tarfile reads an extended header in one call, whatever size it claims
            raise tarfile.ReadError("a header is too large")
        self._last = data = self._source.read(size)
        self._position += len(data)
        if self._position > self._limit:
            raise too_large()
        if self._hash:
            self._hash.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("an entry has a negative size")
        if position > self._limit:
            raise too_large()
        if self._skip:
            self._position = self._source.seek(position)
        while self._position < position and self.read(min(CHUNK, position - self._position)):
            pass

    def seekable(self) -> bool:
        return True


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """tarfile raises these errors, and not its own, on malformed extended headers."""
    try:
        yield
    except (ValueError, IndexError, RecursionError) as error:
        raise tarfile.ReadError(f"a header is damaged: {error}") from error
