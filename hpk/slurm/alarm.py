"""Ways to wait."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from hpk.errors import HpkError

_CONFIRM_WAIT = 75  # a cancelled job has KillWait, 30 s by default, and then a look must find it gone


def now() -> float:
    """The event loop's clock, which is the only one that a back end waits on."""
    return asyncio.get_running_loop().time()


async def until_ended(ended: Callable[[], bool]) -> None:
    deadline = now() + _CONFIRM_WAIT
    while not ended():
        if now() > deadline:
            raise HpkError("Slurm has not confirmed that the cluster's jobs have ended; check with `squeue --me`")
        await asyncio.sleep(0.02)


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
