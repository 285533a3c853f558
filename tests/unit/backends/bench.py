"""A back end on the fake Slurm, driven as the kubelet drives it."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from hpk.backends.pools.files import PoolSpec, ask_for_pool, new_pool_folder, read_state
from hpk.backends.router import Router
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.core.request.job import JobRequest, Resources
from hpk.model.flags import parse_flags
from hpk.model.job import Job
from hpk.state.layout import ClusterFolder
from tests.unit.backends.runners import FakeRunners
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
        self.slurm, self.runners = FakeSlurm(), FakeRunners(self.folder)
        self.kind, self.settings = "slurm", Settings()
        self.changes: list[str] = []
        self._requests: dict[str, tuple[JobRequest, bool]] = {}
        self._task: asyncio.Task[None] | None = None

    async def start(self, **sections: dict[str, Any]) -> None:
        """Also after a crash."""
        await self.crash()
        if sections:
            self.settings = Settings.model_validate(sections)
        info = ClusterInfo.model_construct(id="c1", backend=self.kind, settings=self.settings, tools=self.folder.root)
        self.backend = Router(self.folder, info, self.changes.append, self.runners, self.slurm)
        uids = sorted(path.name for path in self.folder.pods.iterdir())
        await self.backend.start(uids)
        self._task = asyncio.create_task(self.backend.run())
        self.runners.reconnect()
        for uid in uids:
            request, persist = self._requests[uid]
            self.backend.ensure(uid, request, persist=persist)

    async def crash(self) -> None:
        if self._task:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    def ensure(self, uid: str, *, persist: bool = False, prepare: Any = None, **fields: Any) -> None:
        if not prepare:
            self.folder.pod(uid).root.mkdir(exist_ok=True)
        sizes = {name: fields.pop(name) for name in list(fields) if name in Resources.__annotations__}
        request = JobRequest(f"pod-{uid}", time=600, resources=Resources(**{"pool_memory": 1 << 20} | sizes), **fields)
        self._requests[uid] = request, persist
        self.backend.ensure(uid, request, persist=persist, prepare=prepare)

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


async def start_pool(bench: Bench, flags: str = "-c1 --mem=4G", name: str = "pool1"):
    folder = new_pool_folder(bench.folder, name)
    ask_for_pool(folder, PoolSpec(name, parse_flags(flags)))
    await bench.wait(1.5)
    (job,) = bench.slurm.of(folder.uid)
    job.start()
    job.claim()
    await bench.wait(3)
    assert read_state(folder).allocation
    return job
