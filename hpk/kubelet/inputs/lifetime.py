"""Follows the time at which cluster.lifetime will stop the cluster, and warns of the work that this would cut short."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable

from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.base.times import timestamp
from hpk.base.units import format_duration
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.model.cause import Cause
from hpk.state import notices
from hpk.state.lifetime import read_end

TOPIC = "lifetime"
READ_EVERY = 10  # `hpk up` moves the end without a restart.
WARN_AHEAD = 86400
_NAMED = 5
_ADVICE = "Run `hpk up` before then, which starts the lifetime anew, or raise cluster.lifetime."


class Lifetime:
    def __init__(self, deps: Dependencies) -> None:
        self._deps, self._end = deps, math.inf
        self._posted: str | None = None

    async def start(self) -> None:
        await self._read()
        self._deps.spawn(self._run())

    def warning(self, seconds: int | None) -> tuple[Cause, ...]:
        """For a pod that asks for this long, or with None for no limit."""
        # In a joined cluster the end moves on for as long as the home cluster is there.
        if self._deps.info.joined or self._end == math.inf or time.time() + (seconds or math.inf) <= self._end:
            return ()
        asked = format_duration(seconds) if seconds else "no time limit"
        message = f"The pod asks for {asked}, but cluster.lifetime stops the cluster at {timestamp(self._end)}."
        return (Cause("ClusterEndsFirst", f"{message} {_ADVICE}"),)

    async def _read(self) -> None:
        with contextlib.suppress(OSError, HpkError):  # The file may be in the middle of being rewritten.
            self._end = await in_thread(read_end, self._deps.folder) or math.inf

    async def _run(self) -> None:
        while True:
            if (text := self._notice(self._deps.known.values())) != self._posted:
                self._posted, folder = text, self._deps.folder
                await (
                    in_thread(notices.post, folder, TOPIC, text) if text else in_thread(notices.withdraw, folder, TOPIC)
                )
            await asyncio.sleep(READ_EVERY)
            await self._read()

    def _notice(self, pods: Iterable[KnownPod]) -> str:
        if self._deps.info.joined:
            return ""
        soon = self._end < time.time() + WARN_AHEAD
        names = sorted(
            "{namespace}/{name}".format_map(known.pod["metadata"])
            for known in pods
            if known.report and not known.over and (soon or (self._deps.backend.ends_at(known.key) or 0) > self._end)
        )
        if not names:
            return ""
        listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
        return f"cluster.lifetime ends the cluster at {timestamp(self._end)}, which will stop {listed}. {_ADVICE}"
