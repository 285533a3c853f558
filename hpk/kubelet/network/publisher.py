"""Publishes the entries of hpk.podnet.protocol: to the agents that asked for them, and to the state folder."""

import asyncio
import logging
from pathlib import Path

from hpk.base import records
from hpk.link.server import LinkServer
from hpk.model.messages import Connected, DirectoryReset, Disconnected, EntryMessage, EntryWanted, Message
from hpk.model.network import DirectoryEntry
from hpk.state.files import read_record, write_record

log = logging.getLogger(__name__)

NOTHING = DirectoryEntry()
WRITE_PAUSE = 0.1
RETRY_PAUSE = 5


class Publisher:
    def __init__(self, folder: Path, links: LinkServer) -> None:
        self.entries: dict[str, DirectoryEntry] = {}
        self._folder, self._links = folder, links
        self._inherited: set[str] = set()
        self._unwritten: set[str] = set()
        self._changed = asyncio.Event()
        self._askers: dict[str, set[str]] = {}  # by key
        self._asked: dict[str, set[str]] = {}  # by asker

    def inherit(self) -> None:
        """Go on serving what the last kubelet published, so that running pods notice no gap."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for path in self._folder.iterdir():
            if not path.name.startswith(".") and path.suffix != ".json":
                try:
                    self.entries[path.name] = read_record(path, DirectoryEntry) or NOTHING
                except records.BadRecordError as error:
                    log.warning("%s", error)
        self._inherited = set(self.entries)

    def drop_inherited(self) -> None:
        for key in list(self._inherited):
            self.publish(key, NOTHING)

    def publish(self, key: str, entry: DirectoryEntry) -> None:
        self._inherited.discard(key)
        if self.entries.get(key, NOTHING) == entry:
            return
        if entry == NOTHING:
            del self.entries[key]
        else:
            self.entries[key] = entry
        self._unwritten.add(key)
        self._changed.set()
        self._tell(self._askers.get(key, set()), key)

    def receive(self, asker: str, message: Message) -> None:
        if isinstance(message, EntryWanted):
            key = message.key
            self._askers.setdefault(key, set()).add(asker)
            self._asked.setdefault(asker, set()).add(key)
            self._tell({asker}, key)
        elif isinstance(message, Connected):
            self._links.send(asker, DirectoryReset())
        elif isinstance(message, Disconnected):
            for key in self._asked.pop(asker, ()):
                self._askers[key].discard(asker)
                if not self._askers[key]:
                    del self._askers[key]

    async def write_files(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            batch = {key: self.entries.get(key) for key in self._unwritten}
            self._unwritten.clear()
            try:
                await asyncio.to_thread(self._write, batch)
            except OSError as error:
                log.warning("cannot write to %s: %s", self._folder, error)
                self._unwritten.update(batch)
                self._changed.set()
                await asyncio.sleep(RETRY_PAUSE)
            await asyncio.sleep(WRITE_PAUSE)

    def _write(self, batch: dict[str, DirectoryEntry | None]) -> None:
        for key, entry in batch.items():
            if entry:
                write_record(self._folder / key, entry)
            else:
                (self._folder / key).unlink(missing_ok=True)

    def _tell(self, askers: set[str], key: str) -> None:
        for asker in askers:
            self._links.send(asker, EntryMessage(key, self.entries.get(key, NOTHING)))
