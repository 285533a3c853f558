"""Offers packed pods the room that the control plane's own job has to spare, under `hpk up --as-job`.

A job of the usual size has none. One that the user has made larger has, and so has one that gets a whole node. After a
hand-over the pods move on, and the job that they leave waits for that (hpk/commands/control_job.py).
"""

import asyncio
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hpk.backends.disk import Reader
from hpk.backends.ledger import Ledger
from hpk.backends.line import StepKind
from hpk.backends.pools import files
from hpk.backends.pools.pool import Pool
from hpk.backends.pools.shrinker import ask_to_move
from hpk.base.tasks import now
from hpk.config.cluster import CONTROL_SIZE, ClusterInfo
from hpk.core.request import sizes
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.allocation import Booking, left_of
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Row
from hpk.slurm.verdicts import verdict
from hpk.state.layout import ClusterFolder, PoolFolder

_ASK_EVERY = 30.0


@dataclass
class _ControlJob(Pool):
    job_id: str = ""
    asked_at: float = -math.inf


class ControlJobs:
    def __init__(
        self,
        folder: ClusterFolder,
        info: ClusterInfo,
        slurm: Slurm,
        ledger: Ledger,
        *,
        site: Callable[[], Site],
        on_change: Callable[[], None],
        knows_all_pods: Callable[[], bool],
    ) -> None:
        self.pools: dict[str, _ControlJob] = {}
        self._folder, self._slurm, self._ledger = folder, slurm, ledger
        self._site, self._on_change, self._knows_all_pods = site, on_change, knows_all_pods
        # The control plane's jobs do not count toward a cap on core-hours, so pods in them would escape it.
        is_wanted = info.settings.pools.pack != "off" and not info.settings.slurm.core_hours and not slurm.no_steps
        self._own = info.job if is_wanted else ""
        self._listing = Reader(files.hosting_jobs)

    async def start(self) -> None:
        earlier = (await self._listing.read({"jobs": self._folder})).get("jobs", [])
        for job_id in filter(None, {self._own, *earlier}):
            key = files.job_key(job_id)
            self.pools[key] = _ControlJob(key, f"job {job_id}", Job("running"), is_packed=True, job_id=job_id)

    async def run(self) -> None:
        while self.pools:
            for pool in list(self.pools.values()):
                await self._tend(pool)
            await asyncio.sleep(2)

    def candidates(self, kind: StepKind) -> list[Pool]:
        """Only for pods that can move on at a hand-over, and that have no flags which this job would not honour."""
        pool = self.pools.get(files.job_key(self._own))
        held = pool.allocation if pool and not pool.trouble and kind.continues and not kind.has_flags else None
        has_time = (
            held and held.outlasts(kind.after) and held.has_time(kind.grace, (held.time_limit or 0) / 3, time.time())
        )
        return [pool] if pool and has_time and pool.could_hold(kind.need) else []

    async def _tend(self, pool: _ControlJob) -> None:
        is_former = pool.job_id != self._own
        if (is_former or pool.trouble) and pool.key not in self._ledger.booked and self._knows_all_pods():
            del self.pools[pool.key]
            root = PoolFolder(self._folder, pool.key).root  # Its runner ends with it.
            self._ledger.writer.write_soon(pool.key, lambda: shutil.rmtree(root, ignore_errors=True))
            return
        if is_former:
            ask_to_move(self._ledger, pool)
        if pool.over or now() < pool.asked_at + _ASK_EVERY or (pool.allocation and not is_former):
            return
        pool.asked_at = now()
        if is_former and isinstance(row := await self._slurm.job(pool.job_id), Row) and row.over:
            cause = verdict(row.id, row.state, "") or Cause("Cancelled", f"the control plane's job {row.id} has ended")
            pool.job = Job("ended", cause=cause)
        elif not pool.allocation and (held := await self._slurm.allocation(pool.job_id, self._site())):
            kept = sizes.share_of(CONTROL_SIZE, 1, 1)
            spare = left_of(held.nodes, [Booking(held.nodes[0].node, 1000 * kept.cpus, kept.memory)])
            pool.allocation = replace(held, nodes=tuple(spare))
        self._on_change()
