"""A thread whose state differs from the rest of the process. Each rank imports this, so it does without asyncio."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hpk.base.shortage import start_thread

T = TypeVar("T")


def fulfil(future: Future[T], call: Callable[[], T]) -> None:
    """Make the call unless the future is cancelled, and leave its result or its error there for another thread."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller
            future.set_exception(error)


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
