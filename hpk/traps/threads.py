"""Reaches into another process's thread: its memory, its descriptors, and what /proc says of it."""

import ctypes
import errno
import os
import socket

from hpk.base.libc import LIBC, QUICK_LIBC, checked, pidfd_open

_PIDFD_GETFD = 438  # on every architecture
_PIDFD_THREAD = os.O_EXCL
_Vector = ctypes.c_size_t * 2


def status(thread: int, field: bytes) -> list[bytes]:
    """Return the words of one line of the thread's status."""
    with open(f"/proc/{thread}/status", "rb", buffering=0) as file:
        return file.readall().rpartition(b"\n%s:" % field)[2].partition(b"\n")[0].split()


def read_memory(thread: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    _transfer("process_vm_readv", thread, address, buffer)
    return buffer.raw


def write_memory(thread: int, address: int, data: bytes) -> None:
    _transfer("process_vm_writev", thread, address, ctypes.create_string_buffer(data, len(data)))


def _transfer(function: str, thread: int, address: int, buffer: "ctypes.Array[ctypes.c_char]") -> None:
    size, one = len(buffer), ctypes.c_long(1)
    ours, theirs = _Vector(ctypes.addressof(buffer), size), _Vector(address, size)
    if checked(getattr(LIBC, function)(thread, ours, one, theirs, one, ctypes.c_long(0))) != size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def copy_descriptor(thread: int, fd: int) -> int:
    """Return a descriptor of ours for the file that `thread` has open as `fd`."""
    try:
        handle = pidfd_open(thread, _PIDFD_THREAD)
    except OSError:  # Before Linux 6.9, only whole processes have a pidfd.
        handle = pidfd_open(int(status(thread, b"Tgid")[0]))
    try:
        return checked(LIBC.syscall(_PIDFD_GETFD, handle, fd, 0))
    finally:
        os.close(handle)


def copy_socket(thread: int, fd: int) -> socket.socket:
    copy = copy_descriptor(thread, fd)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def ptrace(request: int, thread: int, data: int = 0, *, address: int = 0) -> None:
    checked(QUICK_LIBC.ptrace(*map(ctypes.c_long, (request, thread, address, data))))
