"""An event loop on which waiting takes no time."""

import asyncio
import functools
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _Selector(selectors.DefaultSelector):
    clock = 0.0

    def select(self, timeout: float | None = None) -> Any:
        ready = super().select(None if timeout is None else 0)
        if timeout and not ready:
            self.clock += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._ticker = _Selector()
        super().__init__(self._ticker)

    def time(self) -> float:
        return self._ticker.clock

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            result = function(*arguments)
        except Exception as error:  # noqa: BLE001 - the caller gets it
            settle = functools.partial(future.set_exception, error)
        else:
            settle = functools.partial(future.set_result, result)
        self.call_soon(lambda: future.cancelled() or settle())  # other tasks get a turn, as they do beside a thread
        return future


def simulate(work: Coroutine[Any, Any, T]) -> T:
    """As asyncio.run, but the loop's clock starts at 0 and jumps to the next timer. Calls for threads run at once."""
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(work)
