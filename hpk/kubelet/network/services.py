"""Turns Services and their EndpointSlices into entries of the directory, and into names."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from hpk.base.addresses import within
from hpk.base.records import Json
from hpk.kube.informer import Informer, Key
from hpk.kubelet.network.directory import NOTHING, DirectoryPublisher
from hpk.model.network import DOMAIN, DirectoryEntry, Service, ServicePort
from hpk.podnet.protocol import NODE_PORTS

Names = dict[str, tuple[str, ...]]


class Services:
    def __init__(
        self, services: Informer, slices: Informer, publisher: DirectoryPublisher, changed: Callable[[], None]
    ) -> None:
        self._services, self._publisher, self._changed = services, publisher, changed
        self._slices: dict[Key, dict[str, Json]] = {}  # by Service, then by name
        self._node_ports: dict[str, tuple[ServicePort, ...]] = {}  # by ClusterIP
        slices.listen(self._on_slice)
        services.listen(self._on_service)

    def find(self, namespace: str, name: str) -> Service | None:
        service = self._services.get(namespace, name)
        return service_of(service, self._slices_of(service)) if service else None

    def names(self, unreachable: str) -> Names:
        """Every Service's names, for a pod that can reach endpoints but no ClusterIP, nor the range `unreachable`."""
        names: Names = {}
        aliases = {}
        for (namespace, name), service in self._services.objects.items():
            domain = f"{name}.{namespace}.svc"
            if service["spec"].get("type") == "ExternalName":
                aliases[domain] = service["spec"]["externalName"].rstrip(".").removesuffix(f".{DOMAIN}")
                continue
            endpoints = [endpoint for item in self._slices_of(service) for endpoint in _usable(item, "ready")]
            addresses = sorted({endpoint["addresses"][0] for endpoint in endpoints})
            if cluster_ip := cluster_ip_of(service):
                addresses = [ip for ip in addresses if not (unreachable and within(ip, unreachable))] or [cluster_ip]
            names[domain] = tuple(addresses)
            for endpoint in endpoints:
                if "hostname" in endpoint:
                    names[f"{endpoint['hostname']}.{domain}"] = (endpoint["addresses"][0],)
        return names | {alias: names[target] for alias, target in aliases.items() if target in names}

    def _slices_of(self, service: Json) -> Iterable[Json]:
        return self._slices.get((service["metadata"]["namespace"], service["metadata"]["name"]), {}).values()

    def _on_service(self, old: Json | None, new: Json | None) -> None:
        if old and (ip := cluster_ip_of(old)) and not (new and cluster_ip_of(new) == ip):
            self._publisher.publish(ip, NOTHING)
            self._set_node_ports(ip, ())
        if new and (ip := cluster_ip_of(new)):
            service = service_of(new, self._slices_of(new))
            self._publisher.publish(ip, DirectoryEntry(service=service))
            numbers = (port.get("nodePort") for port in new["spec"].get("ports", ()))
            pairs = zip(service.ports, numbers, strict=True)
            self._set_node_ports(ip, tuple(dataclasses.replace(port, port=number) for port, number in pairs if number))
        self._changed()

    def _set_node_ports(self, cluster_ip: str, ports: tuple[ServicePort, ...]) -> None:
        if self._node_ports.pop(cluster_ip, ()) or ports:
            self._node_ports |= {cluster_ip: ports} if ports else {}
            every = tuple(port for _, ports in sorted(self._node_ports.items()) for port in ports)
            self._publisher.publish(NODE_PORTS, DirectoryEntry(service=Service(every)) if every else NOTHING)

    def _on_slice(self, old: Json | None, new: Json | None) -> None:
        if old:
            slices = self._slices.get(_owner(old), {})
            slices.pop(old["metadata"]["name"], None)
            if not slices:
                self._slices.pop(_owner(old), None)
        if new and new["addressType"] == "IPv4":
            self._slices.setdefault(_owner(new), {})[new["metadata"]["name"]] = new
        for key in {_owner(item) for item in (old, new) if item}:
            self._on_service(None, self._services.get(*key))


def cluster_ip_of(service: Json) -> str:
    return next((ip for ip in service["spec"].get("clusterIPs", ()) if "." in ip), "")


def service_of(service: Json, slices: Iterable[Json]) -> Service:
    spec = service["spec"]
    # As kube-proxy does, fall back on pods that are stopping but still serve.
    ports = tuple(
        ServicePort(
            port["protocol"], port["port"], _targets(port, slices, "ready") or _targets(port, slices, "serving")
        )
        for port in spec.get("ports", ())
    )
    sticky = spec.get("sessionAffinity") == "ClientIP"
    return Service(ports, spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"] if sticky else 0)


def _targets(port: Json, slices: Iterable[Json], condition: str) -> tuple[tuple[str, int], ...]:
    targets = {
        (endpoint["addresses"][0], target["port"])
        for item in slices
        for target in item.get("ports") or ()
        if target.get("name", "") == port.get("name", "") and target.get("port")
        for endpoint in _usable(item, condition)
    }
    return tuple(sorted(targets))


def _usable(item: Json, condition: str) -> Iterator[Json]:
    for endpoint in item.get("endpoints") or ():
        conditions = endpoint.get("conditions", {})
        if conditions.get(condition, conditions.get("ready", True)):
            yield endpoint


def _owner(item: Json) -> Key:
    return item["metadata"]["namespace"], item["metadata"].get("labels", {}).get("kubernetes.io/service-name", "")


class HomeEndpoints:
    """In a joined cluster, publishes the endpoints that lie at the far end of the tunnel."""

    def __init__(self, node: str, pod_cidr: str, publisher: DirectoryPublisher) -> None:
        self._node, self._pod_cidr, self._publisher = node, pod_cidr, publisher
        self._slices: Counter[str] = Counter()  # how many slices list each address

    def on_slice(self, old: Json | None, new: Json | None) -> None:
        before, after = self._addresses(old), self._addresses(new)
        for ip in after - before:
            self._slices[ip] += 1
            self._publisher.publish(ip, DirectoryEntry(home=True))
        for ip in before - after:
            self._slices[ip] -= 1
            if not self._slices[ip]:
                del self._slices[ip]
                self._publisher.publish(ip, NOTHING)

    def _addresses(self, item: Json | None) -> set[str]:
        endpoints = item["endpoints"] if item and item["addressType"] == "IPv4" and item.get("endpoints") else ()
        addresses = {endpoint["addresses"][0] for endpoint in endpoints if endpoint.get("nodeName") != self._node}
        return {ip for ip in addresses if not within(ip, self._pod_cidr)}
