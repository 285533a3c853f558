"""The two forms of a converted image: one in which root owns every file, and one with the owners that its layers give.

A pod with one user needs the first, since it could not change a file of any other, and squashfuse cannot show files as
root's. The forms differ only in the squashfs's short table of ids. So the stored file has zeros there, and keeps the
true table at its end. The second form is a copy, made when a pod with many users first needs it.
"""

import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hpk.images.sif import SQUASHFS_OFFSET

PACKER_FLAGS = ("-noId", "-root-uid", "0", "-root-gid", "0")  # The table must not be compressed.
_SUPERBLOCK = struct.Struct("<26xH20xQ")  # how many ids there are, and where the list of their blocks is
_TRAILER, _MAGIC = struct.Struct("<I12s"), b"hpk-owners-1"
_BLOCK, _BLOCK_HEADER = 8192, 2


def set_aside(path: Path) -> None:
    """Turn a new SIF file into the first form."""
    with path.open("r+b") as file:
        table = b""
        for place, size in _blocks(file):
            table += os.pread(file.fileno(), size, place)
            os.pwrite(file.fileno(), bytes(size), place)
        file.seek(0, os.SEEK_END)
        file.write(table + _TRAILER.pack(len(table), _MAGIC))
        file.flush()
        os.fsync(file.fileno())


def true_table(path: Path) -> bytes | None:
    """None for a file that an earlier release, or another program, has made."""
    with path.open("rb") as file:
        end = file.seek(-_TRAILER.size, os.SEEK_END)
        size, magic = _TRAILER.unpack(file.read())
        return os.pread(file.fileno(), size, end - size) if magic == _MAGIC and size < end else None


def copy_with(table: bytes, path: Path, target: Path) -> None:
    """Write the second form."""
    shutil.copy(path, target)
    with target.open("r+b") as file:
        for place, size in _blocks(file):
            os.pwrite(file.fileno(), table[:size], place)
            table = table[size:]
        os.fsync(file.fileno())


def _blocks(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the place in the file and the size of each piece of the table."""
    count, listed = _SUPERBLOCK.unpack(os.pread(file.fileno(), _SUPERBLOCK.size, SQUASHFS_OFFSET))
    for index, done in enumerate(range(0, 4 * count, _BLOCK)):
        (start,) = struct.unpack("<Q", os.pread(file.fileno(), 8, SQUASHFS_OFFSET + listed + 8 * index))
        yield SQUASHFS_OFFSET + start + _BLOCK_HEADER, min(_BLOCK, 4 * count - done)
