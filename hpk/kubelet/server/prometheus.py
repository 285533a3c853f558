"""The pages that Prometheus and metrics-server scrape, with the names and labels that a kubelet gives its series."""

import collections
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from hpk.base.records import Json
from hpk.core.podspec.sources import claim_name
from hpk.kubelet.dependencies import KUBELET_VERSION, Dependencies
from hpk.kubelet.server.usage import Reading, UsageMeter, Used
from hpk.model.messages import Disk

_PERIOD = 100_000  # microseconds, for CPU quotas
_VOLUME_FIGURES = {
    "used_bytes": "used",
    "capacity_bytes": "capacity",
    "available_bytes": "available",
    "inodes": "inodes",
    "inodes_used": "inodes_used",
    "inodes_free": "inodes_free",
}


@dataclass(eq=False)
class _Page(Collector):
    """A series whose name ends in _total is a counter."""

    families: dict[str, Metric] = field(default_factory=dict)

    def add(self, labels: Mapping[str, str], values: Mapping[str, float], when: float | None = None) -> None:
        for name, value in values.items():
            if name not in self.families:
                kind = "counter" if name.endswith("_total") else "gauge"
                self.families[name] = Metric(name.removesuffix("_total"), name.replace("_", " "), kind)
            self.families[name].add_sample(name, dict(labels), value, when)

    def collect(self) -> Iterator[Metric]:
        return iter(self.families.values())

    def response(self, rest: bytes = b"") -> web.Response:
        return web.Response(body=generate_latest(self) + rest, headers={"Content-Type": CONTENT_TYPE_LATEST})


class Prometheus:
    def __init__(self, deps: Dependencies, meter: UsageMeter) -> None:
        self._deps, self._meter = deps, meter

    def routes(self) -> list[web.RouteDef]:
        pages = {"/resource": self._resource, "/cadvisor": self._cadvisor, "/probes": self._probes, "/slis": _slis}
        return [web.get(f"/metrics{path}", handler) for path, handler in ({"": self._kubelet} | pages).items()]

    async def _kubelet(self, _: web.Request) -> web.Response:
        page, active = _Page(), [known for known in self._deps.known.values() if not known.over]
        reports = [known.report for known in active if known.report]
        runs = [each.run for report in reports for each in report.containers if each.run]
        states = collections.Counter("running" if run.finished_at is None else "exited" for run in runs)
        page.add({}, {"kubelet_running_pods": len(reports)})
        page.add({"static": ""}, dict.fromkeys(("kubelet_active_pods", "kubelet_desired_pods"), len(active)))
        for state in ("running", "exited"):
            page.add({"container_state": state}, {"kubelet_running_containers": states[state]})
        page.add({"node": self._deps.info.settings.node.name}, {"kubelet_node_name": 1})
        major, minor, _patch = KUBELET_VERSION.removeprefix("v").split(".")
        page.add({"git_version": KUBELET_VERSION, "major": major, "minor": minor}, {"kubernetes_build_info": 1})

        claims: dict[tuple[str, str], Disk] = {}  # Several pods may have one claim, and a series must come once.
        for reading in await self._meter.read((known for known in active if _claims(known.pod)), storage=True):
            pod, disks = reading.known.pod, reading.details.volumes
            found = _claims(pod).items()
            claims |= {(pod["metadata"]["namespace"], claim): disks[name] for name, claim in found if name in disks}
        for (namespace, claim), disk in claims.items():
            figures = {f"kubelet_volume_stats_{name}": getattr(disk, key) for name, key in _VOLUME_FIGURES.items()}
            page.add({"namespace": namespace, "persistentvolumeclaim": claim}, figures)
        return page.response(generate_latest())

    async def _resource(self, _: web.Request) -> web.Response:
        page, (node, readings) = _Page(), await self._meter.read_node()
        # metrics-server drops a node whose counters are zero, and an idle Node here uses nothing at all.
        page.add({}, _use("node", Used(max(node.cpu_seconds, 1e-6), node.cores, max(node.memory, 1))), time.time())
        for reading in readings:
            page.add(_pod_labels(reading), _use("pod", reading.total), reading.time)
            for name, used in reading.containers.items():
                figures = _use("container", used) | {"container_start_time_seconds": reading.started_at(name)}
                page.add({"container": name} | _pod_labels(reading), figures, reading.time)
        page.add({}, {"resource_scrape_error": 0})
        return page.response()

    async def _cadvisor(self, _: web.Request) -> web.Response:
        """As in cAdvisor, the Node and each pod have series too, whose `container` and `image` are empty."""
        page, (node, readings) = _Page(), await self._meter.read_node(storage=True)
        site = self._deps.backend.site
        page.add({}, {"machine_cpu_cores": site.cpus, "machine_memory_bytes": site.memory, "machine_scrape_error": 0})
        blank = dict.fromkeys(("container", "image", "name", "namespace", "pod"), "")
        _add_cgroup(page, blank | {"id": "/"}, node, time.time())
        for reading in readings:
            uid = reading.known.folder.uid
            pod = blank | _pod_labels(reading) | {"id": f"/kubepods/pod{uid}"}
            _add_cgroup(page, pod, reading.total, reading.time)
            for name, used in reading.containers.items():
                if run := reading.run(name):
                    identity = f"{uid}-{name}-{run.attempt}"
                    own = {
                        "container": name,
                        "image": run.image_name,
                        "name": identity,
                        "id": f"{pod['id']}/{identity}",
                    }
                    _add_cgroup(page, pod | own, used, reading.time)
                    page.add(pod | own, _container_figures(reading, name), reading.time)
        return page.response()

    async def _probes(self, _: web.Request) -> web.Response:
        page = _Page()
        for reading in await self._meter.read(self._deps.known.values()):
            durations: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0, 0])
            pod = _pod_labels(reading)
            for probe in reading.details.probes:
                labels = {"container": probe.container, "probe_type": probe.kind, "result": probe.result}
                page.add(pod | labels | {"pod_uid": reading.known.folder.uid}, {"prober_probe_total": probe.count})
                durations[probe.container, probe.kind][0] += probe.count
                durations[probe.container, probe.kind][1] += probe.seconds
            for (container, kind), (count, seconds) in durations.items():
                figures = {"prober_probe_duration_seconds_count": count, "prober_probe_duration_seconds_sum": seconds}
                page.add(pod | {"container": container, "probe_type": kind}, figures)
        return page.response()


