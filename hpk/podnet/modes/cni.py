"""A pod whose parent container has joined a network that the site configured in Apptainer. See docs/cni.md."""

import contextlib
import dataclasses
import fcntl
import socket
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.model.network import CNI_GATEWAY
from hpk.model.plan import Plan
from hpk.model.policy import Policy
from hpk.model.variables import job_variables
from hpk.podnet.device import open_tap
from hpk.podnet.directory import Send
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes.host import HostNetwork
from hpk.podnet.modes.overlay import ForwardedNetwork
from hpk.podnet.node import interface_address
from hpk.state.layout import PodFolder

_TAP = "hpk0"  # The site must create this, since the agent has no rights in this namespace.
_SIOCGIFHWADDR = 0x8927


async def open_cni(plan: Plan, folder: PodFolder, scratch: Path, send: Send) -> PodNetwork:
    if not job_variables().cni:
        raise HpkError("network.mode cni needs user namespaces on the node, and a batch script that joins the network")
    pod_ip = interface_address("eth0")  # Apptainer's name for the first network
    if not pod_ip:
        raise HpkError(f"the network {plan.network.cni} (network.cni) gave the pod no IPv4 address")
    host_ip = _node_address() or pod_ip
    try:
        mac = _hardware_address(_TAP)
        return CniServices(plan, folder, scratch, send, open_tap(_TAP), mac, pod_ip, host_ip)
    except OSError as error:
        network = HostNetwork(plan, folder, scratch, send, pod_ip=pod_ip, host_ip=host_ip)
        network.warnings += (
            f"this pod has no ClusterIPs, and finds Services through /etc/hosts: it cannot open {_TAP} ({error}), "
            f"which the network {plan.network.cni} should provide",
        )
    await network.start()
    return network


class CniServices(ForwardedNetwork):
    """The site routes the Service range to a TAP. Endpoints count as outside, and see the pod's own address."""

    def __init__(
        self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, tap: int, mac: bytes, pod_ip: str, host_ip: str
    ) -> None:
        network = dataclasses.replace(plan.network, ip=pod_ip, pod_cidr=CNI_GATEWAY, policy=Policy())
        super().__init__(dataclasses.replace(plan, network=network), folder.cluster, scratch, send, tap, mac, host_ip)


def _hardware_address(name: str) -> bytes:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, _SIOCGIFHWADDR, name.encode().ljust(40, b"\0"))[18:24]


def _node_address() -> str:
    """Looks the node up by name, since the node's interfaces cannot be seen from here."""
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(job_variables().node)
        return "" if address.startswith("127.") else address
    return ""
