"""Registers the Node, and keeps its status, its lease and its metrics fresh."""

import asyncio
import collections
import contextlib
import logging
import platform
import time
from collections.abc import Iterator
from importlib import metadata

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hpk.base.errors import HpkError
from hpk.base.records import Json, dumps
from hpk.base.threads import in_thread
from hpk.base.times import timestamp
from hpk.config.cluster import ClusterInfo
from hpk.core.podspec.support import TAINT
from hpk.core.request.selectors import ANNOTATION, FEATURE, PARTITION, compute_nodes, summary_labels
from hpk.images.catalog import Catalog, StoredImage
from hpk.kube.api import MERGE, ApiError, path_of
from hpk.kubelet.dependencies import KUBELET_VERSION, Dependencies
from hpk.kubelet.inputs import triggers
from hpk.model.site import Site

log = logging.getLogger(__name__)

RUNTIME_VERSION = f"hpk://{metadata.version('hpk')}"
RENEW_EVERY = 10
LEASE_SECONDS = 40
MAX_PODS = 100_000
MAX_IMAGES = 50  # in the status, the largest first
_LONGEST_ANNOTATION = 250_000  # The API server would refuse the Node.
_LEASES = "coordination.k8s.io/v1/leases"
_CONDITIONS = (
    ("MemoryPressure", "False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
    ("DiskPressure", "False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
    ("PIDPressure", "False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
    ("Ready", "True", "KubeletReady", "kubelet is posting ready status"),
)


class Node(Collector):
    def __init__(self, deps: Dependencies, catalog: Catalog) -> None:
        self._deps, self._api = deps, deps.api
        self._name = deps.info.settings.node.name
        self._path = path_of("nodes", name=self._name)
        self._posted: tuple[Site, list[Json]] | None = None
        self._catalog = catalog
        self._images: list[Json] = []
        self._images_at: float | None = None  # when the store had last changed, as of that list
        self._planned_for: Site | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The Node's figures on /metrics."""
        pods = list(self._deps.known.values())
        phases = {
            "pods": [known.pod.get("status", {}).get("phase", "Pending") for known in pods],
            "jobs": [job.phase for known in pods if (job := known.job)],
        }
        for kind, names in phases.items():
            family = GaugeMetricFamily(f"hpk_{kind}", f"The Node's {kind}, by phase.", labels=["phase"])
            for phase, count in collections.Counter(names).items():
                family.add_metric([phase], count)
            yield family

    async def run(self) -> None:
        self._deps.spawn(self._follow_images())
        while True:
            try:
                await self._renew_lease(await self._keep_node())
            except ApiError as error:
                log.warning("cannot update node %s: %s", self._name, error)
                await asyncio.sleep(2)
            else:
                await asyncio.sleep(RENEW_EVERY)

    async def _follow_images(self) -> None:
        """This has a task of its own, since the store's filesystem may stall and the lease must not."""
        while True:
            with contextlib.suppress(HpkError, OSError):
                if (changed_at := await in_thread(self._catalog.changed_at)) != self._images_at:
                    self._images, self._images_at = _images(await in_thread(self._catalog.entries)), changed_at
            await asyncio.sleep(RENEW_EVERY)

    async def _keep_node(self) -> Json:
        info, site = self._deps.info, self._deps.backend.site
        if site != self._planned_for:
            self._planned_for = site
            triggers.site_changed(self._deps)
        node = await self._api.get(self._path)
        if node is None:
            spec = {"taints": [{"key": TAINT, "value": "hpk", "effect": "NoSchedule"}]} if info.joined else {}
            body = {"metadata": {"name": self._name} | _metadata(info, site), "spec": spec}
            node, self._posted = await self._api.request("POST", path_of("nodes"), body), None
        # After a long silence, a joined cluster's node controller sets the conditions to Unknown.
        held = {condition["type"]: condition["status"] for condition in node["status"].get("conditions", ())}
        images = self._images
        if (site, images) != self._posted or held.get("Ready") != "True":
            stale = {key: None for key in node["metadata"].get("labels", {}) if key.startswith((FEATURE, PARTITION))}
            about = _metadata(info, site)
            about["labels"] = (stale if site.partitions else {}) | about["labels"]
            node = await self._api.request("PATCH", self._path, {"metadata": about}, content_type=MERGE)
            status = _status(info, site, node["status"]) | {"images": images}
            await self._api.request("PUT", f"{self._path}/status", node | {"status": status})
            self._posted = site, images
        return node

    async def _renew_lease(self, node: Json) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": node["metadata"]["uid"]}
        renewed = timestamp(time.time(), micro=True)
        lease = {
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {"holderIdentity": self._name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": renewed},
        }
        try:
            await self._api.request("PATCH", path_of(_LEASES, "kube-node-lease", self._name), lease, content_type=MERGE)
        except ApiError as error:
            if error.status != 404:
                raise
            await self._api.request("POST", path_of(_LEASES, "kube-node-lease"), lease)


def _metadata(info: ClusterInfo, site: Site) -> Json:
    """The annotation is for hpk's own scheduler. While Slurm has not answered, the last one stays."""
    about: Json = {"labels": node_labels(info, site)}
    if not info.joined and (site.partitions or info.backend != "slurm"):
        text = dumps(compute_nodes(site, info.settings)).decode()
        about["annotations"] = {ANNOTATION: text if site.partitions and len(text) < _LONGEST_ANNOTATION else None}
    return about


def node_labels(info: ClusterInfo, site: Site) -> dict[str, str]:
    """The usual labels, those of the compute nodes, and those that manifests for other bridges select."""
    labels = {
        "kubernetes.io/hostname": info.settings.node.name,
        "kubernetes.io/role": "agent",
        "node-role.kubernetes.io/agent": "",
        "kubernetes.io/arch": site.architecture,
        "beta.kubernetes.io/arch": site.architecture,
        "type": "virtual-kubelet",
        "virtual-node.interlink/type": "virtual-kubelet",
    }
    if not info.joined:  # a cluster's own DaemonSets tolerate every taint, but select on this
        labels |= {"kubernetes.io/os": "linux", "beta.kubernetes.io/os": "linux"}
    return labels | summary_labels(compute_nodes(site, info.settings)) | info.settings.node.labels


def _images(entries: list[StoredImage]) -> list[Json]:
    by_file: dict[str, Json] = {}
    for entry in sorted(entries, key=lambda entry: -entry.size):
        image = by_file.setdefault(entry.image.path, {"names": [], "sizeBytes": entry.size})
        image["names"] = list(dict.fromkeys([*image["names"], entry.image.id, entry.name]))
    return list(by_file.values())[:MAX_IMAGES]


def _status(info: ClusterInfo, site: Site, before: Json) -> Json:
    """Conditions that others have set are kept."""
    now = timestamp(time.time())
    conditions = {each["type"]: each for each in before.get("conditions", ())}
    for kind, status, reason, message in _CONDITIONS:
        last = conditions.get(kind, {})
        since = last.get("lastTransitionTime", now) if last.get("status") == status else now
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since}
        conditions[kind] = {"type": kind, "status": status, "reason": reason, "message": message} | times
    address, port = info.node_endpoint or (info.address, info.ports.kubelet)
    addresses = [{"type": "InternalIP", "address": address}]
    if not info.joined:  # Someone else's API server may prefer the name to the address, and could not resolve it.
        addresses.append({"type": "Hostname", "address": info.settings.node.name})
    capacity = {"cpu": str(site.cpus), "memory": f"{site.memory >> 10}Ki", "pods": str(MAX_PODS)}
    capacity |= {"ephemeral-storage": "1Pi"} | {name: str(count) for name, count in site.gpus.items()}
    return {
        "capacity": capacity,
        "allocatable": capacity,
        "addresses": addresses,
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        "conditions": list(conditions.values()),
        "nodeInfo": {
            "architecture": site.architecture,
            "operatingSystem": "linux",
            "osImage": "Slurm",
            "kernelVersion": platform.release(),
            "kubeletVersion": f"{KUBELET_VERSION}+hpk",
            "containerRuntimeVersion": RUNTIME_VERSION,
        },
    }
