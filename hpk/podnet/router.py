"""Decides where a pod's new connections go, and which may come in. The overlay and the fast path both ask here."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Literal, TypeVar

from hpk.base.addresses import is_ip, number_of, span, within
from hpk.base.frozen import frozen
from hpk.model.network import DirectoryEntry, NetworkPlan, Peer, Service
from hpk.model.policy import PodIdentity
from hpk.podnet.directory import Directory, UnknownError
from hpk.podnet.protocol import ANY_NODE, FRONTENDS, NODES, frontend_name
from hpk.state.layout import Contact

T = TypeVar("T")

PATIENCE = 3  # seconds to wait for the entry of a pod or a Service that may have been created a moment ago
DNS_PORT, API_PORT = 53, 443
# Policies written for other clusters allow DNS by these labels.
_DNS = PodIdentity(
    "kube-system",
    {"k8s-app": "kube-dns"},
    {"kubernetes.io/metadata.name": "kube-system"},
    (("dns", "UDP", DNS_PORT), ("dns-tcp", "TCP", DNS_PORT)),
)
_NEVER_OUTSIDE = "0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3"


@frozen
class Route:
    """`ip` and `port` are the endpoint's. A relay is a port of the pod's gateway, which the agent serves."""

    kind: Literal["pod", "self", "outside", "relay", "home", "refuse", "drop"]
    ip: str = ""
    port: int = 0
    peer: Peer | None = None


DROP, REFUSE = Route("drop"), Route("refuse")


class Router:
    """`route` and `admits` are for any thread. They raise UnknownError if an entry must be fetched first."""

    def __init__(self, plan: NetworkPlan, directory: Directory, contact: Contact, host_ip: str) -> None:
        self.ip = plan.ip
        self.policy = plan.policy
        self._plan, self._directory = plan, directory
        # As in Kubernetes, a policy may name the API server's own address and port.
        self._api = {(plan.api_ip, API_PORT), *((ip, contact.api_port) for ip in contact.addresses if is_ip(ip))}
        self._nodes = {host_ip, *contact.addresses}  # the pod's hostIP, and the Node's address
        self._pods, self._services = span(plan.pod_cidr), span(plan.service_cidr)
        self._gateway_ip, self._dns_ip = plan.gateway_ip, plan.dns_ip
        self._sticky: dict[tuple[str, str, int], tuple[tuple[str, int], float]] = {}

    def route(self, protocol: str, ip: str, port: int) -> Route:
        if ip == self._dns_ip and port == DNS_PORT:
            allowed = self.policy.lets_out(protocol, port, ip, _DNS)
            return Route("relay", self._gateway_ip, port) if allowed else DROP
        if protocol == "TCP" and (ip, port) in self._api:
            allowed = any(self.policy.lets_out(protocol, port, ip, None) for ip, port in self._api)
            return Route("relay", self._gateway_ip, API_PORT) if allowed else DROP
        ip, port = self.behind(protocol, ip, port, self._directory.get)
        number = number_of(ip)
        if number in self._services or (self._plan.joined and number not in self._pods):
            if service := self._directory.get(ip).service:
                endpoint = self._pick(service, protocol, ip, port)
                return self._to_endpoint(protocol, *endpoint) if endpoint else REFUSE
            if number in self._services and not self._plan.joined:
                raise UnknownError(ip)
        return self._to_endpoint(protocol, ip, port)

    def behind(self, protocol: str, ip: str, port: int, entry: Callable[[str], DirectoryEntry]) -> tuple[str, int]:
        """What a frontend stands for. Any other address stands for itself. `entry` reads the directory."""
        if not port or self._plan.is_inside(ip):
            return ip, port
        frontends = entry(FRONTENDS).names
        target = frontends.get(frontend_name(protocol, ip, port))
        if not target and (on_nodes := frontends.get(frontend_name(protocol, ANY_NODE, port))):
            target = on_nodes if ip in self._nodes or ip in entry(NODES).names.get(NODES, ()) else None
        return (target[0], int(target[1])) if target else (ip, port)

    def admits(self, protocol: str, source_ip: str, port: int) -> bool:
        policy = self.policy
        if policy.lets_in(protocol, port, source_ip, None) or source_ip in self._plan.member_ips:
            return True
        return policy.lets_in(protocol, port, source_ip, self.peer(source_ip).identity)

    def peer(self, ip: str) -> Peer:
        if peer := self._directory.get(ip).peer:
            return peer
        raise UnknownError(ip)

    async def settle(self, decide: Callable[[], T]) -> T:
        """Call `decide` until it has the entries that it needs. Raises UnknownError if one does not come."""
        deadline, missed = asyncio.get_running_loop().time() + PATIENCE, ""
        while True:
            try:
                return decide()
            except UnknownError as error:
                if error.key == missed:
                    if asyncio.get_running_loop().time() > deadline:
                        raise
                    await self._directory.changed(missed, 0.25)
                missed = error.key
            await self._directory.lookup(missed)

    def _to_endpoint(self, protocol: str, ip: str, port: int) -> Route:
        if ip == self.ip:
            return Route("self", ip, port)
        if ip == self._gateway_ip:
            return Route("relay", ip) if protocol == "ICMP" else REFUSE
        inside = number_of(ip) in self._pods
        if self._plan.joined and not inside and self._directory.get(ip).home:
            if not self.policy.lets_out(protocol, port, ip, None):
                return DROP
            return Route("home", ip, port) if protocol == "TCP" else REFUSE
        if inside:
            peer = self.peer(ip)
            allowed = self.policy.lets_out(protocol, port, ip, peer.identity) or ip in self._plan.member_ips
            return Route("pod", ip, port, peer) if allowed else DROP
        if any(within(ip, cidr) for cidr in _NEVER_OUTSIDE) or not self.policy.lets_out(protocol, port, ip, None):
            return DROP
        return Route("outside", ip, port) if self.policy.lets_leave(protocol, port, ip) else REFUSE

    def _pick(self, service: Service, protocol: str, ip: str, port: int) -> tuple[str, int] | None:
        endpoints = service.endpoints(protocol, port)
        if not endpoints:
            return None
        endpoint = endpoints[int.from_bytes(os.urandom(4)) % len(endpoints)]
        if service.affinity:
            last, when = self._sticky.get((protocol, ip, port), (endpoint, 0))
            if last in endpoints and time.monotonic() - when < service.affinity:
                endpoint = last
            self._sticky[protocol, ip, port] = endpoint, time.monotonic()
        return endpoint
