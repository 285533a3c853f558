"""Who holds which address of the pod network: pods, the nodes of parallel jobs, and shells."""

from dataclasses import dataclass, field

from hpk.base.addresses import number_of, span, text_of
from hpk.kubelet.network.publisher import NOTHING, Publisher
from hpk.model.cause import RefusedError
from hpk.model.network import AgentContact, DirectoryEntry, Peer
from hpk.model.policy import Identity


@dataclass
class _Member:
    ips: tuple[str, ...]
    identity: Identity | None = None  # unknown between a restart and the pod's next plan
    contacts: dict[int, AgentContact] = field(default_factory=dict)  # by index into `ips`


class Members:
    def __init__(self, cidr: str, publisher: Publisher) -> None:
        self.owners: dict[str, str] = {}  # by address
        self._cidr, self._publisher = cidr, publisher
        self._range = span(cidr)[2:-1]  # the first is the gateway's
        self._last = -1
        self._members: dict[str, _Member] = {}

    def adopt(self, owner: str, ips: tuple[str, ...]) -> None:
        if owner not in self._members:
            self._members[owner] = _Member(ips)
            self.owners.update(dict.fromkeys(ips, owner))
            held = [self._range.index(number) for number in map(number_of, ips) if number in self._range]
            self._last = max([self._last, *held])

    def assign(self, owner: str, count: int) -> tuple[str, ...]:
        """The owner's addresses: the same on each call."""
        if owner not in self._members:
            ips = self._free(count)
            self._members[owner] = _Member(ips)
            self.owners.update(dict.fromkeys(ips, owner))
        return self._members[owner].ips

    def identify(self, owner: str, identity: Identity) -> None:
        self._members[owner].identity = identity
        self._publish(self._members[owner])

    def locate(self, owner: str, index: int, contact: AgentContact) -> None:
        member = self._members.get(owner)
        if member and index < len(member.ips) and member.contacts.get(index) != contact:
            member.contacts[index] = contact
            self._publish(member)

    def release(self, owner: str) -> None:
        for ip in self._members.pop(owner, _Member(())).ips:
            if self.owners.get(ip) == owner:  # a site's CNI may have given it to another pod already
                del self.owners[ip]
                self._publisher.publish(ip, NOTHING)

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

    def _publish(self, member: _Member) -> None:
        if member.identity:
            for index, contact in member.contacts.items():
                self._publisher.publish(member.ips[index], DirectoryEntry(peer=Peer(contact, member.identity)))
