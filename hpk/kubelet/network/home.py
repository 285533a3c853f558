"""In a joined cluster, the endpoints that lie at the far end of the tunnel."""

from collections import Counter

from hpk.base.addresses import within
from hpk.base.records import Json
from hpk.kubelet.network.publisher import NOTHING, Publisher
from hpk.model.network import DirectoryEntry


class HomeEndpoints:
    def __init__(self, node: str, pod_cidr: str, publisher: Publisher) -> None:
        self._node, self._pod_cidr, self._publisher = node, pod_cidr, publisher
        self._slices: Counter[str] = Counter()  # how many list each address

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
