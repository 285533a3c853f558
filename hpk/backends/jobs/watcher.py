"""Follows all of a cluster's jobs with one shared look at the queue."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from hpk.backends.jobs.follow import Sight, follow
from hpk.backends.jobs.queue import JobQueue
from hpk.backends.jobs.usage import keep_usage, read_usage
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pacing import Polling
from hpk.backends.record import claimant, tail
from hpk.base.tasks import Alarm, now
from hpk.slurm.replies import Row, Unreachable
from hpk.state.layout import ClusterFolder

DOUBT = 8.0  # seconds for a busy slurmctld to show a job whose reply was lost; a later one becomes a twin


class Watcher:
    """It signals only ids that a look has just shown to be this cluster's, so the user's other jobs are safe."""

    def __init__(self, folder: ClusterFolder, scheduler: JobQueue, ledger: Ledger, idle: Callable[[], bool]) -> None:
        self.usage = read_usage(folder)
        self.listeners: list[Callable[[list[Row] | Unreachable], None]] = []
        self.strays = 0  # live jobs of pods that are gone, at the last look
        self.seen_at = -math.inf  # when the last look that succeeded began
        self._folder, self._scheduler, self._ledger, self._idle = folder, scheduler, ledger, idle
        self._polling, self._alarm = Polling(), Alarm()

    def hurry(self, delay: float = 0.0) -> None:
        self._polling.hurry(now() + delay)
        self._alarm.ring()

    async def run(self) -> None:
        while True:
            while now() < self._polling.due:
                await self._alarm.wait(self._polling.due)
            began = now()
            self._polling.begin(began)
            rows = await self._scheduler.queue()
            if not isinstance(rows, Unreachable):
                await self._apply([row for row in rows if row.key], began)
                self.seen_at = began
            for listener in self.listeners:
                listener(rows)
            count = 0 if isinstance(rows, Unreachable) else len(rows)
            self._polling.end(now(), count, idle=self._idle() and not self.strays)

    async def _apply(self, rows: list[Row], began: float) -> None:
        rows = rows + await self._forgotten(rows, began)
        usage = self.usage.after(rows, time.time())
        if usage != self.usage:
            self.usage = usage
            keep_usage(self._folder, usage)
        by_key: dict[str, list[Row]] = defaultdict(list, {key: [] for key in self._ledger.alive})
        for row in rows:
            by_key[row.key].append(row)
        doomed: list[str] = []
        signalled: list[str] = []
        self.strays = 0
        for key, own in by_key.items():
            entry = self._ledger.entries.get(key)
            if not entry or entry.record.job.phase in ("ended", "refused"):
                self.strays += sum(not row.over for row in own)
                doomed += (row.id for row in own if not row.over and row.state != "COMPLETING")
            elif entry.submitted < began:
                doomed += self._follow(entry, own, began)
                signalled += self._to_interrupt(entry)
        await self._scheduler.interrupt(signalled)
        await self._scheduler.cancel(doomed)

    async def _forgotten(self, rows: list[Row], began: float) -> list[Row]:
        """Rows for jobs that ended unseen and that slurmctld has dropped, from accounting or else from their files."""
        listed = {row.key for row in rows}
        gone = {
            job: entry
            for key, entry in self._ledger.alive.items()
            if key not in listed and entry.submitted < began and (job := claimant(entry.folder) or entry.record.job.id)
        }
        known = {row.id: row for row in await self._scheduler.history(list(gone)) if row.over and row.id in gone}
        for job in gone.keys() - known.keys():
            if charge := self.usage.jobs.get(job):
                with contextlib.suppress(OSError):
                    more = max(int(gone[job].folder.exit.stat().st_mtime - charge.at), 0)
                    known[job] = Row(job, "", cpus=charge.cpus, elapsed=charge.elapsed + more)
        return [replace(row, key=gone[job].key) for job, row in known.items()]

    def _follow(self, entry: Entry, rows: list[Row], began: float) -> list[str]:
        old = entry.record
        over = all(row.over for row in rows)
        plain = len(rows) == 1 and not over and rows[0].waiting == (old.job.phase == "queued")
        sight = Sight(
            rows,
            claim="" if plain and rows[0].id == old.job.id else claimant(entry.folder),
            output=tail(entry.folder.output) if over and all(row.state != "COMPLETED" for row in rows) else "",
            traces=over and entry.folder.output.exists(),
            settled=began >= entry.submitted + DOUBT,
        )
        record, doomed = follow(old, sight)
        if (record.job.phase, record.job.state, record.ending) != (old.job.phase, old.job.state, old.ending):
            self._polling.hurry(now() + 1)
        self._ledger.update(entry, record)
        return doomed

    def _to_interrupt(self, entry: Entry) -> list[str]:
        job = entry.record.job
        # Before the claim, the signal could come before the script's trap, and kill it.
        if not entry.interrupt or job.state != "RUNNING" or claimant(entry.folder) != job.id:
            return []
        entry.interrupt = False
        return [job.id]
