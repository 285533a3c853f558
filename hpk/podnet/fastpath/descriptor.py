"""Puts another socket in the place of the one that a trapped call names."""

import contextlib
import fcntl
import os
import select
import socket

from hpk.base.resident import Resident
from hpk.podnet.fastpath import kernel
from hpk.traps import threads
from hpk.traps.calls import TrappedCall

MOST_DESCRIPTORS = 4096  # Each connection inspects all of its process's descriptors, so their number is limited.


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
                        with threads.copy_socket(int(process), int(name)) as original:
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
                    kernel.watch(threads.copy_descriptor(self._thread, epoll), self._fd, events, data)
        finally:
            kernel.close_descriptors()  # The kernel would close them only some time after the thread is joined.


def _read_link(name: str, folder: int | None = None) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except FileNotFoundError:
        return ""
