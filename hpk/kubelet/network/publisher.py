"""Publishes the entries of hpk.podnet.protocol: to the agents that asked for them, and to the state folder."""

import asyncio
import logging
from pathlib import Path

from hpk.base import records
from hpk.base.records import Json
from hpk.link.server import LinkServer
from hpk.podnet.protocol import HELLO, PREFIX, Entry
from hpk.state.files import read_record, write_record

log = logging.getLogger(__name__)

NOTHING = Entry()
WRITE_PAUSE = 0.1
RETRY_PAUSE = 5


class Publisher:
    def __init__(self, folder: Path, links: LinkServer) -> None:
        self.entries: dict[str, Entry] = {}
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
                    self.entries[path.name] = read_record(path, Entry) or NOTHING
                except records.BadRecordError as error:
                    log.warning("%s", error)
        self._inherited = set(self.entries)

    def drop_inherited(self) -> None:
        for key in list(self._inherited):
            self.publish(key, NOTHING)

    def publish(self, key: str, entry: Entry) -> None:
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

    def receive(self, asker: str, message: Json) -> None:
        kind = message["type"]
        if kind.startswith(PREFIX):
            key = kind.removeprefix(PREFIX)
            self._askers.setdefault(key, set()).add(asker)
            self._asked.setdefault(asker, set()).add(key)
            self._tell({asker}, key)
        elif kind == "connected":
            self._links.send(asker, {"type": HELLO})
        elif kind == "disconnected":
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

    def _write(self, batch: dict[str, Entry | None]) -> None:
        for key, entry in batch.items():
            if entry:
                write_record(self._folder / key, entry)
            else:
                (self._folder / key).unlink(missing_ok=True)

    def _tell(self, askers: set[str], key: str) -> None:
        if askers:
            message = {"type": PREFIX + key, "entry": records.to_json(self.entries.get(key, NOTHING))}
            for asker in askers:
                self._links.send(asker, message)
