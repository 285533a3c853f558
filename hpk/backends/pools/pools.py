"""The allocations in which pods run as steps: starts them, learns what they hold, and ends them when idle."""

import contextlib
import logging
import math
import shlex
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import hpk
from hpk.backends.jobs.batch import Batch
from hpk.backends.pools.files import PoolFolder, PoolState, PoolWish, ask_for_pool, free_name, pool_folders
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, now
from hpk.config.settings import Settings
from hpk.core.request.job import pool_request
from hpk.model.flags import parse_flags
from hpk.model.job import Job
from hpk.slurm.allocation import Allocation
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Row, Unreachable
from hpk.state.files import read_record, write_atomically, write_record
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
_KEPT = 600.0  # seconds for which the folder of an ended pool stays, so that `hpk pool` can tell how it ended


@dataclass
class Pool:
    key: str
    name: str
    automatic: bool = False
    job: Job = Job("running")  # noqa: RUF009
    allocation: Allocation | None = None
    closing: bool = False
    paused_until: float = -math.inf  # Slurm would not make a step in it
    trouble: str = ""  # and why
    active_at: float = -math.inf  # when a step last started or ended in it, or it became ready or ended
    marked_at: float = -math.inf
    asked_at: float = -math.inf
    claimed: bool = False

    @property
    def over(self) -> bool:
        return self.job.phase in ("ended", "refused")

    @property
    def open(self) -> bool:
        return not self.over and not self.closing and not (self.allocation and self.job.cause)


class Pools:
    def __init__(self, folder: ClusterFolder, settings: Settings, slurm: Slurm, batch: Batch) -> None:
        self.all: dict[str, Pool] = {}  # the oldest first
        self.on_change: Callable[[Pool], None] = lambda pool: None
        self.in_use: Callable[[Pool], bool] = lambda pool: False
        self._folder, self._settings, self._slurm, self._batch = folder, settings, slurm, batch
        self._alarm = Alarm()
        batch.watcher.listeners.append(self._looked)

    def scan(self) -> None:
        """Take up the pools that were asked for, now or before a restart."""
        for folder in pool_folders(self._folder):
            if folder.uid not in self.all:
                with contextlib.suppress(HpkError, OSError):
                    self._take_up(folder)

    def _take_up(self, folder: PoolFolder) -> None:
        if wish := read_record(folder.wish, PoolWish):
            allocation = folder.read_state().allocation
            self.all[folder.uid] = Pool(folder.uid, wish.name, wish.automatic, allocation=allocation, active_at=now())
            self._batch.adopt(folder.uid)
            self.job_changed(folder.uid)

    def grow(self) -> None:
        """Start one more automatic pool, if the settings allow it and none is on its way or has just failed."""
        settings, automatic = self._settings.pools, [pool for pool in self.all.values() if pool.automatic]
        if self.growing or sum(pool.open for pool in automatic) >= settings.auto_max:
            return
        if not settings.auto or any(pool.over and not pool.allocation and not pool.closing for pool in automatic):
            return
        name = free_name("auto", [pool.name for pool in self.all.values() if not pool.over])
        try:
            self._take_up(ask_for_pool(self._folder, PoolWish(name, parse_flags(settings.auto_flags), automatic=True)))
        except OSError as error:
            log.warning("cannot start a pool: %s", error)

    @property
    def growing(self) -> bool:
        return any(pool.automatic and pool.open and not pool.allocation for pool in self.all.values())

    def close(self, pool: Pool) -> None:
        pool.closing = True
        self._batch.cancel(pool.key)

    def used(self, pool: Pool) -> None:
        pool.active_at = now()
        if now() > pool.marked_at + 10:
            pool.marked_at = now()
            with contextlib.suppress(OSError):
                write_atomically(PoolFolder(self._folder, pool.key).used, str(time.time()).encode())

    def script(self, folder: PodFolder) -> str:
        head = f"#!/bin/bash\npool={shlex.quote(str(folder.root))} patience={self._settings.pools.idle + 90}\n"
        return head + (Path(hpk.__file__).parent / "templates/pool.sh").read_text()

    def job_changed(self, key: str) -> None:
        pool = self.all[key]
        pool.job = self._batch.job(key) or Job("held")
        if pool.over:
            pool.active_at = now()
        self._publish(pool)
        self._alarm.ring()

    async def run(self) -> None:
        while True:
            self.scan()
            for pool in list(self.all.values()):
                await self._tend(pool, PoolFolder(self._folder, pool.key))
            await self._alarm.wait(now() + 1)

    async def _tend(self, pool: Pool, folder: PoolFolder) -> None:
        if pool.over:
            if now() > pool.active_at + _KEPT:
                shutil.rmtree(folder.root, ignore_errors=True)
                self._batch.forget(pool.key)
                del self.all[pool.key]
        elif folder.stop.exists() or (pool.allocation and self._idle(pool)):
            self.close(pool)
        elif not pool.job.id:
            self._submit(pool, folder)
        elif not pool.allocation and pool.job.state == "RUNNING" and now() > pool.asked_at + 30:
            pool.asked_at = now()
            pool.allocation = await self._slurm.allocation(pool.job.id, self._batch.site)
            pool.active_at = now()
            self._publish(pool)
        elif not pool.allocation and not pool.claimed and folder.lock.exists():
            pool.claimed = True  # its script has begun, which the slow poll would see only later
            self._batch.poll_soon(pool.key)

    def _idle(self, pool: Pool) -> bool:
        assert pool.allocation
        spent = not pool.allocation.has_time(0, 0, time.time())
        return (spent or now() > pool.active_at + self._settings.pools.idle) and not self.in_use(pool)

    def _submit(self, pool: Pool, folder: PoolFolder) -> None:
        try:
            if wish := read_record(folder.wish, PoolWish):
                request = pool_request(f"hpk-pool-{pool.name}", wish.flags, self._settings.slurm)
                self._batch.ensure(pool.key, request, persist=False)
        except (HpkError, OSError) as error:
            log.warning("pool %s: %s", pool.name, error)
            self.close(pool)

    def _looked(self, rows: list[Row] | Unreachable) -> None:
        """Follow a time limit that someone has changed."""
        for row in () if isinstance(rows, Unreachable) else rows:
            pool = self.all.get(row.key)
            if pool and (held := pool.allocation) and row.id == held.job_id and row.state == "RUNNING":
                ends_at = None if row.left is None else time.time() + row.left
                if abs((ends_at or 0) - (held.ends_at or 0)) > 20:
                    limit = None if row.left is None else row.left + row.elapsed
                    pool.allocation = replace(held, time_limit=limit, ends_at=ends_at)
                    self._publish(pool)

    def _publish(self, pool: Pool) -> None:
        try:
            write_record(PoolFolder(self._folder, pool.key).state, PoolState(pool.job, pool.allocation))
        except OSError as error:
            log.warning("pool %s: %s", pool.name, error)
        self.on_change(pool)
