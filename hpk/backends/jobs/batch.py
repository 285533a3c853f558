"""The back end that gives each pod a job of its own."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace

from hpk.backends.alarm import until_ended
from hpk.backends.interface import Prepare
from hpk.backends.jobs.follow import REFUSED
from hpk.backends.jobs.queue import JobQueue
from hpk.backends.jobs.watcher import Watcher
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pacing import Scope, WaitingRoom
from hpk.backends.record import JobRecord, keep_job, read_job, unwritable
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, now
from hpk.config.slurm import SlurmSettings
from hpk.core.request.job import JobRequest, timed_flags
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import this_machine
from hpk.slurm.verdicts import with_advice
from hpk.state.files import write_atomically, write_record
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
Script = Callable[[PodFolder, JobRequest], str]

_FULL, _AWAY = "SubmitLimit", "SlurmUnreachable"
_SITE_AGE = 3600.0


class Batch:
    """A `Backend`. Pools' jobs go through it too, under keys that `locate` knows."""

    def __init__(
        self,
        folder: ClusterFolder,
        settings: SlurmSettings,
        scheduler: JobQueue,
        script: Script,
        on_change: Callable[[str], None],
        locate: Callable[[str], PodFolder] | None = None,
    ) -> None:
        self.site: Site = this_machine()
        self._settings, self._scheduler, self._script, self._on_change = settings, scheduler, script, on_change
        self._folder, self._locate = folder, locate or folder.pod
        self._ledger = Ledger(self._changed)
        self._room = WaitingRoom(settings.submits_per_minute, self._explain)
        self._alarm = Alarm()
        self._knows_site, self._ask_site_at = False, -math.inf
        self._live_jobs: int | None = 0  # the user's, at the last look; None if that failed
        self.watcher = Watcher(folder, scheduler, self._ledger, lambda: not self._ledger.alive and not self._room)
        self.watcher.listeners.append(self._looked)

    async def start(self, uids: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            self._folder.slurm.mkdir(mode=0o700, exist_ok=True)
        for uid in uids:
            self.adopt(uid)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._learn_site(), 3)

    def adopt(self, key: str) -> None:
        folder = self._locate(key)
        if record := read_job(folder):
            # An sbatch of the kubelet before this one may still be under way.
            self._ledger.add(Entry(folder, record, submitted=-math.inf if record.job.id else now()))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watcher.run())
            tasks.create_task(self._submit_all())
            while True:
                await asyncio.sleep(_SITE_AGE if self._knows_site else 60)
                if self._live_jobs is not None and not self._room:
                    await self._learn_site()

    async def shut_down(self) -> None:
        for key in list(self._ledger.entries):
            self.cancel(key)
        began = now()
        self.watcher.hurry()
        await until_ended(lambda: not self._ledger.alive and not self.watcher.strays and self.watcher.seen_at >= began)

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        entry = self._entry(uid)
        record, entry.prepare = entry.record, prepare
        if record.ending or record.job.phase not in ("held", "queued") or (record.job.id and entry.request):
            return
        if entry.request != request and entry.submitted != math.inf:
            entry.request, entry.record = request, replace(record, persist=persist)
            self._line_up(entry)

    def job(self, uid: str) -> Job | None:
        entry = self._ledger.entries.get(uid)
        return entry.record.job if entry else None

    def poll_soon(self, uid: str) -> None:
        if uid in self._ledger.alive:
            self.watcher.hurry(0.2)

    def interrupt(self, uid: str) -> None:
        if entry := self._ledger.alive.get(uid):
            entry.interrupt = True
            self.watcher.hurry()

    def cancel(self, uid: str) -> None:
        entry = self._entry(uid)
        if not entry.record.ending and entry.record.job.phase not in ("ended", "refused"):
            self._end(entry, replace(entry.record, ending="cancelled"))

    def forget(self, uid: str) -> None:
        self.poll_soon(uid)  # if it is alive after all, the next look cancels it as a stray
        entry = self._ledger.entries.get(uid)
        if entry and entry.submitted != math.inf:
            self._room.remove(uid)
        self._ledger.drop(uid)

    @property
    def exhausted(self) -> Cause | None:
        cap = self._settings.core_hours
        if cap is None or self.watcher.usage.core_hours < cap:
            return None
        return Cause("BudgetExhausted", f"the cluster has used its {cap:g} core-hours; raise slurm.core_hours to go on")

    def _entry(self, uid: str) -> Entry:
        return self._ledger.entries.get(uid) or self._ledger.add(Entry(self._locate(uid), JobRecord(Job("held"))))

    def _end(self, entry: Entry, record: JobRecord) -> None:
        if record.alive:
            self.watcher.hurry()
        elif entry.submitted != math.inf:
            record = replace(record, job=Job("ended"))
        self._ledger.update(entry, record)

    def _changed(self, key: str) -> None:
        self._line_up(self._ledger.entries[key])
        self._on_change(key)

    def _line_up(self, entry: Entry) -> None:
        """Keep the waiting room in step with the record."""
        if entry.submitted == math.inf:
            return
        if entry.record.job.phase == "held" and entry.request:
            self._room.add(entry.key, entry.request, persist=entry.record.persist)
        else:
            self._room.remove(entry.key)
        self._alarm.ring()

    def _explain(self, key: str, cause: Cause) -> None:
        entry = self._ledger.entries.get(key)
        if entry and entry.record.job.cause != cause:
            entry.record = replace(entry.record, job=Job("held", cause=cause))
            self._on_change(key)

    def _looked(self, rows: list[Row] | Unreachable) -> None:
        before = self._live_jobs
        self._live_jobs = None if isinstance(rows, Unreachable) else sum(not row.over for row in rows)
        if self._live_jobs is not None and (before is None or self._live_jobs < before):
            self._room.reopen(_AWAY if before is None else _FULL)
            self._alarm.ring()
        if cause := self.exhausted:
            for entry in [entry for entry in self._ledger.alive.values() if not entry.record.ending]:
                self._end(entry, replace(entry.record, job=replace(entry.record.job, cause=cause), ending="overruled"))

    async def _learn_site(self) -> None:
        if site := await self._scheduler.site():
            self.site, self._knows_site = site, True

    async def _submit_all(self) -> None:
        cap = self._settings.max_jobs
        at_cap = Cause("JobCap", f"waiting for one of the cluster's jobs to end: slurm.max_jobs is {cap}")
        while True:
            if cause := self.exhausted or (at_cap if len(self._ledger.alive) >= cap else None):
                self._room.hold(cause)
                await self._alarm.wait()
            elif isinstance(turn := self._room.next(now()), str):
                await self._submit(self._ledger.entries[turn])
            else:
                await self._alarm.wait(turn)

    async def _submit(self, entry: Entry) -> None:
        request, before = entry.request, entry.submitted
        assert request
        entry.submitted = math.inf
        if not self._knows_site and self._live_jobs is not None and now() >= self._ask_site_at:
            self._ask_site_at = now() + 60
            await self._learn_site()
        try:
            if entry.prepare:
                await entry.prepare()
            write_atomically(entry.folder.script, self._script(entry.folder, request).encode(), mode=0o700)
            write_record(entry.folder.job, replace(entry.record, job=Job("queued")))
        except OSError as error:
            record = self._hold(entry, "request", unwritable(entry.folder, error))
        except HpkError as error:
            record = self._refuse(entry, Cause("InvalidTemplate", str(error)))
        else:
            reply = await self._scheduler.submit(entry.folder, request.name, timed_flags(request, self.site))
            record = self._answered(entry, reply)
        entry.submitted = now() if record.alive else before
        if record.alive:
            if record.job.id or self._live_jobs is not None:  # while Slurm is away, the polls stay slow
                self.watcher.hurry(1.0)
        elif record.ending:
            record = replace(record, job=Job("ended"))
        elif record.job.phase == "held":
            keep_job(entry.folder, record)
        if self._ledger.entries.get(entry.key) is not entry:
            self._room.remove(entry.key)
        self._ledger.update(entry, record)

    def _answered(self, entry: Entry, reply: Reply) -> JobRecord:
        if reply.kind == "accepted":
            log.info("submitted job %s for %s", reply.text, entry.key)
            self._room.accepted(entry.key)
            return replace(entry.record, job=Job("queued", reply.text, "PENDING"))
        if reply.kind == "refused":
            return self._refuse(entry, Cause(REFUSED, f"Slurm refused the job: {with_advice(reply.text)}"))
        if reply.kind == "doubt":
            record = self._hold(entry, "all", Cause(_AWAY, f"Slurm did not answer: {reply.text}"))
            return replace(record, job=replace(record.job, phase="queued"))
        return self._hold(entry, "limit", Cause(_FULL, f"waiting for room in Slurm's queue: {with_advice(reply.text)}"))

    def _refuse(self, entry: Entry, cause: Cause) -> JobRecord:
        if entry.record.persist:
            return self._hold(entry, "request", cause)
        return replace(entry.record, job=Job("refused", cause=cause))

    def _hold(self, entry: Entry, scope: Scope, cause: Cause) -> JobRecord:
        self._room.block(entry.key, scope, cause, now())
        return replace(entry.record, job=Job("held", cause=cause))
