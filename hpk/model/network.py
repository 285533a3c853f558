"""A pod's place in the network, and the entries of the directory that tell it about the others."""

from dataclasses import field
from typing import Literal

from hpk.base.addresses import nth, within
from hpk.base.frozen import frozen
from hpk.base.records import stored_as
from hpk.model.policy import PodIdentity, Policy

DOMAIN = "cluster.local"
API_NAME = "kubernetes.default.svc"
CNI_GATEWAY = "169.254.76.0/24"  # stands in for the pod range where the site gives the addresses
WAY_OUT = "169.254.77.0/24"  # between a pod's gateway and slirp4netns
NODE_DNS = "169.254.77.3"  # In WAY_OUT, this leads to the node's first DNS server, even one on loopback.


@frozen
class Dns:
    """Where resolv.conf starts from, and what the pod's dnsConfig adds."""

    source: Literal["cluster", "node", "none"] = "cluster"
    servers: tuple[str, ...] = ()
    searches: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


@frozen
class NetworkPlan:
    mode: Literal["overlay", "cni", "host"] = "host"
    ip: str = ""  # assigned by the kubelet in overlay mode
    fast_path: bool | None = None  # None leaves it to the kernel's version
    may_fall_back: bool = False  # to host mode, on a node that does not allow the overlay
    host_network: bool = False  # the pod itself asked for the node's network
    # Each node of a parallel job is a member of the network, with an address of its own. The first is `ip`.
    member_ips: tuple[str, ...] = stored_as("shares", ())
    pod_cidr: str = "10.244.0.0/16"
    service_cidr: str = "10.96.0.0/16"
    api_ip: str = "10.96.0.1"
    joined: bool = False  # any address may be a Service or a pod of the home cluster
    interface: str = ""
    cni: str = ""  # the name of the Apptainer network
    subdomain: str = ""
    aliases: tuple[tuple[str, tuple[str, ...]], ...] = ()  # hostAliases: an address and its names
    dns: Dns = Dns()
    policy: Policy = field(default_factory=Policy)

    @property
    def gateway_ip(self) -> str:
        return nth(self.pod_cidr, 1)

    @property
    def dns_ip(self) -> str:
        return nth(self.service_cidr, 10)

    def is_inside(self, ip: str) -> bool:
        return within(ip, self.pod_cidr) or within(ip, self.service_cidr)


@frozen
class AgentContact:
    """An agent's listeners. This is the `network` of its report."""

    address: str = ""
    port: int = 0
    switch_port: int = 0  # 0 without the fast path
    no_overlay: str = ""  # why the agent fell back to host mode


@frozen
class Peer:
    contact: AgentContact
    identity: PodIdentity


@frozen
class ServicePort:
    protocol: str
    port: int
    endpoints: tuple[tuple[str, int], ...]


@frozen
class Service:
    ports: tuple[ServicePort, ...]
    affinity: int = 0  # for how many seconds a client stays with its endpoint

    def endpoints(self, protocol: str, port: int) -> tuple[tuple[str, int], ...]:
        return next((entry.endpoints for entry in self.ports if (entry.protocol, entry.port) == (protocol, port)), ())


@frozen
class DirectoryEntry:
    """What a key of hpk.podnet.protocol stands for. An empty entry means that nothing is known under that key."""

    peer: Peer | None = None
    service: Service | None = None
    home: bool = False  # an address in the cluster that the Node has joined
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # addresses by name, less the cluster's domain
