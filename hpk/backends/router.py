"""The `Backend`. It joins the parts, and sends each pod to a pool where one suits it, or else to a job."""

import asyncio
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence

from hpk.backends.disk import Reader
from hpk.backends.gate import Gate
from hpk.backends.interface import Prepare
from hpk.backends.jobs.follow import REFUSED
from hpk.backends.jobs.queue import JobQueue, LocalQueue, SlurmQueue
from hpk.backends.jobs.submitter import Submitter
from hpk.backends.jobs.watcher import Watcher
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import WaitingLine
from hpk.backends.pools.allocation import EnclosingJob
from hpk.backends.pools.control_jobs import ControlJobs
from hpk.backends.pools.files import is_pool
from hpk.backends.pools.follow import Follower
from hpk.backends.pools.gangs import Gangs
from hpk.backends.pools.manager import PoolManager
from hpk.backends.pools.packer import Packer
from hpk.backends.pools.pool import Pool, PoolSource
from hpk.backends.pools.resize import rebook
from hpk.backends.pools.runners import Links
from hpk.backends.pools.steps import Steps
from hpk.backends.record import JobRecord, load_job
from hpk.base.errors import HpkError
from hpk.base.tasks import now
from hpk.config.cluster import ClusterInfo
from hpk.core.request import packing
from hpk.core.request.job import JobRequest
from hpk.core.request.resize import DEFERRED
from hpk.model.cause import Cause, RefusedError
from hpk.model.job import Holding, Job, Start
from hpk.model.site import Site
from hpk.slurm.allocation import Need
from hpk.slurm.commands import Runner
from hpk.slurm.open import open_client
from hpk.slurm.replies import Row, Unreachable
from hpk.state.layout import ClusterFolder

_CONFIRM_WAIT = 75  # A cancelled job has KillWait, 30 s by default, and then a poll must find it gone.
_UNREAD = Job("queued", cause=Cause("StateFolderError", "cannot read the record of the pod's job"))


