"""The jobs that a back end knows of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hpk.backends.interface import Prepare
from hpk.backends.record import JobRecord, keep_job
from hpk.core.request.job import JobRequest
from hpk.state.layout import PodFolder


@dataclass
class Entry:
    folder: PodFolder
    record: JobRecord
    request: JobRequest | None = None  # only until it has started
    submitted: float = (
        -math.inf
    )  # when the last submission returned, on the loop's clock; infinite while one is under way
    prepare: Prepare | None = None
    interrupt: bool = False

    @property
    def key(self) -> str:
        return self.folder.uid


class Ledger:
    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self.alive: dict[str, Entry] = {}  # those that are queued or running
        self._on_change = on_change

    def add(self, entry: Entry) -> Entry:
        self.entries[entry.key] = entry
        if entry.record.alive:
            self.alive[entry.key] = entry
        return entry

    def drop(self, key: str) -> None:
        self.entries.pop(key, None)
        self.alive.pop(key, None)

    def update(self, entry: Entry, record: JobRecord, *, kept: bool = False) -> None:
        """Stores the record, unless the caller has `kept` it already, and announces a change of the job."""
        old, entry.record = entry.record, record
        if record == old or self.entries.get(entry.key) is not entry:
            return
        if record.alive:
            self.alive[entry.key] = entry
        else:
            self.alive.pop(entry.key, None)
        if record.job.id and record.job.phase != "queued":
            entry.request = None
        if not kept and not old.job.phase == record.job.phase == "held":
            keep_job(entry.folder, record)
        if record.job != old.job:
            self._on_change(entry.key)
