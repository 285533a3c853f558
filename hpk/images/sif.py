"""The Singularity Image Format: a header, a table of descriptors, and the objects that they point to."""

import os
import struct
import time
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.images.errors import PullError

SQUASHFS_OFFSET = 32768  # in the files that hpk writes

_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?3I7q128s384s")
_PARTITION = struct.Struct("<ii3s")
_LAUNCH, _MAGIC = b"#!/usr/bin/env run-singularity\n", b"SIF_MAGIC\0"
_TABLE_OFFSET, _TABLE_LENGTH = 4096, 48
_PARTITION_OBJECT, _JSON_OBJECT = 0x4004, 0x4006
_SQUASHFS, _PRIMARY_SYSTEM, _FIRST_GROUP = 1, 2, 0xF0000001
_CONFIG_NAME = b"oci-config.json"
_MAX_METADATA = 8 * 2**20
_ARCHITECTURES = {
    "386": b"01", "amd64": b"02", "arm": b"03", "arm64": b"04", "ppc64": b"05", "ppc64le": b"06", "s390x": b"11",
    "riscv64": b"12",
}  # fmt: skip


@frozen
class Sif:
    offset: int  # of the root squashfs
    architecture: str
    config: bytes | None  # the "config" object of the OCI configuration


def is_sif(start: bytes) -> bool:
    return start[32:42] == _MAGIC


def finish(path: Path, config: bytes, architecture: str) -> None:
    """Make a SIF file of one that holds a squashfs at SQUASHFS_OFFSET, and flush it to the disk."""
    code, now = _ARCHITECTURES.get(architecture, b"00"), int(time.time())
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        file.write(config)
        partition = _PARTITION.pack(_SQUASHFS, _PRIMARY_SYSTEM, code)
        objects = [
            (_PARTITION_OBJECT, SQUASHFS_OFFSET, end - SQUASHFS_OFFSET, b"", partition),
            (_JSON_OBJECT, end, len(config), _CONFIG_NAME, b""),
        ]
        table = b"".join(
            _DESCRIPTOR.pack(kind, True, number, _FIRST_GROUP, 0, offset, size, size, now, now, 0, 0, name, extra)
            for number, (kind, offset, size, name, extra) in enumerate(objects, 1)
        ).ljust(_TABLE_LENGTH * _DESCRIPTOR.size, b"\0")
        counts = (_TABLE_LENGTH - len(objects), _TABLE_LENGTH)
        spans = (_TABLE_OFFSET, len(table), SQUASHFS_OFFSET, end + len(config) - SQUASHFS_OFFSET)
        header = _HEADER.pack(_LAUNCH, _MAGIC, b"01", code, os.urandom(16), now, now, *counts, *spans)
        file.seek(0)
        file.write(header.ljust(_TABLE_OFFSET, b"\0") + table)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> Sif:
    # Without O_NONBLOCK, a path that names a FIFO would hang the caller.
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return _read(file)
    except (ValueError, OverflowError, struct.error, OSError) as error:
        raise PullError(f"{path} is not a SIF file that hpk can run: {error}") from None
    finally:
        os.close(file)


def _read(file: int) -> Sif:
    header, length = os.pread(file, _HEADER.size, 0), os.fstat(file).st_size
    if not is_sif(header):
        raise ValueError("it has no SIF header")
    *_, table_offset, table_size, _, _ = _HEADER.unpack(header)
    root, config = None, None
    table = os.pread(file, min(table_size, _MAX_METADATA), table_offset)
    for kind, used, _, _, _, offset, size, *_, name, extra in _DESCRIPTOR.iter_unpack(table):
        if not used:
            continue
        if offset + size > length:
            raise ValueError("it is cut short")
        filesystem, role, code = _PARTITION.unpack_from(extra)
        if kind == _PARTITION_OBJECT and (filesystem, role) == (_SQUASHFS, _PRIMARY_SYSTEM):
            root = offset, next((name for name, known in _ARCHITECTURES.items() if known == code[:2]), "")
        elif kind == _JSON_OBJECT and name.rstrip(b"\0") == _CONFIG_NAME:
            config = os.pread(file, min(size, _MAX_METADATA), offset)
    if root is None or os.pread(file, 4, root[0]) != b"hsqs":
        raise ValueError("its root is not a plain squashfs (encrypted, ext3 and OCI-SIF images are not supported)")
    return Sif(*root, config)
