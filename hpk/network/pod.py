"""Open a pod's network in the mode that its plan names. Each mode's modules are imported only if it is used."""

from pathlib import Path

from hpk.network.base import PodNetwork, Send
from hpk.network.node import interface_address, node_address, read_contact
from hpk.plan.model import Plan
from hpk.state.layout import PodFolder


async def open_network(plan: Plan, folder: PodFolder, scratch: Path, send: Send) -> PodNetwork:
    """Raises HpkError if the node does not allow the mode, and the settings allow no other."""
    interface = plan.network.interface
    host_ip = node_address(read_contact(folder.cluster), interface)
    network = await _open_host(plan, folder, scratch, send, host_ip)
    if interface and not interface_address(interface):
        network.warnings += (f"this node has no IPv4 address on {interface} (network.interface); using {host_ip}",)
    return network


async def _open_host(plan: Plan, folder: PodFolder, scratch: Path, send: Send, host_ip: str) -> PodNetwork:
    from hpk.network.host import HostNetwork

    network = HostNetwork(plan, folder, scratch, send, pod_ip=host_ip, host_ip=host_ip)
    await network.start()
    return network
