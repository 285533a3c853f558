"""Runs blocking calls off the event loop.

A call on a shared filesystem can hang for as long as its server is away. A few threads serve all calls while they
return promptly. When the queue stops moving, another thread starts, so calls that hang do not hold up the others.
asyncio's own pool will not do: it is small, name lookups share it, and a hung thread of it blocks the process's exit.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Generic, ParamSpec, TypeVar

from hpk.base.resident import fulfil
from hpk.base.shortage import start_thread_soon
from hpk.base.tasks import now

T = TypeVar("T")
P = ParamSpec("P")

MOST_THREADS = 64  # once this many calls hang, the others wait too
PATIENCE = 0.5  # seconds after which callers stop waiting for a Refreshed, and use the value that it has
_STALL = 0.02  # seconds for which the queue may stand still before another thread starts
_IDLE = 30  # seconds without work after which a thread ends

_Call = tuple[Future[Any], Callable[[], Any]]


async def in_thread(function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """Cancelling the caller abandons a call that has begun; it does not stop it."""
    loop = asyncio.get_running_loop()
    result = loop.run_in_executor(_POOL, lambda: function(*arguments, **named))
    if not result.done():
        _POOL.watch(loop)
    return await result


async def on_own_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread that ends with it, so that it may change namespaces, or block for good."""
    result: Future[T] = Future()
    start_thread_soon(lambda: fulfil(result, work))
    return await asyncio.wrap_future(result)


class Refreshed(Generic[T]):
    """Keeps a value that comes from files, such as a certificate, usable while their filesystem is away."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._value: T | None = None
        self._reading: asyncio.Task[None] | None = None
        self._deadline = 0.0

    async def get(self) -> T:
        """Read the value again in a thread, and return the last good one if that fails or stalls.

        The first read belongs to start-up: it runs on the loop, and its error is raised.
        """
        if self._value is None:
            self._value = self._read()
            return self._value
        if self._reading is None or self._reading.done():
            self._reading, self._deadline = asyncio.create_task(self._refresh()), now() + PATIENCE
        if (left := self._deadline - now()) > 0:
            await asyncio.wait([self._reading], timeout=left)
        return self._value

    async def _refresh(self) -> None:
        with contextlib.suppress(OSError):
            self._value = await in_thread(self._read)


class _Pool(Executor):
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._begun = 0  # how many calls have left the queue
        self._watcher: asyncio.AbstractEventLoop | None = None

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, lambda: function(*arguments, **named)))
        if not self._threads:
            self._add_thread()
        return future

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """See that the queue keeps moving until it is empty."""
        if self._watcher is not loop:
            self._watcher = loop
            loop.call_later(_STALL, self._check, loop, self._begun)

    def _check(self, loop: asyncio.AbstractEventLoop, begun: int) -> None:
        self._watcher = None
        if not self._calls.empty():
            if self._begun == begun and len(self._threads) < MOST_THREADS:
                self._add_thread()
            self.watch(loop)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # The user has no task to spare now. The next check tries again.
            self._threads.discard(thread)

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._run(*self._calls.get(timeout=_IDLE))
        self._threads.discard(threading.current_thread())

    def _run(self, future: Future[Any], call: Callable[[], Any]) -> None:
        self._begun += 1
        fulfil(future, call)


_POOL = _Pool()
