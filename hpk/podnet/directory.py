"""An agent's copy of the entries that it has needed. They come over the link, or else from the state folder."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from hpk.base import records
from hpk.base.threads import in_thread
from hpk.model.messages import DirectoryReset, EntryMessage, EntryWanted, Message
from hpk.model.network import DirectoryEntry
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder

LINK_WAIT = 0.5  # for the kubelet's answer, before the file is read
LINK_LIFE = 30  # Changes are pushed, so this only limits the harm of a link that has died unnoticed.
FILE_LIFE = 2
CAPACITY = 4096

Send = Callable[[Message], object]  # sends on the link


class UnknownError(Exception):
    """The key must be fetched first."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class _Slot:
    def __init__(self) -> None:  # A dataclass would add half a millisecond to every agent's start.
        self.entry: DirectoryEntry | None = None
        self.expires = 0.0
        self.changed = asyncio.Event()
        self.fetching: asyncio.Task[None] | None = None


class Directory:
    """`get` and `last_known` are for any thread, and the rest for the event loop."""

    def __init__(self, folder: ClusterFolder, send: Send | None) -> None:
        """Without `send` there is no link, and all entries come from the state folder."""
        self.on_change: Callable[[str, DirectoryEntry], None] = lambda key, entry: None
        self._folder, self._send = folder, send or (lambda message: None)
        self._slots: dict[str, _Slot] = {}
        self._answering = send is not None

    def get(self, key: str) -> DirectoryEntry:
        slot = self._slots.get(key)
        if not slot or slot.entry is None or slot.expires < time.monotonic():
            raise UnknownError(key)
        return slot.entry

    def last_known(self, key: str) -> DirectoryEntry:
        """The entry, however old it is."""
        slot = self._slots.get(key)
        return (slot and slot.entry) or DirectoryEntry()

    async def fetch(self, key: str) -> DirectoryEntry:
        """Bring the entry up to date. Concurrent calls share one request."""
        slot = self._slot(key)
        if not slot.fetching or slot.fetching.done():
            slot.fetching = asyncio.create_task(self._refresh(key, slot))
        await asyncio.shield(slot.fetching)
        return slot.entry or DirectoryEntry()

    async def lookup(self, key: str) -> DirectoryEntry:
        try:
            return self.get(key)
        except UnknownError:
            return await self.fetch(key)

    async def follow(self, key: str) -> None:
        """Keep an entry up to date for ever. Only a silent link makes this read the file."""
        while True:
            await self.fetch(key)
            await asyncio.sleep(LINK_LIFE if self._answering else FILE_LIFE)

    async def changed(self, key: str, timeout: float) -> None:
        """Wait for news of the key, or for the time to pass."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._slot(key).changed.wait(), timeout)

    def read(self, key: str) -> DirectoryEntry | None:
        """The entry in the state folder, or None if the file cannot be read just now."""
        try:
            return read_record(self._folder.network / key, DirectoryEntry) or DirectoryEntry()
        except (OSError, records.BadRecordError):
            return None

    def receive(self, message: Message) -> None:
        if isinstance(message, DirectoryReset):
            self._answering = True
            for key in self._slots:
                self._send(EntryWanted(key))
        elif isinstance(message, EntryMessage) and message.key in self._slots:
            self._answering = True
            self._store(message.key, self._slots[message.key], message.entry, LINK_LIFE)

    def _slot(self, key: str) -> _Slot:
        if key not in self._slots:
            if len(self._slots) >= CAPACITY:
                del self._slots[next(iter(self._slots))]
            self._slots[key] = _Slot()
        return self._slots[key]

    async def _refresh(self, key: str, slot: _Slot) -> None:
        news = slot.changed
        self._send(EntryWanted(key))
        if self._answering:
            await self.changed(key, LINK_WAIT)
        if not news.is_set():
            self._answering = False
            entry = await in_thread(self.read, key)
            if not news.is_set():  # An answer on the link is never older than the file.
                self._store(key, slot, entry or slot.entry or DirectoryEntry(), FILE_LIFE)

    def _store(self, key: str, slot: _Slot, entry: DirectoryEntry, life: float) -> None:
        old, slot.entry, slot.expires = slot.entry, entry, time.monotonic() + life
        slot.changed.set()
        slot.changed = asyncio.Event()
        if entry != old:
            self.on_change(key, entry)
