"""Reads and writes on the shared filesystem, such that a folder that hangs or fails delays only its own pod."""

import asyncio
import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread

log = logging.getLogger(__name__)
Q = TypeVar("Q")
T = TypeVar("T")

PATIENCE = 0.5  # seconds for which other pods wait behind a call that does not return
_STALLS_IN_A_ROUND = 8  # more than this means that the whole filesystem hangs, and further threads would not help


class Reader(Generic[Q, T]):
    """Calls `function` for many keys in rounds. A round takes one hand-off to a thread, unless a call hangs."""

    def __init__(self, function: Callable[[Q], T], on_late: Callable[[], None] = lambda: None) -> None:
        self._function, self._on_late = function, on_late
        self._busy: set[str] = set()
        self._results: dict[str, tuple[Q, T]] = {}
        self._threads = TaskSet()

    async def read(self, queries: Mapping[str, Q]) -> dict[str, T]:
        """Leaves out the keys whose call raised OSError or has not returned, since nothing is known of their files.

        A result that comes too late serves the next round if the query is the same, so a slow folder still gets its
        turn. A query must therefore hold all the facts that the files have to be newer than.
        """
        found = self._collect(queries)
        left = deque(item for item in queries.items() if item[0] not in found and item[0] not in self._busy)
        for _ in range(_STALLS_IN_A_ROUND):
            if not left:
                break
            thread, before = self._threads.spawn(in_thread(self._work, left)), -1
            while not thread.done() and before != len(left):
                before = len(left)
                await asyncio.wait([thread], timeout=PATIENCE)
            if thread.done():
                thread.result()
            else:
                thread.add_done_callback(lambda done: None if done.cancelled() else self._on_late())
        left.clear()
        return found | self._collect(queries)

    def _collect(self, queries: Mapping[str, Q]) -> dict[str, T]:
        results = {key: self._results.pop(key) for key in list(self._results)}
        return {key: value for key, (query, value) in results.items() if key in queries and queries[key] == query}

    def _work(self, left: deque[tuple[str, Q]]) -> None:
        while True:
            try:
                key, query = left.popleft()
            except IndexError:  # Other threads take from it too, so a test beforehand would not be safe.
                return
            self._busy.add(key)
            try:
                self._results[key] = query, self._function(query)
            except OSError as error:
                _warn_once(f"cannot read the files of {key}: {error}")
            finally:
                self._busy.discard(key)


class Writer:
    """Runs the calls for one key in the order in which they were made, and those for different keys independently."""

    def __init__(self) -> None:
        self.tasks = TaskSet()
        self._last: dict[str, asyncio.Task[object]] = {}

    def write(self, key: str, call: Callable[[], T]) -> asyncio.Task[T]:
        async def in_turn(previous: asyncio.Task[object] | None) -> T:
            try:
                if previous:
                    await asyncio.wait([previous])
                return await in_thread(call)
            finally:
                if self._last.get(key) is task:
                    del self._last[key]

        task = self._last[key] = self.tasks.spawn(in_turn(self._last.get(key)))
        return task

    def write_soon(self, key: str, call: Callable[[], object]) -> None:
        """For a write that nobody waits for. A failure is logged, unless the folder simply does not exist."""

        def logged() -> None:
            try:
                with contextlib.suppress(FileNotFoundError):
                    call()
            except OSError as error:
                log.warning("cannot write the files of %s: %s", key, error)

        self.write(key, logged)

    def after(self, key: str, then: Callable[[], None]) -> None:
        """Call `then` once the writes that were asked for so far have landed."""
        if task := self._last.get(key):
            task.add_done_callback(lambda done: None if done.cancelled() else then())
        else:
            then()


@functools.lru_cache(maxsize=1000)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
