"""Mounts and namespaces."""

import ctypes
import os
from pathlib import Path

from hpk.base.libc import LIBC, checked, prctl

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC = 0x1, 0x2, 0x4, 0x8, 0x1000, 0x4000
MS_SAFE = MS_NOSUID | MS_NODEV | MS_NOEXEC
_MS_REMOUNT = 0x20
_MNT_DETACH = 2
_TMPFS, _RAMFS = 0x01021994, 0x858458F6
_PR_SET_CHILD_SUBREAPER = 36


def mount(source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), os.fsencode(options)
    checked(LIBC.mount(*arguments), target)


def mount_tmpfs(target: Path, mode: int, size: int | None = None) -> None:
    target.mkdir(exist_ok=True)
    mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, f"mode={mode:o}" + (f",size={size}" if size else ""))


def make_read_only(path: Path) -> None:
    mount(path, path, flags=MS_BIND)
    locked = os.statvfs(path).f_flag & MS_SAFE  # The ST_ flags have the same values.
    mount("", path, flags=MS_BIND | _MS_REMOUNT | MS_RDONLY | locked)


def is_in_memory(path: Path) -> bool:
    """Whether it is on a tmpfs or a ramfs, whose files count as their writer's memory."""
    found = (ctypes.c_long * 16)()  # A struct statfs begins with the filesystem's type.
    checked(LIBC.statfs(os.fsencode(path), found), path)
    return found[0] in (_TMPFS, _RAMFS)


def unmount(target: Path) -> None:
    checked(LIBC.umount2(os.fsencode(target), _MNT_DETACH), target)


def enter(namespace: str) -> None:
    descriptor = os.open(namespace, os.O_RDONLY)
    try:
        checked(LIBC.setns(descriptor, 0), namespace)
    finally:
        os.close(descriptor)


def adopt_orphans() -> None:
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
