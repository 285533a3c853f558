"""Settings for the pod network."""

import re
from ipaddress import IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from hpk.config.base import Section
from hpk.model.policy import Ports

_PORTS = re.compile(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?(?:\s*/\s*(tcp|udp))?", re.ASCII | re.IGNORECASE)


def parse_ports(text: str) -> tuple[Ports, ...]:
    """Read 443, 8000-8100 or 53/udp. Without a protocol, both are meant."""
    match = _PORTS.fullmatch(text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f"{text!r} is not a port; write it like 443, 8000-8100 or 53/udp")
    protocols = (match[3].upper(),) if match[3] else ("TCP", "UDP")
    return tuple(Ports(protocol, int(match[1]), int(match[2] or match[1])) for protocol in protocols)


def _range(text: str) -> str:
    try:
        return str(IPv4Network(text.strip(), strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 range; write it like 10.244.0.0/16") from None


def _ports(text: str) -> str:
    parse_ports(text)
    return text.strip()


Range = Annotated[str, AfterValidator(_range)]


class EgressRule(Section):
    action: Literal["allow", "deny"]
    cidr: Range = "0.0.0.0/0"
    ports: tuple[Annotated[str, AfterValidator(_ports)], ...] = ()


class NetworkSettings(Section):
    mode: Literal["auto", "overlay", "cni", "host"] = "auto"
    """How pods are connected. `auto` takes the best that the compute nodes allow."""
    services: Literal["auto", "headless"] = "auto"
    """`auto` gives ClusterIPs wherever the network carries them. `headless` makes every Service headless."""
    pod_cidr: Range = "10.244.0.0/16"
    """The range of pod addresses. Pods cannot reach hosts of the site that lie in it."""
    service_cidr: Range = "10.96.0.0/16"
    """The range of ClusterIPs. Pods cannot reach hosts of the site that lie in it."""
    fast_path: Literal["auto", "on", "off"] = "auto"
    """Socket switching for TCP between pods. `auto` turns it on where the kernel is new enough."""
    interface: str = ""
    """The compute nodes' interface for pod traffic, such as `ib0`. By default, the one that leads to the login node."""
    cni: str = ""
    """The Apptainer network that pods join in `cni` mode."""
    egress: tuple[EgressRule, ...] = Field(default=(), max_length=1000)
    """Rules (`action`, `cidr`, `ports`) for traffic that leaves the pod network. The first that matches decides."""

    @model_validator(mode="after")
    def _check_cni(self) -> Self:
        if self.mode == "cni" and not self.cni:
            raise ValueError("the mode is cni, so network.cni must name the site's Apptainer network")
        return self

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        pods, services = IPv4Network(self.pod_cidr), IPv4Network(self.service_cidr)
        if pods.overlaps(services):
            raise ValueError(f"network.pod_cidr {pods} overlaps network.service_cidr {services}")
        for key, addresses in (("pod_cidr", pods), ("service_cidr", services)):
            if not 12 <= addresses.prefixlen <= 26:
                raise ValueError(f"network.{key} {addresses} must have a prefix from /12 to /26")
            if addresses.is_loopback or addresses.is_link_local or not 0 < addresses[0].packed[0] < 224:
                raise ValueError(f"network.{key} {addresses} is reserved; choose a private range")
        return self
