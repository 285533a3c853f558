"""A back end on the fake Slurm, driven as the kubelet drives it."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from hpk.backends.jobs.queue import SlurmQueue
from hpk.backends.router import Pooled
from hpk.config.settings import Settings
from hpk.core.request.job import JobRequest
from hpk.model.job import Job
from hpk.slurm.client import Slurm
from hpk.state.layout import ClusterFolder
from tests.unit.clock import simulate
from tests.unit.slurm.fake import FakeSlurm


def simulated(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Runs an async test on the simulated clock."""

    def plain(*arguments: Any, **fixtures: Any) -> None:
        simulate(test(*arguments, **fixtures))

    return functools.wraps(test)(plain)


class Bench:
    def __init__(self, root: Path) -> None:
        self.folder = ClusterFolder(root)
        self.folder.pods.mkdir()
        self.slurm = FakeSlurm()
        self.settings = Settings()
        self.changes: list[str] = []
        self._wishes: dict[str, tuple[JobRequest, bool]] = {}
        self._task: asyncio.Task[None] | None = None

    async def start(self, **sections: dict[str, Any]) -> None:
        """Also after a crash."""
        await self.crash()
        if sections:
            self.settings = Settings.model_validate(sections)
        scripts = (lambda folder, request: "#!/bin/sh\n",) * 2
        slurm = Slurm(self.slurm)
        self.backend = Pooled(
            self.folder, self.settings, slurm, SlurmQueue(slurm, self.folder, "c1"), scripts, self.changes.append
        )
        uids = sorted(path.name for path in self.folder.pods.iterdir())
        await self.backend.start(uids)
        self._task = asyncio.create_task(self.backend.run())
        for uid in uids:
            request, persist = self._wishes[uid]
            self.backend.ensure(uid, request, persist=persist)

    async def crash(self) -> None:
        if self._task:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    def ensure(self, uid: str, *, persist: bool = False, **fields: Any) -> None:
        self.folder.pod(uid).root.mkdir(exist_ok=True)
        self._wishes[uid] = (JobRequest(f"pod-{uid}", **{"time": 600, "pool_memory": 1 << 20} | fields), persist)
        self.backend.ensure(uid, self._wishes[uid][0], persist=persist)

    async def wait(self, seconds: float) -> None:
        assert self._task
        if (await asyncio.wait([self._task], timeout=seconds))[0]:
            self._task.result()

    def job(self, uid: str) -> Job:
        job = self.backend.job(uid)
        assert job
        return job

    def seen(self, uid: str) -> tuple[str, str]:
        job = self.job(uid)
        return job.phase, job.cause.reason if job.cause else ""
