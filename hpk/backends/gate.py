"""Keeps the pods of an owner that backs off out of the waiting line, and tells `hpk status` what health.py knows."""

import math
from collections.abc import Callable

from hpk.backends.health import AVOIDED_FOR, FIRST_DELAY, Health
from hpk.backends.ledger import Entry, Ledger
from hpk.base.tasks import Alarm, now
from hpk.base.units import format_duration
from hpk.model.job import Start
from hpk.model.site import Site, hosts_of
from hpk.state import notices
from hpk.state.layout import ClusterFolder

_TOPIC = "starts."


class Gate:
    def __init__(self, folder: ClusterFolder, ledger: Ledger, site: Callable[[], Site]) -> None:
        self._folder, self._ledger, self._site = folder, ledger, site
        self._health, self._alarm = Health(), Alarm()
        self._pods: dict[str, list[Entry]] = {}  # by owner, those that wait here or were let through, the oldest first
        self._posted: dict[str, str] = {}

    def avoided(self) -> frozenset[str]:
        """The nodes to steer clear of. If all nodes fail, the fault is not theirs."""
        failing = frozenset(self._health.avoided(now()))
        hosts = failing and hosts_of(kind for each in self._site().partitions for kind in each.kinds)
        return frozenset() if hosts and hosts <= failing else failing

    def note(self, start: Start) -> None:
        known = start.owner in self._health.owners
        self._health.note(start, now())
        if not known and start.owner in self._health.owners:
            for entry in list(self._ledger.entries.values()):
                if entry.request and entry.request.owner == start.owner and not entry.starting:
                    self.admit(entry, start.owner)
        if start.failure or known or self._posted:
            self._alarm.ring()

    def admit(self, entry: Entry, owner: str) -> None:
        """Hold the entry back if its owner backs off."""
        if (state := self._health.owners.get(owner)) and entry.record.job.phase == "held":
            self._pods.setdefault(owner, []).append(entry)
            self._ledger.bar(entry, state.cause)
            self._alarm.ring()

    async def run(self) -> None:
        self._post({})
        while True:
            self._health.forget_old(now())
            due = min(map(self._serve, list(self._pods)), default=math.inf)
            self._publish()
            await self._alarm.wait(min(due, now() + 5) if self._posted else due)

    def _serve(self, uid: str) -> float:
        """Let through those of the owner's pods whose turn has come. Returns when the next one's comes."""
        owner = self._health.owners.get(uid)
        pods = self._pods[uid] = [each for each in self._pods[uid] if _is_current(each)]
        for entry in [entry for entry in pods if entry.barred]:
            if owner and now() < owner.until:
                self._ledger.bar(entry, owner.cause)
                continue
            if owner and not (entry.request and entry.request.gang):  # A gang's members can only start together.
                owner.let_one_through(now())
            self._ledger.bar(entry, None)
        if not owner or not pods:
            del self._pods[uid]
        return owner.until if owner and any(entry.barred for entry in pods) else math.inf

    def _publish(self) -> None:
        wanted = {
            f"{_TOPIC}owner.{uid}": f"Backing off: {owner.cause.message}"
            for uid, owner in self._health.owners.items()
            if uid in self._pods or now() < owner.failed_at + FIRST_DELAY
        }
        failures = self._health.avoided(now())
        for node in self.avoided() & failures.keys():
            wanted[f"{_TOPIC}node.{node}"] = (
                f"Avoiding node {node} for {format_duration(int(AVOIDED_FOR))} where others will do, since jobs there "
                f"keep ending before a container starts. The last failure: {failures[node]}"
            )
        if wanted != self._posted:
            self._post(wanted)

    def _post(self, wanted: dict[str, str]) -> None:
        self._posted = wanted
        self._ledger.writer.write_soon("notices", lambda: notices.post_only(self._folder, _TOPIC, wanted))


def _is_current(entry: Entry) -> bool:
    return not entry.forgotten and (entry.record.alive or entry.record.job.phase == "held")
