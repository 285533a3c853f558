"""A small event loop for generators that wait on one descriptor at a time.

Switching a socket takes about ten waits, and the program that asked is stopped for all of them. So they run on a
thread of their own, clear of whatever blocks the agent's loop, and without asyncio's cost for each wait.
"""

import contextlib
import heapq
import itertools
import logging
import os
import select
import socket
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
READ, WRITE = select.EPOLLIN, select.EPOLLOUT
# A task yields a descriptor, events and a time limit in seconds, and is sent whether the events came in time.
Task = Generator[tuple[int, int, float | None], bool, T]

log = logging.getLogger(__name__)


class GeneratorLoop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._waiting: dict[int, tuple[int, Task[None], int]] = {}  # by descriptor: ticket, task, events
        self._deadlines: list[tuple[float, int, int]] = []
        self._tickets = itertools.count()

    def on_readable(self, fd: int, callback: Callable[[], None]) -> None:
        self._epoll.register(fd, READ)
        self._readers[fd] = callback

    def start(self, task: Task[None]) -> None:
        self._advance(task, None)

    def run_until_readable(self, stop: int) -> None:
        self._epoll.register(stop, READ)
        while True:
            for fd, _ in self._epoll.poll(self._expire(), 16):
                if fd == stop:
                    return
                if fd in self._readers:
                    self._readers[fd]()
                else:
                    self._resume(fd, True)

    def close(self) -> None:
        for _, task, _ in self._waiting.values():
            task.close()
        self._epoll.close()

    def _expire(self) -> float | None:
        """Resume the tasks whose time is up, and return the time until the next."""
        while self._deadlines:
            deadline, ticket, fd = self._deadlines[0]
            current = fd in self._waiting and self._waiting[fd][0] == ticket
            if current and (left := deadline - time.monotonic()) > 0:
                return left
            heapq.heappop(self._deadlines)
            if current:
                self._resume(fd, events_of(fd, self._waiting[fd][2]) != 0)  # This thread may be the late one.
        return None

    def _resume(self, fd: int, ready: bool) -> None:
        self._epoll.unregister(fd)
        self._advance(self._waiting.pop(fd)[1], ready)

    def _advance(self, task: Task[None], ready: bool | None) -> None:
        try:
            fd, events, seconds = next(task) if ready is None else task.send(ready)
            self._epoll.register(fd, events)
        except StopIteration:
            return
        except Exception:  # The loop must go on, since every socket call of the pod depends on it.
            log.exception("fast path: a task failed")
            task.close()
            return
        ticket = next(self._tickets)
        self._waiting[fd] = ticket, task, events
        if seconds is not None:
            heapq.heappush(self._deadlines, (time.monotonic() + seconds, ticket, fd))


def events_of(fd: int, events: int) -> int:
    poll = select.poll()
    poll.register(fd, events)
    return sum(found for _, found in poll.poll(0))


def receive(sock: socket.socket, size: int, seconds: float) -> Task[bytes]:
    """Read a message that was sent in one piece, or nothing if the peer hung up. Raises TimeoutError."""
    with contextlib.suppress(BlockingIOError):
        return sock.recv(size, socket.MSG_DONTWAIT)
    if not (yield sock.fileno(), READ, seconds):
        raise TimeoutError
    return sock.recv(size, socket.MSG_DONTWAIT)


def pause(seconds: float) -> Task[None]:
    never = os.eventfd(0)
    try:
        yield never, READ, seconds
    finally:
        os.close(never)


def result_of(future: Future[T], seconds: float) -> Task[T]:
    """Wait for a future that another thread completes. Raises TimeoutError."""
    bell = os.eventfd(0)
    ringer = os.dup(bell)  # The callback needs its own descriptor, since it may run after the time-out.

    def ring(_: object) -> None:
        os.eventfd_write(ringer, 1)
        os.close(ringer)

    future.add_done_callback(ring)
    try:
        yield bell, READ, seconds
    finally:
        os.close(bell)
    return future.result(0)
