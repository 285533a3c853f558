"""System calls that a Python built against an old glibc lacks, as conda-forge's does, whatever kernel it runs on."""

import os

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call(_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int, flags: int = 0) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid, flags)
    return _call(_PIDFD_OPEN, pid, flags)


def _call(number: int, *arguments: bytes | int) -> int:
    import ctypes

    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, *arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