class Router:
    """A Slurm cluster has jobs and steps, a local cluster only jobs, and one that runs inside a job only steps."""

    def __init__(
        self,
        folder: ClusterFolder,
        info: ClusterInfo,
        on_change: Callable[[str], None],
        links: Links,
        run: Runner | None = None,
    ) -> None:
        allocation = _enclosing_job_id() if info.backend == "allocation" else ""
        slurm = open_client(info.settings.slurm, run=run, inside=bool(allocation))
        self._folder, self._on_change = folder, on_change
        # For each pod whose record could not be read yet, the kubelet's calls that must wait for it.
        self._unread: dict[str, dict[str, Callable[[], None]]] = {}
        self._records: Reader[str, JobRecord | None] = Reader(lambda uid: load_job(folder.pod(uid)))
        ledger = self._ledger = Ledger(self._updated, lambda key: None if is_pool(key) else on_change(key))
        line = self._line = WaitingLine(ledger)
        gate = self._gate = Gate(folder, ledger, lambda: self.site)
        queue: JobQueue = (
            LocalQueue(folder, self.poll_soon) if info.backend == "local" else SlurmQueue(slurm, folder, info.id)
        )
        self._watcher = Watcher(folder, info.settings.slurm, queue, ledger, self._is_unread, self._polled)
        self._submitter = Submitter(info, queue, ledger, line, self._watcher, gate.avoided)
        self._manager = PoolManager(
            folder,
            info.settings,
            slurm,
            ledger,
            line,
            site=lambda: self.site,
            poll_soon=self.poll_soon,
            on_change=self._pool_changed,
            knows_all_pods=lambda: not self._unread,
        )
        self._control = ControlJobs(
            folder,
            info,
            slurm,
            ledger,
            site=lambda: self.site,
            on_change=self._pool_changed,
            knows_all_pods=lambda: not self._unread,
        )
        self._packer = Packer(info.settings, self._manager, self._control, ledger, line, lambda: self.site)
        self._manager.owners[packing.OWNER] = self._packer
        self._gangs = Gangs(folder, info.settings.pools, self._manager, ledger, line, lambda: self.site)
        self._manager.owners["gang"] = self._gangs
        self._enclosing = EnclosingJob(allocation, slurm, ledger, line) if allocation else None
        self._source: PoolSource = self._enclosing or self._manager
        self._pools: Mapping[str, Pool] = ChainMap(self._source.pools, self._control.pools)  # type: ignore[arg-type]
        follower = Follower(folder, info, slurm, ledger, self._pools, links, self.poll_soon)
        self._steps = Steps(ledger, line, self._source, follower, gate.avoided)
        self._has_jobs, self._has_steps = not allocation, info.backend != "local"

    @property
    def site(self) -> Site:
        return (self._enclosing or self._submitter).site

    async def start(self, uids: Collection[str]) -> None:
        self._unread = {uid: {} for uid in uids}
        await self._adopt()
        if self._has_steps:
            await self._source.start()
        if self._has_jobs:
            await self._watcher.start()
            await self._submitter.start()
            await self._control.start()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._gate.run())
                for part in (self._watcher, self._submitter, self._control) if self._has_jobs else ():
                    tasks.create_task(part.run())
                for stage in (self._source, self._steps) if self._has_steps else ():
                    tasks.create_task(stage.run())
                while self._unread:
                    await asyncio.sleep(2)
                    for uid in await self._adopt():
                        self._on_change(uid)
                        self.poll_soon(uid)
        finally:
            self._ledger.writer.tasks.cancel()

    async def shut_down(self) -> None:
        ledger, began = self._ledger, now()
        for key in [*ledger.entries, *self._unread]:
            self.cancel(key)
        self._watcher.hurry()
        while (
            self._unread
            or any(entry.record.alive or entry.starting for entry in ledger.entries.values())
            or (self._has_jobs and not self._watcher.no_strays_since(began))
        ):
            if now() > began + _CONFIRM_WAIT:
                raise HpkError("Slurm has not confirmed that the cluster's jobs have ended; check with `squeue --me`")
            await asyncio.sleep(0.02)
        await ledger.writer.tasks.wait(5)

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        if uid in self._unread:
            self._unread[uid]["ensure"] = lambda: self.ensure(uid, request, persist=persist, prepare=prepare)
            return
        if not (entry := self._ledger.entries.get(uid)):
            entry = self._ledger.add(self._folder.pod(uid), step=self._has_steps and self._source.accepts(request))
            self._gate.admit(entry, request.owner)
        if entry.request != request and (cause := entry.record.job.cause) and cause.reason == REFUSED:
            self.poll_soon(uid)  # The poll replaces a job that can never start.
        self._gangs.note(entry, request)
        self._packer.shrinker.note(entry, request)
        self._ledger.ensure(entry, request, persist=persist, prepare=prepare)

    def disband(self, group: str) -> None:
        self._gangs.disband(group)

    def job(self, uid: str) -> Job | None:
        entry = self._ledger.entries.get(uid)
        return entry.announced if entry else _UNREAD if uid in self._unread else None

    def holding(self, uid: str) -> Holding | None:
        if not (entry := self._ledger.entries.get(uid)):
            return None
        if bookings := entry.record.bookings:
            pool = self._pools.get(entry.record.pool)
            cpus, gpus = sum(each.millicores for each in bookings) / 1000, sum(len(each.gpus) for each in bookings)
            nodes = pool.allocation.nodes if pool and pool.is_packed and pool.allocation else ()
            packed_cpus = sum(node.millicores for node in nodes) // 1000
            return Holding(cpus, gpus, pool.name if pool else entry.record.pool, packed_cpus)
        charge = self._watcher.usage.jobs.get(entry.record.job.id) if self._watcher.usage else None
        return Holding(charge.cpus, charge.gpus, elapsed=charge.elapsed) if charge else None

    def is_booked(self, uid: str) -> bool:
        entry = self._ledger.entries.get(uid)
        return bool(entry and entry.record.bookings)

    def rebook(self, uid: str, request: JobRequest) -> None:
        entry = self._ledger.entries[uid]
        pool = self._pools.get(entry.record.pool)
        if entry.starting or not (pool and pool.allocation):
            raise RefusedError(DEFERRED, "The pod's pool has yet to say what it holds")
        rebook(self._ledger, entry, pool.booking_for(Need.of(request)), pool.allocation)
        self._packer.shrinker.note(entry, request)

    def ends_at(self, uid: str) -> float | None:
        if not (entry := self._ledger.entries.get(uid)):
            return None
        pool = self._pools.get(entry.record.pool)
        return pool.allocation.ends_at if pool and pool.allocation else entry.ends_at

    def gang_grace(self, uid: str) -> int:
        entry = self._ledger.entries.get(uid)
        pool = self._pools.get(entry.record.pool) if entry else None
        return pool.allocation.grace if pool and pool.allocation else 0

    def note_start(self, start: Start) -> None:
        self._gate.note(start)

    def poll_soon(self, uid: str) -> None:
        if uid in self._ledger.live_jobs:
            self._watcher.hurry(0.2)
        elif entry := self._ledger.live_steps.get(uid):
            self._steps.poll_soon(entry)

    def interrupt(self, uid: str) -> None:
        if entry := self._ledger.live_jobs.get(uid):
            entry.interrupt = True
            self._watcher.hurry()
        else:  # Slurm would signal every process of a step, containers too. So the agent's own poll must do.
            self.poll_soon(uid)

    def cancel(self, uid: str) -> None:
        if uid in self._unread:
            self._unread[uid]["cancel"] = lambda: self.cancel(uid)
        else:
            self._ledger.cancel(self._ledger.entries.get(uid) or self._ledger.add(self._folder.pod(uid)))

    def forget(self, uid: str) -> None:
        self.poll_soon(uid)  # If the job is alive after all, the next poll cancels it as a stray.
        self._unread.pop(uid, None)
        if entry := self._ledger.entries.get(uid):
            self._ledger.forget(entry)

    async def _adopt(self) -> list[str]:
        """Enter the jobs whose records can be read now, and return their pods' UIDs."""
        records = await self._records.read({uid: uid for uid in self._unread})
        adopted = [uid for uid in records if uid in self._unread]
        for uid in adopted:
            if record := records[uid]:
                step = self._has_steps and (bool(record.pool) or not self._has_jobs)
                self._ledger.add(self._folder.pod(uid), record, step=step)
            for call in self._unread.pop(uid).values():
                call()
        return adopted

    def _is_unread(self, key: str) -> bool:
        return key in self._unread or (self._has_steps and self._manager.is_unread(key))

    def _updated(self, entry: Entry, old: JobRecord) -> None:
        """Tell each part what a change in the ledger means for it."""
        record = entry.record
        self._line.sync(entry)
        self._manager.job_changed(entry)
        self._steps.line_changed() if entry.step else self._submitter.wake()
        if record.alive and record.ending and not (old.alive and old.ending):
            self._steps.poll_soon(entry) if entry.step else self._watcher.hurry()
        if old.alive and record.job.phase == "held":  # If Slurm would not make a step, its pool may have ended.
            self.poll_soon(old.pool)

    def _polled(self, rows: Sequence[Row] | Unreachable) -> None:
        self._submitter.polled(rows)
        if not isinstance(rows, Unreachable):
            self._manager.polled(rows)

    def _pool_changed(self) -> None:
        self._steps.pools_changed()


def _enclosing_job_id() -> str:
    if job_id := os.environ.get("HPK_ALLOCATION") or os.environ.get("SLURM_JOB_ID"):
        return job_id
    raise HpkError("this cluster runs inside a Slurm job, but SLURM_JOB_ID is not set")
