"""Keeps a value that comes from files, such as a certificate, usable while their filesystem is away."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from hpk.base.tasks import now
from hpk.base.threads import in_thread

T = TypeVar("T")

PATIENCE = 0.5  # seconds after which callers stop waiting for a read, and use the value that they have


class Refreshed(Generic[T]):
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
