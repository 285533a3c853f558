"""Follows all of a cluster's jobs with one shared poll of the queue, and counts their core-hours."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from hpk.backends.disk import Reader
from hpk.backends.jobs.follow import Snapshot, follow
from hpk.backends.jobs.queue import JobQueue
from hpk.backends.jobs.usage import Usage, load_usage
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pacing import Polling
from hpk.backends.record import Traces, is_over, read_traces
from hpk.base.frozen import frozen
from hpk.base.tasks import Alarm, now
from hpk.config.settings import SlurmSettings
from hpk.model.cause import Cause
from hpk.slurm.replies import Row, Unreachable
from hpk.state.files import write_record
from hpk.state.layout import ClusterFolder, PodFolder

DOUBT = 8.0  # seconds for a busy slurmctld to show a job whose reply was lost; a later one becomes a twin


@frozen
class _Query:
    folder: PodFolder
    ended: bool
    facts: object  # what Slurm said; files that were read before it said so are no evidence


class Watcher:
    """It signals only ids that a poll has just shown to be this cluster's, so the user's other jobs are safe."""

    def __init__(
        self,
        folder: ClusterFolder,
        settings: SlurmSettings,
        queue: JobQueue,
        ledger: Ledger,
        is_unread: Callable[[str], bool],
        on_poll: Callable[[Sequence[Row] | Unreachable], None],
    ) -> None:
        self.usage: Usage | None = None  # None until its file could be read
        self._folder, self._settings, self._queue, self._ledger = folder, settings, queue, ledger
        self._is_unread = is_unread  # whether a key that the ledger lacks may yet turn out to be wanted
        self._on_poll = on_poll
        self._strays = 0  # live jobs of pods that are gone, at the last poll
        self._seen_at = -math.inf  # when the last poll that succeeded began
        self._polling, self._alarm = Polling(), Alarm()
        self._files: Reader[_Query, Traces] = Reader(lambda q: read_traces(q.folder, ended=q.ended), self.hurry)
        self._usage_file = Reader(load_usage, self.hurry)

    def exhausted(self, *, gpus: bool = False) -> Cause | None:
        """Set once a cap forbids all jobs, or with `gpus` those that have GPUs."""
        usage, caps = self.usage or Usage(), self._settings
        if caps.core_hours and usage.core_hours >= caps.core_hours:
            used = f"{caps.core_hours:g} core-hours; raise slurm.core_hours"
        elif gpus and caps.gpu_hours and usage.gpu_hours >= caps.gpu_hours:
            used = f"{caps.gpu_hours:g} GPU-hours; raise slurm.gpu_hours"
        else:
            return None
        return Cause("BudgetExhausted", f"the cluster has used its {used} to go on")

    def no_strays_since(self, moment: float) -> bool:
        return self._seen_at >= moment and not self._strays

    def hurry(self, delay: float = 0.0) -> None:
        self._polling.hurry(now() + delay)
        self._alarm.ring()

    async def start(self) -> None:
        self.usage = self.usage or (await self._usage_file.read({"usage": self._folder})).get("usage")

    async def run(self) -> None:
        while True:
            while now() < self._polling.due:
                await self._alarm.wait(self._polling.due)
            await self.start()
            began = now()
            self._polling.begin(began)
            rows = await self._queue.queue()
            if not isinstance(rows, Unreachable):
                await self._apply([row for row in rows if row.key], began)
                self._seen_at = began
            if self.exhausted(gpus=True):
                self._end_jobs_over_budget()
            self._on_poll(rows)
            idle = not self._strays and all(
                each.step or is_over(each.record.job) for each in self._ledger.entries.values()
            )
            self._polling.end(now(), 0 if isinstance(rows, Unreachable) else len(rows), idle=idle)

    def _end_jobs_over_budget(self) -> None:
        for entry in list(self._ledger.live_jobs.values()):
            record = entry.record
            if not record.ending and (cause := self.exhausted(gpus=record.node_gpus > 0)):
                self._ledger.update(entry, replace(record, job=replace(record.job, cause=cause), ending="overruled"))

    async def _apply(self, rows: list[Row], began: float) -> None:
        by_key: dict[str, list[Row]] = defaultdict(list, {key: [] for key in self._ledger.live_jobs})
        for row in rows:
            by_key[row.key].append(row)
        entries = {key: entry for key in by_key if (entry := self._followed(key)) and entry.submitted_before(began)}
        queries = {key: query for key, entry in entries.items() if (query := _query(entry, by_key[key], began))}
        traces = {key: Traces() for key in entries if key not in queries} | await self._files.read(queries)
        dropped = await self._dropped({key: entry for key, entry in entries.items() if not by_key[key]}, traces)
        for row in dropped:
            by_key[row.key].append(row)
        self._charge(rows + dropped)
        doomed: list[str] = []
        signalled: list[str] = []
        self._strays = 0
        for key, own in by_key.items():
            entry = self._followed(key)
            if entry and entry is entries.get(key) and key in traces and entry.submitted_before(began):
                doomed += self._follow(entry, own, traces[key], began)
                job = entry.record.job
                # Until the agent holds the lock, the signal could come before the script's trap, and kill the script.
                if entry.interrupt and job.state == "RUNNING" and traces[key].holder == job.id:
                    entry.interrupt = False
                    signalled.append(job.id)
            elif entry.record.ending if entry else not self._is_unread(key):
                self._strays += sum(not row.over for row in own)
                doomed += (row.id for row in own if not row.over and row.state != "COMPLETING")
        await self._queue.interrupt(signalled)
        await self._queue.cancel(doomed)

    def _followed(self, key: str) -> Entry | None:
        """None if no job should have this key."""
        entry = self._ledger.entries.get(key)
        return entry if entry and not entry.step and not is_over(entry.record.job) else None

    async def _dropped(self, unlisted: dict[str, Entry], traces: dict[str, Traces]) -> list[Row]:
        """Rows for jobs that ended unseen and that slurmctld has dropped, from accounting or else from their files."""
        found = {key: traces.get(key, Traces()) for key in unlisted}
        keys = {job: key for key, entry in unlisted.items() if (job := found[key].holder or entry.record.job.id)}
        history = await self._queue.history([job for job, key in keys.items() if key in traces])
        known = {row.id: row for row in history if row.over and row.id in keys}
        for job in keys.keys() - known.keys():
            if self.usage and (charge := self.usage.jobs.get(job)):
                more = max(int((found[keys[job]].exited_at or 0) - charge.at), 0)
                known[job] = Row(job, "", cpus=charge.cpus, elapsed=charge.elapsed + more)
        return [replace(row, key=keys[job]) for job, row in known.items()]

    def _charge(self, rows: list[Row]) -> None:
        def node_gpus(key: str) -> int:
            entry = self._ledger.entries.get(key)
            return entry.record.node_gpus if entry else 0

        if self.usage and (usage := self.usage.after(rows, node_gpus, time.time())) != self.usage:
            self.usage = usage
            self._ledger.writer.write_soon("usage", self._store_usage)

    def _store_usage(self) -> None:
        self._folder.slurm.mkdir(mode=0o700, exist_ok=True)
        write_record(self._folder.usage, self.usage)

    def _follow(self, entry: Entry, rows: list[Row], traces: Traces, began: float) -> list[str]:
        old = entry.record
        output = "" if any(row.state == "COMPLETED" for row in rows) else traces.output or ""
        settled = began >= entry.submitted + DOUBT
        has_traces = traces.output is not None
        snapshot = Snapshot(rows, traces.holder, output, has_traces, settled, entry.outdated, time.time())
        record, doomed = follow(old, snapshot)
        entry.needs_all_nodes |= record.steered and record.replacing
        if len({(each.job.phase, each.job.state, each.ending, each.replacing) for each in (old, record)}) > 1:
            self._polling.hurry(now() + 1)
        self._ledger.update(entry, record)
        if row := next((row for row in rows if row.id == record.job.id and row.state == "RUNNING"), None):
            self._ledger.set_end(entry, None if row.left is None else time.time() - (now() - began) + row.left)
        return doomed


def _query(entry: Entry, rows: list[Row], began: float) -> _Query | None:
    """None in the usual case, where the pod's one job is as it was, so that its files need not be read."""
    job, ended = entry.record.job, all(row.over for row in rows)
    usual = len(rows) == 1 and not ended and rows[0].id == job.id and rows[0].waiting == (job.phase == "queued")
    if usual and not entry.interrupt:
        return None
    facts = {(row.id, row.state) for row in rows}, entry.submitted, began >= entry.submitted + DOUBT
    return _Query(entry.folder, ended, facts)
