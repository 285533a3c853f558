"""Putting another socket in the place of a program's, along with what refers to it."""

import contextlib
import fcntl
import os
import select
import socket
import threading
from concurrent.futures import Future

from hpk.podnet.fastpath import kernel
from hpk.podnet.fastpath.calls import Call

MOST_DESCRIPTORS = 4096  # all of a process's are looked at for each connection


class Slot:
    """The descriptor that a trapped call names. Takes over `original`, our copy of it."""

    def __init__(self, call: Call, original: socket.socket) -> None:
        self._call, self._original = call, original
        self._thread, self._fd = call.thread, call.integer(0)
        self._inode = os.fstat(original.fileno()).st_ino
        self._link = f"socket:[{self._inode}]"
        self._watches: list[tuple[int, int, int]] = []  # an epoll descriptor of the program's, events, data
        self._close_on_exec = 0
        self.status = fcntl.fcntl(original, fcntl.F_GETFL)

    def survey(self) -> bool:
        """Find the epoll sets that hold the socket. False if it has a second descriptor, or we cannot tell."""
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
        """False, with all as it was, if another process shares the socket: it would be left with the old one."""
        fcntl.fcntl(sock, fcntl.F_SETFL, self.status)
        if os.readlink(f"/proc/{self._thread}/fd/{self._fd}") != self._link:  # another thread has closed it
            return False
        with select.epoll() as probe:
            probe.register(self._original, select.EPOLLOUT)  # reported for as long as the socket lives
            self._call.replace_descriptor(self._fd, sock.fileno(), self._close_on_exec)
            self._original.close()
            if probe.poll(0, 1) and self._restore():
                return False
        if self._watches:
            self._watch_again(sock)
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
        return False  # the holder was a child on its way to exec

    def _watch_again(self, sock: socket.socket) -> None:
        """An entry is known by its descriptor's number, so it is made on a thread that is free to use that number."""
        done: Future[None] = Future()

        def watch() -> None:
            try:
                kernel.unshare_descriptors()
                try:
                    self._watch_as_program(sock.fileno())
                finally:
                    kernel.close_descriptors()  # now, since the thread ends some time after it is joined
                done.set_result(None)
            except OSError as error:
                done.set_exception(error)

        threading.Thread(target=watch).start()
        done.result()

    def _watch_as_program(self, ours: int) -> None:
        os.dup2(ours, self._fd)
        for epoll, events, data in self._watches:
            with contextlib.suppress(FileExistsError):  # two descriptors for one set
                kernel.watch(kernel.copy_descriptor(self._thread, epoll), self._fd, events, data)


def _read_link(name: str, folder: int | None = None) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except FileNotFoundError:
        return ""
