"""Publishes the addresses outside the cluster's ranges that lead into it. hpk.podnet.protocol has their form."""

from hpk.base.addresses import is_ip
from hpk.base.records import Json
from hpk.kubelet.network.directory import DirectoryPublisher
from hpk.kubelet.network.services import Names, cluster_ip_of
from hpk.model.network import DirectoryEntry
from hpk.podnet.protocol import ANY_NODE, FRONTENDS, frontend_name


class Frontends:
    def __init__(self, publisher: DirectoryPublisher) -> None:
        self._publisher = publisher
        self._owned: dict[tuple[str, str], Names] = {}  # by the creation time and UID of the Service or pod

    def on_service(self, old: Json | None, new: Json | None) -> None:
        self._replace(old, new, _of_service(new) if new else {})

    def on_pod(self, old: Json | None, new: Json | None) -> None:
        self._replace(old, new, _of_pod(new) if new else {})

    def _replace(self, old: Json | None, new: Json | None, names: Names) -> None:
        had = self._owned.pop(_owner(old), None) if old else None
        if new and names:
            self._owned[_owner(new)] = names
        if had or names:
            newest_first = sorted(self._owned.items(), reverse=True)  # Of two that want an address, the older has it.
            every = {name: target for _, owned in newest_first for name, target in owned.items()}
            self._publisher.publish(FRONTENDS, DirectoryEntry(names=every))


def _owner(item: Json) -> tuple[str, str]:
    return item["metadata"]["creationTimestamp"], item["metadata"]["uid"]


def _of_service(service: Json) -> Names:
    if not (cluster_ip := cluster_ip_of(service)):
        return {}
    spec = service["spec"]
    ingress = service.get("status", {}).get("loadBalancer", {}).get("ingress") or ()
    # With the mode Proxy, traffic must pass through the load balancer itself.
    balancers = [entry.get("ip", "") for entry in ingress if entry.get("ipMode") != "Proxy"]
    addresses = [ip for ip in (*spec.get("externalIPs", ()), *balancers) if is_ip(ip) and ip != cluster_ip]
    names: Names = {}
    for port in spec.get("ports", ()):
        fronts = [(ip, port["port"]) for ip in addresses]
        fronts += [(ANY_NODE, port["nodePort"])] if port.get("nodePort") else []
        names |= {frontend_name(port["protocol"], *front): (cluster_ip, str(port["port"])) for front in fronts}
    return names


def _of_pod(pod: Json) -> Names:
    """Kubernetes sees one Node, so a hostPort answers at every node's address. The pod's own node has it first."""
    spec, status = pod["spec"], pod.get("status", {})
    pod_ip, host_ip = status.get("podIP"), status.get("hostIP", "")
    if not pod_ip or pod_ip == host_ip or status.get("phase") in ("Succeeded", "Failed"):
        return {}
    names: Names = {}
    for container in spec.get("initContainers", []) + spec["containers"]:
        for port in container.get("ports", ()):
            if port.get("hostPort"):
                bound = port.get("hostIP") or "0.0.0.0"
                for ip in (host_ip, ANY_NODE) if bound == "0.0.0.0" else (bound,):
                    names[frontend_name(port["protocol"], ip, port["hostPort"])] = pod_ip, str(port["containerPort"])
    return names
