"""System calls that Python has no function for. This is the only module that loads libc through ctypes.

It also stands in for the calls that a Python built against an old glibc lacks, as conda-forge's does.
"""

import ctypes
import os

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x20000, 0x10000000, 0x20000000, 0x40000000
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1

LIBC = ctypes.CDLL(None, use_errno=True)
# Calls through this handle keep the interpreter's lock, which a thread that gave it up may wait long to get back.
QUICK_LIBC = ctypes.PyDLL(None, use_errno=True)
QUICK_LIBC.syscall.restype = ctypes.c_long


def checked(result: int, subject: object = None) -> int:
    """Turn a negative result into an OSError, which names `subject` if there is one."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), *(() if subject is None else (str(subject),)))
    return result


def syscall(number: int, *arguments: int) -> int:
    """For calls that return at once."""
    return checked(QUICK_LIBC.syscall(*map(ctypes.c_long, (number, *arguments))))


def unshare(flags: int) -> None:
    checked(LIBC.unshare(flags))


def setns(descriptor: int, kind: int = 0) -> None:
    checked(LIBC.setns(descriptor, kind))


def prctl(option: int, value: int) -> None:
    checked(LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def fallocate(descriptor: int, size: int) -> None:
    """Fails where the filesystem cannot allocate, while os.posix_fallocate would write to every block."""
    checked(LIBC.fallocate(descriptor, 0, ctypes.c_long(0), ctypes.c_long(size)))


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return checked(LIBC.syscall(_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int, flags: int = 0) -> int:
    return os.pidfd_open(pid, flags) if hasattr(os, "pidfd_open") else syscall(_PIDFD_OPEN, pid, flags)
