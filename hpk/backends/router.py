"""The back end for a Slurm cluster: a pod is a step in a pool where one suits it, and else a job of its own."""

import asyncio
from collections.abc import Callable, Collection

from hpk.backends.interface import Prepare
from hpk.backends.jobs.batch import Batch, Script
from hpk.backends.jobs.queue import JobQueue
from hpk.backends.pools.files import OPT_OUT, PoolFolder, is_pool
from hpk.backends.pools.pools import Pool, Pools
from hpk.backends.pools.stepper import Kind, Line, Stepper, could_hold, full, has_time, kind_of
from hpk.backends.record import read_job
from hpk.base.tasks import now
from hpk.config.settings import Settings
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.state.layout import ClusterFolder, PodFolder

_GROW_AFTER = 2.0  # seconds of waiting for a full pool before another starts


class Pooled(Stepper):
    """A `Backend`. A pod that has once been handed to `Batch` stays there."""

    def __init__(
        self,
        folder: ClusterFolder,
        settings: Settings,
        slurm: Slurm,
        queue: JobQueue,
        scripts: tuple[Script, Script],
        on_change: Callable[[str], None],
    ) -> None:
        self._job_script, step_script = scripts
        super().__init__(folder, slurm, step_script, on_change)
        self._settings = settings.pools
        self._batch = Batch(folder, settings.slurm, queue, self._batch_script, self._job_changed, self._locate)
        self._pools = Pools(folder, settings, slurm, self._batch)
        self._pools.on_change = self._pool_changed
        self._pools.in_use = lambda pool: bool(self._booked.get(pool.key))
        self._known = self._pools.all

    @property
    def site(self) -> Site:
        return self._batch.site

    async def start(self, uids: Collection[str]) -> None:
        own_jobs = []
        for uid in uids:
            record = read_job(self._folder.pod(uid))
            if record and record.pool:
                self._adopt(uid, record)
            elif record:
                own_jobs.append(uid)
        self._pools.scan()
        await self._batch.start(own_jobs)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._batch.run())
            tasks.create_task(self._pools.run())
            await super().run()

    async def shut_down(self) -> None:
        for pool in self._known.values():
            self._pools.close(pool)
        await self._batch.shut_down()

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        if uid in self._ledger.entries or (not self._batch.job(uid) and self._may_be_step(request)):
            super().ensure(uid, request, persist=persist, prepare=prepare)
        else:
            self._batch.ensure(uid, request, persist=persist, prepare=prepare)

    def job(self, uid: str) -> Job | None:
        return super().job(uid) or self._batch.job(uid)

    def poll_soon(self, uid: str) -> None:
        super().poll_soon(uid)
        self._batch.poll_soon(uid)

    def interrupt(self, uid: str) -> None:
        super().interrupt(uid)
        self._batch.interrupt(uid)

    def cancel(self, uid: str) -> None:
        if uid in self._ledger.entries:
            super().cancel(uid)
        else:
            self._batch.cancel(uid)

    def forget(self, uid: str) -> None:
        super().forget(uid)
        self._batch.forget(uid)

    def _may_be_step(self, request: JobRequest) -> bool:
        name = kind_of(request).pool
        if name in OPT_OUT or request.tasks > 1 or {"mpi-flags", "mpiexec-flags"} & request.annotations.keys():
            return False
        offered = self._settings.auto or any(pool.open and pool.allocation for pool in self._known.values())
        return bool(name) or (offered and not request.own_flags)

    def _candidates(self, kind: Kind) -> list[Pool]:
        return [
            pool
            for pool in self._known.values()
            if pool.open and kind.pool in ("", pool.name) and could_hold(pool, kind.need)
            if has_time(pool, kind.grace, kind.deadline)
        ]

    def _no_room(self, kind: Kind, line: Line, pools: list[Pool]) -> None:
        if kind.pool:
            self._wait_for_named(kind, line, pools)
            return
        oldest = next(iter(line.since.values()))
        if self._automatic_pool_suits(kind) and (not pools or now() > oldest + _GROW_AFTER):
            self._pools.grow()
        if not pools and self._pools.growing and self._automatic_pool_suits(kind):
            self._explain(line, Cause("PoolStarting", "waiting for a pool to start"))
        elif not pools:
            self._send_to_batch(line, now())
        else:
            self._explain(line, full(pools))
            # While pods end, room is on its way. A pool full of pods that never end must not hold the others up.
            if now() >= max(pool.active_at for pool in pools) + self._settings.wait:
                self._send_to_batch(line, now() - self._settings.wait)

    def _wait_for_named(self, kind: Kind, line: Line, pools: list[Pool]) -> None:
        named = [pool for pool in self._known.values() if pool.name == kind.pool and pool.open]
        if pools:
            self._explain(line, full(pools))
        elif any(pool.allocation for pool in named):
            self._send_to_batch(line, now())
        elif named:
            self._explain(line, Cause("PoolStarting", f"waiting for pool {kind.pool} to start"))
        else:
            cure = f"start it with `hpk pool start --name {kind.pool[:40]}`"
            self._explain(line, Cause("PoolAbsent", f"waiting for pool {kind.pool[:40]}; {cure}"))

    def _automatic_pool_suits(self, kind: Kind) -> bool:
        """They are all alike, so the newest tells. Before the first, only GPUs rule a pod out."""
        pool = next((pool for pool in reversed(self._known.values()) if pool.automatic and pool.allocation), None)
        if not pool or not pool.allocation:
            return not kind.need.gpus or "gpu" in self._settings.auto_flags
        return could_hold(pool, kind.need) and pool.allocation.renewed(0).has_time(kind.grace, kind.deadline + 60, 0)

    def _send_to_batch(self, line: Line, waiting_since: float) -> None:
        while line.since and next(iter(line.since.values())) <= waiting_since:
            entry = self._ledger.entries[next(iter(line.since))]
            assert entry.request
            super().forget(entry.key)
            self._batch.ensure(entry.key, entry.request, persist=entry.record.persist, prepare=entry.prepare)

    def _used(self, pool: Pool) -> None:
        self._pools.used(pool)

    def _step_refused(self, key: str, message: str) -> None:
        super()._step_refused(key, message)
        self._batch.poll_soon(key)

    def _pool_changed(self, pool: Pool) -> None:
        if pool.over:
            for uid in list(self._booked.get(pool.key, ())):
                self._steps.conclude(self._ledger.entries[uid])
            self._booked.pop(pool.key, None)
        self._alarm.ring()

    def _job_changed(self, key: str) -> None:
        (self._pools.job_changed if is_pool(key) else self._on_change)(key)

    def _locate(self, key: str) -> PodFolder:
        return PoolFolder(self._folder, key) if is_pool(key) else self._folder.pod(key)

    def _batch_script(self, folder: PodFolder, request: JobRequest) -> str:
        return self._pools.script(folder) if is_pool(folder.uid) else self._job_script(folder, request)
