"""The kubelet's side of the directory that hpk.podnet.protocol describes.

DirectoryPublisher gets entries to the agents that asked for them, and to the state folder. Members hands out the
addresses of the pod network, and publishes where each can be reached.
"""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path

from hpk.base import records
from hpk.base.addresses import number_of, span, text_of
from hpk.base.threads import in_thread
from hpk.link.server import LinkServer
from hpk.model.cause import RefusedError
from hpk.model.messages import Connected, DirectoryReset, Disconnected, EntryMessage, EntryWanted, Message
from hpk.model.network import AgentContact, DirectoryEntry, Peer
from hpk.model.policy import PodIdentity
from hpk.state.files import read_record, write_record

log = logging.getLogger(__name__)

NOTHING = DirectoryEntry()
WRITE_PAUSE = 0.1
RETRY_PAUSE = 5


def read_entries(folder: Path) -> dict[str, DirectoryEntry]:
    """Returns what the last kubelet published. This blocks."""
    folder.mkdir(mode=0o700, exist_ok=True)
    entries = {}
    for path in folder.iterdir():
        if not path.name.startswith(".") and path.suffix != ".json":
            try:
                entries[path.name] = read_record(path, DirectoryEntry) or NOTHING
            except records.BadRecordError as error:
                log.warning("%s", error)
    return entries


class DirectoryPublisher:
    def __init__(self, folder: Path, links: LinkServer) -> None:
        self.entries: dict[str, DirectoryEntry] = {}
        self._folder, self._links = folder, links
        self._inherited: set[str] | None = None  # the keys that only the last kubelet has published
        self._unwritten: set[str] = set()
        self._changed = asyncio.Event()
        self._askers: dict[str, set[str]] = {}  # by key
        self._asked: dict[str, set[str]] = {}  # by asker

    def inherit(self, entries: dict[str, DirectoryEntry]) -> None:
        """Go on serving the last kubelet's entries, so that running pods notice no gap."""
        self._inherited = entries.keys() - self._unwritten
        self.entries |= {key: entries[key] for key in self._inherited}

    def drop_inherited(self) -> None:
        for key in list(self._inherited or ()):
            self.publish(key, NOTHING)

    def publish(self, key: str, entry: DirectoryEntry) -> None:
        if self._inherited is not None:  # Until then, the key may have a file that is not known here.
            self._inherited.discard(key)
            if self.entries.get(key, NOTHING) == entry:
                return
        if entry == NOTHING:
            self.entries.pop(key, None)
        else:
            self.entries[key] = entry
        self._unwritten.add(key)
        self._changed.set()
        self._send(self._askers.get(key, set()), key)

    def receive(self, asker: str, message: Message) -> None:
        if isinstance(message, EntryWanted):
            key = message.key
            self._askers.setdefault(key, set()).add(asker)
            self._asked.setdefault(asker, set()).add(key)
            self._send({asker}, key)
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
                await in_thread(self._write, batch)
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

    def _send(self, askers: set[str], key: str) -> None:
        for asker in askers:
            self._links.send(asker, EntryMessage(key, self.entries.get(key, NOTHING)))


@dataclass
class _Holding:
    """The addresses of one pod or shell. A parallel job has one for each of its nodes."""

    ips: tuple[str, ...]
    identity: PodIdentity | None = None  # unknown between a restart and the pod's next plan
    contacts: dict[int, AgentContact] = field(default_factory=dict)  # by index into `ips`


class Members:
    def __init__(self, cidr: str, publisher: DirectoryPublisher) -> None:
        self.owners: dict[str, str] = {}  # by address
        self.assigned = asyncio.Event()  # set whenever an address is given out
        self._cidr, self._publisher = cidr, publisher
        self._range = span(cidr)[2:-1]  # The first usable address is the gateway's.
        self._last = -1
        self._members: dict[str, _Holding] = {}

    def adopt(self, owner: str, ips: tuple[str, ...]) -> None:
        if owner not in self._members:
            self._members[owner] = _Holding(ips)
            self.owners.update(dict.fromkeys(ips, owner))
            held = [self._range.index(number) for number in map(number_of, ips) if number in self._range]
            self._last = max([self._last, *held])

    def assign(self, owner: str, count: int) -> tuple[str, ...]:
        """Returns the owner's addresses, which are the same on each call."""
        if owner not in self._members:
            ips = self._free(count)
            self._members[owner] = _Holding(ips)
            self.owners.update(dict.fromkeys(ips, owner))
            self.assigned.set()
        return self._members[owner].ips

    def addresses(self) -> dict[str, tuple[str, ...]]:
        return {owner: member.ips for owner, member in self._members.items()}

    def skip_ahead(self) -> None:
        """For when a pod's address is unknown. They are given out in order, so it is near those that are known."""
        self._last += len(self._range) // 2

    def identify(self, owner: str, identity: PodIdentity) -> None:
        self._members[owner].identity = identity
        self._publish(self._members[owner])

    def locate(self, owner: str, index: int, contact: AgentContact) -> None:
        member = self._members.get(owner)
        if member and index < len(member.ips) and member.contacts.get(index) != contact:
            member.contacts[index] = contact
            self._publish(member)

    def vacate(self, owner: str) -> None:
        """The owner keeps its addresses, but nothing answers at them until it is located again."""
        if member := self._members.get(owner):
            member.contacts.clear()
            for ip in member.ips:
                self._publisher.publish(ip, NOTHING)

    def release(self, owner: str) -> tuple[str, ...]:
        """Returns the addresses that it frees. A site's CNI may have given one to another pod already."""
        freed = tuple(ip for ip in self._members.pop(owner, _Holding(())).ips if self.owners.get(ip) == owner)
        for ip in freed:
            del self.owners[ip]
            self._publisher.publish(ip, NOTHING)
        return freed

    def _free(self, count: int) -> tuple[str, ...]:
        """Go round the range, so that an address comes back as late as possible."""
        ips: list[str] = []
        for _ in self._range:
            self._last = (self._last + 1) % len(self._range)
            ip = text_of(self._range[self._last])
            if ip not in self.owners and ip not in self._publisher.entries:
                ips.append(ip)
                if len(ips) == count:
                    return tuple(ips)
        raise RefusedError("OutOfAddresses", f"every address of network.pod_cidr ({self._cidr}) is in use")

    def _publish(self, member: _Holding) -> None:
        if member.identity:
            for index, contact in member.contacts.items():
                self._publisher.publish(member.ips[index], DirectoryEntry(peer=Peer(contact, member.identity)))
