"""Background tasks, and waiting for something to happen."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class TaskSet:
    """Holds tasks until they end. The event loop keeps only weak references, so an unheld task can vanish."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks that run now."""
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)


def now() -> float:
    """The event loop's clock."""
    return asyncio.get_running_loop().time()


class Alarm:
    """Lets a loop sleep until it is rung or a time comes. A ring while the loop is busy ends its next sleep at once."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, until: float = math.inf) -> None:
        """`until` is on the clock of `now`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(None if until == math.inf else until):
                await self._rung.wait()
        self._rung.clear()
