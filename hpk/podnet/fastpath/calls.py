"""A system call that the filter has trapped, and how to put another socket in the place of the one that it names."""

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct

from hpk.podnet.fastpath import kernel
from hpk.podnet.namespace import Resident

_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTICE, _RESPONSE, _NEW_FD = struct.Struct("QIIIIQ6Q"), struct.Struct("QqiI"), struct.Struct("QIIII")
_AT_NUMBER, _AS_RESULT = 1, 2
_TABLES = kernel.machine().trapped

MOST_DESCRIPTORS = 4096  # Each connection inspects all of its process's descriptors, so their number is limited.


def wake_on_same_cpu(notifier: int) -> None:
    with contextlib.suppress(OSError):  # This needs Linux 6.6.
        fcntl.ioctl(notifier, _SET_FLAGS, 1)


class TrappedCall:
    def __init__(self, notifier: int) -> None:
        """Take the next call, whose thread waits until it is answered. Raises OSError if a signal has withdrawn it."""
        self._notifier = notifier
        notice = _NOTICE.unpack(fcntl.ioctl(notifier, _RECEIVE, bytes(_NOTICE.size)))
        self._id, self.thread = notice[:2]
        self.name = _TABLES[notice[4]][notice[3] & ~kernel.X32_BIT]
        self.arguments: tuple[int, ...] = notice[6:]
        self.answered = False

    def unwrap(self) -> None:
        if self.name == "socketcall":
            self.name = kernel.SOCKETCALLS[self.integer(0)]
            self.arguments = struct.unpack("4I", self.read(self.arguments[1], 16))

    def integer(self, index: int) -> int:
        """Read an argument of type int, for which the upper half of the register means nothing."""
        return ((self.arguments[index] & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000

    def socket(self) -> socket.socket:
        """Return our own copy of the socket that the first argument names."""
        return kernel.copy_socket(self.thread, self.integer(0))

    def read(self, address: int, size: int) -> bytes:
        return kernel.read_memory(self.thread, address, size)

    def write_address(self, address: bytes) -> None:
        """Fill in the second and third arguments: a buffer, and a pointer to its length."""
        (room,) = struct.unpack("i", self.read(self.arguments[2], 4))
        if room < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.check_waiting()  # If the thread has gone, its id may belong to another by now.
        kernel.write_memory(self.thread, self.arguments[1], address[:room])
        if room != len(address):
            kernel.write_memory(self.thread, self.arguments[2], struct.pack("i", len(address)))

    def check_waiting(self) -> None:
        fcntl.ioctl(self._notifier, _IS_VALID, struct.pack("Q", self._id))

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
        fcntl.ioctl(self._notifier, _ADD_FD, bytearray(_NEW_FD.pack(self._id, _AT_NUMBER, ours, fd, flags)))

    def return_descriptor(self, ours: int, flags: int) -> None:
        fcntl.ioctl(self._notifier, _ADD_FD, bytearray(_NEW_FD.pack(self._id, _AS_RESULT, ours, 0, flags)))
        self.answered = True

    def _respond(self, error: int, flags: int) -> bool:
        self.answered = True
        try:
            fcntl.ioctl(self._notifier, _SEND, _RESPONSE.pack(self._id, 0, error, flags))
        except FileNotFoundError:
            return False
        return True


class Descriptor:
    """The descriptor that a trapped call names. It takes over `original`, our copy of it."""

    def __init__(self, call: TrappedCall, original: socket.socket) -> None:
        self._call, self._original = call, original
        self._thread, self._fd = call.thread, call.integer(0)
        self._inode = os.fstat(original.fileno()).st_ino
        self._link = f"socket:[{self._inode}]"
        self._watches: list[tuple[int, int, int]] = []  # an epoll descriptor of the program's, events, data
        self._close_on_exec = 0
        self.status = fcntl.fcntl(original, fcntl.F_GETFL)

    def survey(self) -> bool:
        """Find the epoll sets that hold the socket. Return False if it may have a second descriptor."""
        folder = os.open(f"/proc/{self._thread}/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = os.listdir(folder)
            if len(names) > MOST_DESCRIPTORS:
                return False
            links = [(int(name), _read_link(name, folder)) for name in names]
        finally:
            os.close(folder)
        if [fd for fd, link in links if link == self._link] != [self._fd]:
            return False
        for fd, link in links:
            if link == "anon_inode:[eventpoll]" and kernel.is_watched(self._thread, fd, self._fd):
                self._watches += self._entries(fd)
        self._close_on_exec = int(self._info(self._fd).split()[3], 8) & os.O_CLOEXEC
        return not self._watches or self._fd < os.sysconf("SC_OPEN_MAX")

    def replace(self, sock: socket.socket) -> bool:
        """Put `sock` in its place. If another process shares the old socket, undo that and return False."""
        fcntl.fcntl(sock, fcntl.F_SETFL, self.status)
        if os.readlink(f"/proc/{self._thread}/fd/{self._fd}") != self._link:  # Another thread has closed it.
            return False
        with select.epoll() as probe, contextlib.ExitStack() as stack:
            try:  # The thread comes first, since the swap cannot be left half done.
                helper = stack.enter_context(contextlib.closing(Resident())) if self._watches else None
            except BlockingIOError:
                return False
            probe.register(self._original, select.EPOLLOUT)  # This fires for as long as anyone holds the socket.
            self._call.replace_descriptor(self._fd, sock.fileno(), self._close_on_exec)
            self._original.close()
            if probe.poll(0, 1) and self._restore():
                return False
            if helper:
                helper.run(lambda: self._watch_again(sock.fileno()))
        return True

    def _info(self, fd: int) -> bytes:
        with open(f"/proc/{self._thread}/fdinfo/{fd}", "rb", buffering=0) as info:
            return info.readall()

    def _entries(self, epoll: int) -> list[tuple[int, int, int]]:
        rows = (line.split() for line in self._info(epoll).splitlines() if line.startswith(b"tfd:"))
        mark = b"ino:%x" % self._inode
        return [(epoll, int(row[3], 16), int(row[5], 16)) for row in rows if int(row[1]) == self._fd and mark in row]

    def _restore(self) -> bool:
        for process in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                for name in os.listdir(f"/proc/{process}/fd"):
                    if _read_link(f"/proc/{process}/fd/{name}") == self._link:
                        with kernel.copy_socket(int(process), int(name)) as original:
                            if os.fstat(original.fileno()).st_ino == self._inode:
                                self._call.replace_descriptor(self._fd, original.fileno(), self._close_on_exec)
                                return True
        return False  # The other holder was a child that has since called exec.

    def _watch_again(self, ours: int) -> None:
        """An epoll entry is known by its descriptor's number, so this thread takes a table in which to use it."""
        kernel.unshare_descriptors()
        try:
            os.dup2(ours, self._fd)
            for epoll, events, data in self._watches:
                with contextlib.suppress(FileExistsError):  # The program has two descriptors for one set.
                    kernel.watch(kernel.copy_descriptor(self._thread, epoll), self._fd, events, data)
        finally:
            kernel.close_descriptors()  # The kernel would close them only some time after the thread is joined.


def _read_link(name: str, folder: int | None = None) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except FileNotFoundError:
        return ""
