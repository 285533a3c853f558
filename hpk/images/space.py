"""Whether the store has room for an image. Everything here blocks."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

from hpk.base import libc
from hpk.base.units import format_size
from hpk.images.errors import PullError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class TooLittleRoomError(PullError):
    """Found before anything was written."""


def is_full(error: BaseException) -> bool:
    """Goes by the text, since a child process may have said it."""
    return any(text in str(error) for text in (*map(os.strerror, _NO_ROOM), "quota full"))


def check(folder: Path, size: int, *, thorough: bool) -> None:
    """Allocates `size` bytes and gives them back, which is the one way to ask about every kind of quota.

    Where the filesystem cannot allocate without writing, as on NFS v3, only a `thorough` check does the writing.
    """
    try:
        total, _, free = shutil.disk_usage(folder)
        if total and free < size:  # Some FUSE filesystems report no sizes at all.
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, only {format_size(free)} is free")
        with tempfile.TemporaryFile(dir=folder) as trial:
            if thorough:
                os.posix_fallocate(trial.fileno(), 0, size)
                os.fsync(trial.fileno())  # NFS reports a full quota only now
            else:
                libc.fallocate(trial.fileno(), size)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise TooLittleRoomError(
                f"it needs about {format_size(size)} more in the image store ({error.strerror}). "
                "Make room with `hpk image remove`, or set images.folder to a larger filesystem"
            ) from None
