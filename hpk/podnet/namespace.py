"""A network namespace that this process makes and visits, while staying in the node's."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

from hpk.base import libc

T = TypeVar("T")


class Namespace:
    """A thread that has entered cannot go back to the node's namespace, so each visit takes a new thread."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"

    @classmethod
    def create(cls) -> Self:
        def unshare() -> int:
            libc.unshare(libc.CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        return cls(on_new_thread(unshare))

    def enter(self) -> None:
        libc.setns(self.fd, libc.CLONE_NEWNET)

    def run(self, work: Callable[[], T]) -> T:
        def visit() -> T:
            self.enter()
            return work()

        return on_new_thread(visit)

    def close(self) -> None:
        os.close(self.fd)


def tune(sysctls: Mapping[str, str]) -> None:
    """Write settings under /proc/sys/net in the calling thread's namespace. Skip any that the kernel refuses."""
    for name, value in sysctls.items():
        with contextlib.suppress(OSError), open(f"/proc/sys/net/{name}", "wb", buffering=0) as file:
            file.write(value.encode())


def on_new_thread(work: Callable[[], T]) -> T:
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:  # noqa: BLE001 - raised again on the calling thread
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]
