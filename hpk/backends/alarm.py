"""Ways to wait."""

import asyncio
from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.base.tasks import now

_CONFIRM_WAIT = 75  # a cancelled job has KillWait, 30 s by default, and then a look must find it gone


async def until_ended(ended: Callable[[], bool]) -> None:
    deadline = now() + _CONFIRM_WAIT
    while not ended():
        if now() > deadline:
            raise HpkError("Slurm has not confirmed that the cluster's jobs have ended; check with `squeue --me`")
        await asyncio.sleep(0.02)
