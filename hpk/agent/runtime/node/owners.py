"""Gives the files of volumes their owners. In a pod with one user, everything is that user's already."""

import errno
import os
import stat
from pathlib import Path

from hpk.base.user_namespaces import has_many, mapped_ids


def check_mapped(kind: str, number: int) -> None:
    if number >= (count := mapped_ids(kind)):
        raise OSError(errno.ERANGE, f"{kind} {number} is beyond your sub{kind} range, which gives 0 to {count - 1}")


def give_to_group(folder: Path, group: int | None) -> None:
    """Apply an fsGroup to a new volume. What is made in it then inherits the group."""
    if group is None:
        return
    if has_many():
        check_mapped("gid", group)
        os.chown(folder, -1, group)
    folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_ISGID)


def give_to_user(file: Path, owner: int) -> None:
    """A user beyond the range is passed over here, since the start of its container says so."""
    if owner and has_many() and owner < mapped_ids("uid"):
        os.chown(file, owner, -1)


def open_claim(folder: Path) -> None:
    """Let every user of the pod write to a claim that no container has set up. Its parent keeps other people out."""
    if has_many() and (found := folder.stat()).st_uid == 0 and stat.S_IMODE(found.st_mode) == 0o700:
        folder.chmod(0o777)
