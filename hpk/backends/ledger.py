"""The one table of all jobs and steps. Every change goes through it, and it stores and announces the change."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from hpk.backends.disk import Writer
from hpk.backends.interface import Prepare
from hpk.backends.record import JobRecord, is_over, store_job
from hpk.base.backoff import longer
from hpk.base.tasks import now
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.state.layout import PodFolder

T = TypeVar("T")


@dataclass(eq=False)
class Entry:
    folder: PodFolder
    record: JobRecord
    step: bool  # whether pools/ runs it, rather than jobs/
    announced: Job  # what the kubelet has been told
    stored: JobRecord | None  # what job.json holds once the writes under way have landed
    submitted: float  # when the last submission returned, on the loop's clock
    request: JobRequest | None = None  # This and the next two are dropped once the job runs, to save memory.
    prepare: Prepare | None = None
    submitted_as: JobRequest | None = None  # the request of the last submission
    starting: bool = False  # It is between `begin` and `finish`.
    postponed: bool = False  # It stays out of the waiting line for `delay` seconds.
    barred: bool = False  # It stays out of the waiting line while its owner backs off.
    needs_all_nodes: bool = False  # Slurm could not run it without the nodes that hpk would avoid.
    delay: float = 0
    waiting_since: float = 0
    ends_at: float | None = None  # the time limit of a job that runs, in seconds since the epoch
    interrupt: bool = False
    forgotten: bool = False

    @property
    def key(self) -> str:
        return self.folder.uid

    @property
    def outdated(self) -> bool:
        """Whether the request has changed since the last submission. After a restart, that must be assumed."""
        return self.request is not None and self.request != self.submitted_as

    def submitted_before(self, moment: float) -> bool:
        """Whether a poll that began at that moment can say anything about this entry."""
        return not self.starting and not self.forgotten and self.submitted < moment


class Ledger:
    """`on_update` gets each changed entry and its former record at once. `on_change` gets keys for the kubelet."""

    def __init__(self, on_update: Callable[[Entry, JobRecord], None], on_change: Callable[[str], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self.live_jobs: dict[str, Entry] = {}
        self.live_steps: dict[str, Entry] = {}
        self.booked: dict[str, dict[str, Entry]] = {}  # by pool, the steps that are starting or alive in it
        self.writer = Writer()
        self._on_update, self._on_change = on_update, on_change

    def add(self, folder: PodFolder, stored: JobRecord | None = None, *, step: bool = False) -> Entry:
        """A new entry that is held, or one that an earlier kubelet has `stored`."""
        record = stored or JobRecord(Job("held"))
        # An sbatch or srun of the earlier kubelet may still be under way.
        submitted = now() if stored and (step or not stored.job.id) else -math.inf
        entry = self.entries[folder.uid] = Entry(folder, record, step, record.job, stored, submitted)
        self._index(entry, record)
        return entry

    def ensure(self, entry: Entry, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        if not entry.record.ending and _may_start(entry.record.job):
            entry.prepare = prepare
            if entry.request != request:
                entry.request, entry.record = request, replace(entry.record, persist=persist)
                entry.postponed = False
                self._on_update(entry, entry.record)

    def cancel(self, entry: Entry) -> None:
        if not entry.record.ending and not is_over(entry.record.job):
            self._apply(entry, replace(entry.record, ending="cancelled"))

    def forget(self, entry: Entry) -> None:
        entry.forgotten = True
        del self.entries[entry.key]
        self._index(entry, entry.record)
        self._on_update(entry, entry.record)

    def update(self, entry: Entry, record: JobRecord) -> None:
        if record != entry.record:
            self._apply(entry, record)

    def set_end(self, entry: Entry, ends_at: float | None) -> None:
        """Each poll gives a slightly different time, so only a limit that someone has changed counts as news."""
        if abs((ends_at or 0) - (entry.ends_at or 0)) > 10:
            entry.ends_at = ends_at
            self._on_change(entry.key)

    def make_job(self, entry: Entry) -> None:
        """Give a pod that waits for a pool a job of its own instead."""
        entry.step = False
        self._apply(entry, replace(entry.record, job=Job("held")))

    def bar(self, entry: Entry, cause: Cause | None) -> None:
        """Keep a held entry out of the line for this cause, or with None let it in."""
        if not entry.barred or entry.record.job.cause != cause:
            entry.barred = cause is not None
            self._apply(entry, replace(entry.record, job=Job("held", cause=cause)))

    def begin(self, entry: Entry, record: JobRecord) -> None:
        """Open an attempt to start the entry. It cannot end before `finish`, so its folder stays until then."""
        entry.starting, entry.submitted_as = True, entry.request
        self._apply(entry, record)

    async def stage(self, entry: Entry, record: JobRecord, write: Callable[[], T]) -> T | None:
        """Have the folder prepared, and call `write`, which stores `record`. None if the job is no longer wanted."""
        if entry.prepare:
            await entry.prepare()
        if entry.record.ending or entry.forgotten:
            return None
        entry.stored = record
        return await self.writer.write(entry.key, lambda: None if entry.forgotten else write())

    def finish(self, entry: Entry, record: JobRecord) -> None:
        entry.starting = False
        if record.ending and not record.alive:
            record = replace(record, job=Job("ended"))
        if record.alive:
            entry.submitted, entry.delay = now(), 0
        self._apply(entry, record)

    def postpone(self, entry: Entry, trouble: Cause | OSError) -> JobRecord:
        """Take the entry out of the line for a while, lest it block the others. Returns the record for `finish`."""

        def resume() -> None:
            entry.postponed = False
            self._on_update(entry, entry.record)

        if isinstance(trouble, OSError):
            trouble = Cause("StateFolderError", f"cannot write to {entry.folder.root.parent}: {trouble.strerror}")
        entry.postponed, entry.delay = True, longer(entry.delay, 2, 60)
        asyncio.get_running_loop().call_later(entry.delay, resume)
        return replace(entry.record, job=Job("held", cause=trouble))

    def _apply(self, entry: Entry, record: JobRecord) -> None:
        if entry.forgotten:
            return
        if record.job.phase == "held" and not entry.starting:
            record = replace(record, job=Job("ended") if record.ending else record.job, pool="", bookings=())
            record = replace(record, steered=False, ticket="", forked=False)
        old, entry.record = entry.record, record
        self._index(entry, old)
        if not _may_start(record.job):
            entry.request = entry.prepare = entry.submitted_as = None
        stored = None if record.job.phase == "held" else record
        if stored != entry.stored and not entry.starting:
            # A failed write loses nothing: after a restart, the older record leads to the same conclusion.
            entry.stored = stored
            self.writer.write_soon(entry.key, lambda: None if entry.forgotten else store_job(entry.folder, stored))
        self._on_update(entry, old)
        if is_over(record.job):
            # The kubelet may now remove the folder or use it again, so no write may still be on its way there.
            self.writer.after(entry.key, lambda: self._announce(entry))
        else:
            self._announce(entry)

    def _announce(self, entry: Entry) -> None:
        if entry.announced != entry.record.job and not entry.forgotten:
            entry.announced = entry.record.job
            self._on_change(entry.key)

    def _index(self, entry: Entry, old: JobRecord) -> None:
        record, live = entry.record, self.live_steps if entry.step else self.live_jobs
        if record.alive and not entry.forgotten:
            live[entry.key] = entry
        else:
            live.pop(entry.key, None)
        if self.booked.get(old.pool, {}).pop(entry.key, None) and not self.booked[old.pool]:
            del self.booked[old.pool]
        if record.pool and (record.alive or entry.starting) and not entry.forgotten:
            self.booked.setdefault(record.pool, {})[entry.key] = entry


def _may_start(job: Job) -> bool:
    """A job that never ran can be lost with slurmctld, and a step without an id may never have been created."""
    return job.phase in ("held", "queued") or (job.phase == "running" and not job.id)
