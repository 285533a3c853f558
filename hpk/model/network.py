"""A pod's place in the network."""

from dataclasses import field
from typing import Literal

from hpk.base.addresses import nth
from hpk.base.frozen import frozen
from hpk.model.policy import Policy

DOMAIN = "cluster.local"
API_NAME = "kubernetes.default.svc"
CNI_GATEWAY = "169.254.76.0/24"  # stands in for the pod range where the site gives the addresses
WAY_OUT = "169.254.77.0/24"  # between a pod's gateway and slirp4netns
NODE_DNS = "169.254.77.3"  # there, this leads to the node's first DNS server, even one on loopback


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
    shares: tuple[str, ...] = ()  # an address for each node of a job that joins the pod network; the first is `ip`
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
