"""How ranks on their nodes' own network find the cluster: its names, its API, and the fast path to its pods."""

from hpk.agent.runtime.apptainer.keeper import Apptainer
from hpk.agent.runtime.interface import NotReadyError
from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.model.network import API_NAME, NetworkPlan
from hpk.podnet.fastpath.start import serves_host
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes.names import cluster_hosts_text, node_file
from hpk.podnet.node import read_contact
from hpk.state.layout import Contact, PodFolder


async def hosts(network: PodNetwork, folder: PodFolder, namespace: str) -> str:
    """The ranks' /etc/hosts. `network` is that of the pod's other containers."""
    if not network.namespace:
        return network.hosts.read_text()
    names = await network.cluster_names()
    if API_NAME not in names:  # The kubelet is away, and has never been asked for the names.
        names = {API_NAME: (await in_thread(_contact, folder)).addresses[:1]}
    return f"{node_file('hosts')}\n{cluster_hosts_text(names, namespace)}"


def api_variables(network: PodNetwork, folder: PodFolder) -> dict[str, str]:
    """The plan has the right ones only if the whole pod is on the node's network."""
    if not network.namespace:
        return {}
    contact = _contact(folder)
    ports = dict.fromkeys(("KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS"), str(contact.api_port))
    return {"KUBERNETES_SERVICE_HOST": API_NAME} | ports


def _contact(folder: PodFolder) -> Contact:
    try:
        return read_contact(folder.cluster)
    except HpkError as error:
        raise NotReadyError("CreateContainerError", str(error)) from error


def gets_fast_path(plan: NetworkPlan, apptainer: Apptainer) -> bool:
    """Raises OSError if something on this node stands in the way."""
    if not serves_host(plan):
        return False
    if apptainer.setuid:
        raise OSError("a setuid Apptainer cannot start under the fast path's filter")
    return True
