"""NetworkPolicy and the cluster's egress rules: what they say, and what they decide."""

from collections.abc import Iterable
from dataclasses import field

from hpk.base.addresses import within
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.model.selectors import selects


@frozen
class PodIdentity:
    """What a policy can say about a pod."""

    namespace: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    namespace_labels: dict[str, str] = field(default_factory=dict)
    ports: tuple[tuple[str, str, int], ...] = ()  # name, protocol, number


@frozen
class Ports:
    protocol: str
    first: int = 0
    last: int = 65535
    name: str = ""  # of one of the server's ports, in the place of numbers

    def covers(self, protocol: str, port: int, server: PodIdentity | None) -> bool:
        if protocol != self.protocol:
            return False
        if self.name:
            return server is not None and (self.name, protocol, port) in server.ports
        return self.first <= port <= self.last


@frozen
class Party:
    """The far end that a rule allows: a range of addresses, or else some pods."""

    cidr: str = ""
    excepted: tuple[str, ...] = ()
    namespace: str = ""  # if empty, any that the namespace selector matches
    namespace_selector: Json = field(default_factory=dict)
    pod_selector: Json = field(default_factory=dict)

    def covers(self, ip: str, pod: PodIdentity | None) -> bool:
        if self.cidr:
            return within(ip, self.cidr) and not any(within(ip, cidr) for cidr in self.excepted)
        return (
            pod is not None
            and self.namespace in ("", pod.namespace)
            and selects(self.namespace_selector, pod.namespace_labels)
            and selects(self.pod_selector, pod.labels)
        )


@frozen
class Rule:
    parties: tuple[Party, ...] = ()  # empty for everyone
    ports: tuple[Ports, ...] = ()  # empty for every port and protocol

    def covers(self, protocol: str, port: int, ip: str, other: PodIdentity | None, server: PodIdentity | None) -> bool:
        return (not self.ports or any(entry.covers(protocol, port, server) for entry in self.ports)) and (
            not self.parties or any(party.covers(ip, other) for party in self.parties)
        )


@frozen
class Policy:
    """All that applies to one pod. A direction is None while no NetworkPolicy isolates the pod in it."""

    ingress: tuple[Rule, ...] | None = None
    egress: tuple[Rule, ...] | None = None
    outside: tuple[tuple[bool, Rule], ...] = ()  # the cluster's egress rules, each with its verdict
    own: PodIdentity = PodIdentity()

    def lets_in(self, protocol: str, port: int, ip: str, client: PodIdentity | None) -> bool:
        return self.ingress is None or any(rule.covers(protocol, port, ip, client, self.own) for rule in self.ingress)

    def lets_out(self, protocol: str, port: int, ip: str, server: PodIdentity | None) -> bool:
        return self.egress is None or any(rule.covers(protocol, port, ip, server, server) for rule in self.egress)

    def lets_leave(self, protocol: str, port: int, ip: str) -> bool:
        return next((verdict for verdict, rule in self.outside if rule.covers(protocol, port, ip, None, None)), True)


def identity_of(pod: Json, namespace_labels: dict[str, str]) -> PodIdentity:
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    ports = tuple(
        (port["name"], port.get("protocol", "TCP"), port["containerPort"])
        for container in containers
        for port in container.get("ports", ())
        if "name" in port
    )
    return PodIdentity(pod["metadata"]["namespace"], pod["metadata"].get("labels", {}), namespace_labels, ports)


def policy_for(pod: PodIdentity, policies: Iterable[Json], outside: tuple[tuple[bool, Rule], ...]) -> Policy:
    """Join the NetworkPolicy objects that select the pod."""
    rules: dict[str, list[Rule]] = {}
    for policy in policies:
        spec = policy["spec"]
        if policy["metadata"]["namespace"] == pod.namespace and selects(spec.get("podSelector", {}), pod.labels):
            for direction in map(str.lower, spec["policyTypes"]):
                rules.setdefault(direction, []).extend(_rule(rule, pod.namespace) for rule in spec.get(direction, ()))
    ingress, egress = (tuple(rules[name]) if name in rules else None for name in ("ingress", "egress"))
    return Policy(ingress, egress, outside, PodIdentity(ports=pod.ports))


def _rule(rule: Json, namespace: str) -> Rule:
    parties = rule.get("from") or rule.get("to") or ()
    return Rule(tuple(_party(party, namespace) for party in parties), tuple(map(_ports, rule.get("ports") or ())))


def _party(party: Json, namespace: str) -> Party:
    if block := party.get("ipBlock"):
        return Party(block["cidr"], tuple(block.get("except", ())))
    return Party(
        namespace="" if "namespaceSelector" in party else namespace,
        namespace_selector=party.get("namespaceSelector", {}),
        pod_selector=party.get("podSelector", {}),
    )


def _ports(entry: Json) -> Ports:
    protocol, port = entry.get("protocol", "TCP"), entry.get("port")
    if isinstance(port, str):
        return Ports(protocol, name=port)
    return Ports(protocol) if port is None else Ports(protocol, port, entry.get("endPort") or port)
