"""A pod whose parent container has joined a network that the site configured in Apptainer. See docs/cni.md."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.model.plan import Plan
from hpk.podnet.device import open_tap
from hpk.podnet.interface import PodNetwork, Send
from hpk.podnet.modes.forwarded import CniServices
from hpk.podnet.modes.host import HostNetwork
from hpk.podnet.node import interface_address
from hpk.state.layout import PodFolder

_TAP = "hpk0"  # the site's to make, since the agent has no say over this namespace
_SIOCGIFHWADDR = 0x8927


async def open_cni(plan: Plan, folder: PodFolder, scratch: Path, send: Send) -> PodNetwork:
    if not os.environ.get("HPK_CNI"):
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


def _hardware_address(name: str) -> bytes:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, _SIOCGIFHWADDR, name.encode().ljust(40, b"\0"))[18:24]


def _node_address() -> str:
    """By name, since the node's interfaces cannot be seen from here."""
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(os.environ["HPK_NODE"])
        return "" if address.startswith("127.") else address
    return ""
