"""A sleep that can be cut short."""

import asyncio
import contextlib
import math


def now() -> float:
    """The event loop's clock, which is the only one that a back end waits on."""
    return asyncio.get_running_loop().time()


class Alarm:
    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, until: float = math.inf) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(None if until == math.inf else until):
                await self._rung.wait()
        self._rung.clear()
