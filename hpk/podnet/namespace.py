"""A network namespace that this process makes and visits, while staying in the node's."""

import contextlib
import os
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from hpk.base import libc
from hpk.base.shortage import start_thread
from hpk.base.threads import fulfil

T = TypeVar("T")


class Resident:
    """A thread that makes calls for others, and keeps what they change: its namespace, its filter or its files."""

    def __init__(self) -> None:
        """Raises BlockingIOError if the user has no task to spare."""
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = start_thread(self._serve)

    def run(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        self._calls.put((outcome, work))
        return outcome.result()

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while call := self._calls.get():
            fulfil(*call)
            del call  # Its result may be a socket, which must not be kept open.


class Namespace:
    """A thread that has entered cannot go back to the node's namespace, so one stays inside and does all work there.

    Probes and new connections then need no new thread, which the user may be unable to start.
    """

    def __init__(self, fd: int, resident: Resident) -> None:
        self.fd, self._resident = fd, resident
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
        self.run = resident.run

    @classmethod
    def create(cls) -> Self:
        def unshare() -> int:
            libc.unshare(libc.CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        resident = Resident()
        try:
            return cls(resident.run(unshare), resident)
        except OSError:
            resident.close()
            raise

    def enter(self) -> None:
        libc.setns(self.fd, libc.CLONE_NEWNET)

    def close(self) -> None:
        self._resident.close()
        os.close(self.fd)


def tune(sysctls: Mapping[str, str]) -> None:
    """Write settings under /proc/sys/net in the calling thread's namespace. Skip any that the kernel refuses."""
    for name, value in sysctls.items():
        with contextlib.suppress(OSError), open(f"/proc/sys/net/{name}", "wb", buffering=0) as file:
            file.write(value.encode())
