"""Open a pod's network in the mode that its plan names. A mode's modules are imported only if it is used."""

from pathlib import Path

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.model.network import API_NAME, AgentContact
from hpk.model.plan import Container, Plan
from hpk.podnet.directory import Send
from hpk.podnet.interface import PodNetwork
from hpk.podnet.node import interface_address, node_address, read_contact
from hpk.state.layout import PodFolder


async def open_network(plan: Plan, folder: PodFolder, scratch: Path, send: Send) -> PodNetwork:
    """Raises HpkError if the node does not allow the mode, and the settings allow no other."""
    if plan.network.mode == "cni":
        from hpk.podnet.modes.cni import open_cni

        return await open_cni(plan, folder, scratch, send)
    interface = plan.network.interface
    host_ip = node_address(read_contact(folder.cluster), interface)
    opener = _open_overlay if plan.network.mode == "overlay" else _open_host
    network = await opener(plan, folder, scratch, send, host_ip)
    if interface and not interface_address(interface):
        network.warnings += (f"this node has no IPv4 address on {interface} (network.interface); using {host_ip}",)
    return network


async def _open_overlay(plan: Plan, folder: PodFolder, scratch: Path, send: Send, host_ip: str) -> PodNetwork:
    from hpk.podnet.device import open_pod_device
    from hpk.podnet.modes.overlay import OverlayNetwork

    try:
        device = open_pod_device(plan.network, _administrator(plan))
    except HpkError as error:
        if not plan.network.may_fall_back:
            raise HpkError(f"network.mode is overlay, but this node does not allow it: {error}") from error
        network = await _open_host(plan, folder, scratch, send, host_ip)
        network.contact = records.dumps(AgentContact(no_overlay=str(error))).decode()
        network.warnings += (
            f"this pod shares the node's network, without ClusterIPs or NetworkPolicy ({error}); "
            "`hpk down` and `hpk up` will choose a mode that suits such nodes",
        )
        contact = read_contact(folder.cluster)
        network.env = {"KUBERNETES_SERVICE_HOST": API_NAME, "KUBERNETES_SERVICE_PORT": str(contact.api_port)}
        network.env["KUBERNETES_SERVICE_PORT_HTTPS"] = str(contact.api_port)
        return network
    return OverlayNetwork(plan, folder.cluster, scratch, send, device, host_ip)


def _administrator(plan: Plan) -> tuple[int, int] | None:
    """Root with another group is in a user namespace of its own, whose capabilities count only for what it owns."""
    roots = [
        (not {"NET_ADMIN", "ALL"}.isdisjoint(security.add_capabilities), security.gid)
        for container in plan.containers
        if (security := container.security).gid and _runs_as_root(container)
    ]
    return (0, max(roots)[1]) if roots and not plan.many_users else None


def _runs_as_root(container: Container) -> bool:
    if container.security.uid is None and container.image:
        return container.image.user.partition(":")[0] in ("", "0", "root")
    return container.security.uid == 0


async def _open_host(plan: Plan, folder: PodFolder, scratch: Path, send: Send, host_ip: str) -> PodNetwork:
    from hpk.podnet.modes.host import HostNetwork

    network = HostNetwork(plan, folder, scratch, send, pod_ip=host_ip, host_ip=host_ip)
    await network.start()
    if plan.network.mode == "host":
        network.reach_overlay(folder.cluster)
    return network