async def _slis(_: web.Request) -> web.Response:
    page = _Page()
    page.add({"name": "ping", "type": "healthz"}, {"kubernetes_healthcheck": 1})
    return page.response()


def _claims(pod: Json) -> dict[str, str]:
    """By the names of the volumes."""
    return {each["name"]: name for each in pod["spec"].get("volumes", ()) if (name := claim_name(pod, each))}


def _pod_labels(reading: Reading) -> dict[str, str]:
    about = reading.known.pod["metadata"]
    return {"namespace": about["namespace"], "pod": about["name"]}


def _use(level: str, used: Used) -> dict[str, float]:
    return {f"{level}_cpu_usage_seconds_total": used.cpu_seconds, f"{level}_memory_working_set_bytes": used.memory}


def _add_cgroup(page: _Page, labels: dict[str, str], used: Used, when: float) -> None:
    """Neither the page cache nor swap is ever charged to a container."""
    page.add(labels | {"cpu": "total"}, {"container_cpu_usage_seconds_total": used.cpu_seconds}, when)
    memory = dict.fromkeys(("working_set_bytes", "usage_bytes", "rss"), used.memory) | {"cache": 0, "swap": 0}
    figures = {f"container_memory_{name}": value for name, value in memory.items()}
    page.add(labels, {**figures, "container_last_seen": when}, when)


def _container_figures(reading: Reading, name: str) -> dict[str, float]:
    figures = {"container_start_time_seconds": reading.started_at(name)}
    if layer := reading.details.layers.get(name):
        figures |= {"container_fs_usage_bytes": layer.used, "container_fs_limit_bytes": layer.capacity}
    if container := reading.planned(name):
        figures["container_spec_memory_limit_bytes"] = container.memory_limit or 0
        figures["container_spec_cpu_shares"] = max(container.cpu_request * 1024 // 1000, 2)
        figures["container_spec_cpu_period"] = _PERIOD
        if container.cpu_limit:
            figures["container_spec_cpu_quota"] = container.cpu_limit * _PERIOD // 1000
            figures["container_cpu_cfs_periods_total"] = (reading.time - reading.started_at(name)) * 1e6 // _PERIOD
            figures["container_cpu_cfs_throttled_periods_total"] = 0
            figures["container_cpu_cfs_throttled_seconds_total"] = 0
    return figures
