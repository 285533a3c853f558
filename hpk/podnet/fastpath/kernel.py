"""The calls on sockets and descriptors that the fast path needs and Python lacks."""

import ctypes
import errno
import os
import socket
import struct

from hpk.base.libc import QUICK_LIBC, checked, syscall
from hpk.traps.numbers import machine

CLOSE_RANGE = 436  # on every architecture
SO_BINDTOIFINDEX, SO_BUF_LOCK = 62, 72


def is_watched(thread: int, epoll: int, fd: int) -> bool:
    """Say whether that thread's `epoll` may hold `fd`. This is much cheaper than reading the whole set."""
    slot = (ctypes.c_uint32 * 3)(epoll, fd, 0)
    try:
        syscall(machine().kcmp, thread, thread, 7, fd, ctypes.addressof(slot))  # KCMP_EPOLL_TFD
    except OSError as error:
        return error.errno != errno.ENOENT
    return True


def watch(epoll: int, fd: int, events: int, data: int) -> None:
    event = struct.pack("=IQ" if os.uname().machine == "x86_64" else "IQ", events, data)  # Only x86-64 packs it.
    checked(QUICK_LIBC.epoll_ctl(epoll, 1, fd, event))


def unshare_descriptors() -> None:
    checked(QUICK_LIBC.unshare(0x400))  # CLONE_FILES


def close_descriptors() -> None:
    syscall(CLOSE_RANGE, 0, 2**31 - 1, 0)


def listen(sock: socket.socket, backlog: int) -> None:
    """Unlike socket.listen, this takes a negative backlog for the largest."""
    checked(QUICK_LIBC.listen(sock.fileno(), backlog))


def disconnect(sock: socket.socket) -> None:
    """Reset a TCP socket's connection, so that it can make another."""
    checked(QUICK_LIBC.connect(sock.fileno(), bytes(16), 16))
