"""A downloaded layer, kept as several files so that the conversion can delete each as soon as it has read it.

The image's file then grows as fast as the download shrinks. Punching holes in one file would do the same, but NFS v3
and older Lustre cannot. Everything here blocks.
"""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hpk.base.frozen import frozen

_PER_IMAGE, _SMALLEST = 64, 2**20


def piece_size(image_size: int) -> int:
    return max(image_size // _PER_IMAGE, _SMALLEST)


@frozen
class Pieces:
    stem: Path
    size: int
    piece_size: int

    def gap(self) -> tuple[int, int] | None:
        """Where the first stretch that is missing starts and ends."""
        start = None
        for offset, missing in self._missing():
            if start is None and missing:
                start = min(offset + self.piece_size, self.size) - missing
            elif start is not None and not missing:
                return start, offset
        return None if start is None else (start, self.size)

    def held(self) -> int:
        return self.size - sum(missing for _, missing in self._missing())

    def has_digest(self, digest: str) -> bool:
        algorithm, _, expected = digest.partition(":")
        with Reader(self, consume=False) as reader:
            return hashlib.file_digest(reader, algorithm).hexdigest() == expected

    def delete(self) -> None:
        for offset in self.offsets():
            self.path(offset).unlink(missing_ok=True)

    def offsets(self) -> range:
        return range(0, self.size, self.piece_size)

    def path(self, offset: int) -> Path:
        return self.stem.with_name(f"{self.stem.name}_{offset}")

    def _missing(self) -> Iterator[tuple[int, int]]:
        for offset in self.offsets():
            try:
                length = self.path(offset).stat().st_size
            except FileNotFoundError:
                length = 0
            yield offset, max(min(self.piece_size, self.size - offset) - length, 0)


class Writer:
    """Writes at positions, and never appends, so two processes without a lock write the same bytes to one place."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._file: IO[bytes] | None = None
        self._offset = -1

    def write(self, position: int, data: bytes) -> None:
        while data:
            within = position % self._pieces.piece_size
            if not self._file or self._offset != position - within:
                self.close()
                self._offset = position - within
                self._pieces.path(self._offset).touch()
                self._file = self._pieces.path(self._offset).open("r+b", buffering=0)
            self._file.seek(within)
            count = self._file.write(data[: self._pieces.piece_size - within])
            position, data = position + count, data[count:]

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


class Reader(io.RawIOBase):
    def __init__(self, pieces: Pieces, *, consume: bool) -> None:
        self._pieces, self._consume = pieces, consume
        self._offsets = iter(pieces.offsets())
        self._file: io.FileIO | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._file and self._file.readinto(buffer)):
            if self._file:
                self._file.close()  # first, since NFS keeps a deleted file that is open
                if self._consume:
                    Path(str(self._file.name)).unlink(missing_ok=True)
                self._file = None
            if (offset := next(self._offsets, None)) is None:
                return 0
            self._file = io.FileIO(self._pieces.path(offset))
        return count

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()
