"""A system call that the filter has trapped, and the ways to answer it."""

import contextlib
import errno
import fcntl
import os
import socket
import struct

from hpk.traps import numbers, threads

_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTICE, _RESPONSE, _NEW_FD = struct.Struct("QIIIIQ6Q"), struct.Struct("QqiI"), struct.Struct("QIIII")
_AT_NUMBER, _AS_RESULT = 1, 2


def wake_on_same_cpu(notifier: int) -> None:
    with contextlib.suppress(OSError):  # This needs Linux 6.6.
        fcntl.ioctl(notifier, _SET_FLAGS, 1)


def respond(notifier: int, call_id: int, error: int, flags: int = 0) -> bool:
    """`error` is 0 or negative. Return False if the thread no longer waits."""
    try:
        fcntl.ioctl(notifier, _SEND, _RESPONSE.pack(call_id, 0, error, flags))
    except FileNotFoundError:
        return False
    return True


class TrappedCall:
    def __init__(self, notifier: int) -> None:
        """Take the next call, whose thread waits until it is answered. Raises OSError if a signal has withdrawn it."""
        self._notifier = notifier
        notice = _NOTICE.unpack(fcntl.ioctl(notifier, _RECEIVE, bytes(_NOTICE.size)))
        self.id, self.thread = notice[:2]
        self.name = numbers.machine().name_of(notice[4], notice[3])
        self.arguments: tuple[int, ...] = notice[6:]
        self.answered = False

    def unwrap(self) -> None:
        if self.name == "socketcall":
            self.name = numbers.SOCKETCALLS[self.integer(0)]
            self.arguments = struct.unpack("4I", self.read(self.arguments[1], 16))

    def integer(self, index: int) -> int:
        """Read an argument of type int, for which the upper half of the register means nothing."""
        return ((self.arguments[index] & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000

    def socket(self) -> socket.socket:
        """Return our own copy of the socket that the first argument names."""
        return threads.copy_socket(self.thread, self.integer(0))

    def read(self, address: int, size: int) -> bytes:
        return threads.read_memory(self.thread, address, size)

    def write_address(self, address: bytes) -> None:
        """Fill in the second and third arguments: a buffer, and a pointer to its length."""
        (room,) = struct.unpack("i", self.read(self.arguments[2], 4))
        if room < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.check_waiting()  # If the thread has gone, its id may belong to another by now.
        threads.write_memory(self.thread, self.arguments[1], address[:room])
        if room != len(address):
            threads.write_memory(self.thread, self.arguments[2], struct.pack("i", len(address)))

    def check_waiting(self) -> None:
        fcntl.ioctl(self._notifier, _IS_VALID, struct.pack("Q", self.id))

    def has_signal(self) -> bool:
        """Say whether the thread has a signal to handle. The kernel then moves it to an uninterruptible sleep.

        The masks of pending signals cannot tell this, since any thread might take a signal sent to the process.
        """
        with open(f"/proc/{self.thread}/task/{self.thread}/stat", "rb", buffering=0) as stat:
            return stat.read(128).rpartition(b") ")[2].startswith(b"D")

    def proceed(self) -> None:
        """Let the kernel carry out the call, as if there were no filter."""
        self._respond(0, 1)

    def finish(self, error: int = 0) -> bool:
        """Make the call return 0, or fail with `error`. Return False if the thread no longer waits."""
        return self._respond(-error, 0)

    def replace_descriptor(self, fd: int, ours: int, flags: int) -> None:
        fcntl.ioctl(self._notifier, _ADD_FD, bytearray(_NEW_FD.pack(self.id, _AT_NUMBER, ours, fd, flags)))

    def return_descriptor(self, ours: int, flags: int) -> None:
        fcntl.ioctl(self._notifier, _ADD_FD, bytearray(_NEW_FD.pack(self.id, _AS_RESULT, ours, 0, flags)))
        self.answered = True

    def _respond(self, error: int, flags: int) -> bool:
        self.answered = True
        return respond(self._notifier, self.id, error, flags)
