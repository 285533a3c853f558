"""/metrics/resource and /stats/summary, which a cluster's own metrics-server and dashboards read from each kubelet."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpk.base.records import Json
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.metrics_api import timestamp
from hpk.kubelet.server.usage import Meter, Reading, Used


class Stats:
    def __init__(self, deps: Dependencies, meter: Meter) -> None:
        self._deps, self._meter = deps, meter
        self._started = time.time()

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics/resource", self._resource), web.get("/stats/summary", self._summary)]

    async def _resource(self, _: web.Request) -> web.Response:
        registry = CollectorRegistry()
        registry.register(_Resources(*await self._meter.read_node()))
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _summary(self, _: web.Request) -> web.Response:
        used, readings = await self._meter.read_node()
        node = {"nodeName": self._deps.info.settings.node.name, **_figures(used, time.time(), self._started)}
        return web.json_response({"node": node, "pods": [_pod_summary(reading) for reading in readings]})


@dataclass(eq=False)
class _Resources(Collector):
    node: Used
    readings: list[Reading]

    def collect(self) -> Iterator[Metric]:
        pods = [([_names(r)["namespace"], _names(r)["name"]], r) for r in self.readings]
        containers = [([name, *labels], r, name) for labels, r in pods for name in r.containers]
        # metrics-server drops a node whose counters are zero, and an idle Node here uses nothing at all.
        node = Used(max(self.node.cpu_seconds, 1e-6), self.node.cores, max(self.node.memory, 1))
        yield from _families("node", [], [([], node, time.time())])
        yield from _families("pod", ["namespace", "pod"], [(labels, r.total, r.time) for labels, r in pods])
        names = ["container", "namespace", "pod"]
        yield from _families("container", names, [(labels, r.containers[n], r.time) for labels, r, n in containers])
        starts = GaugeMetricFamily("container_start_time_seconds", "When the container started", labels=names)
        for labels, reading, name in containers:
            starts.add_metric(labels, _started_at(reading, name), timestamp=reading.time)
        yield starts


def _families(level: str, names: list[str], rows: list[tuple[list[str], Used, float]]) -> Iterator[Metric]:
    cpu = CounterMetricFamily(f"{level}_cpu_usage_seconds", f"CPU time used by the {level}", labels=names)
    memory = GaugeMetricFamily(f"{level}_memory_working_set_bytes", f"Memory used by the {level}", labels=names)
    for labels, used, when in rows:
        cpu.add_metric(labels, used.cpu_seconds, timestamp=when)
        memory.add_metric(labels, used.memory, timestamp=when)
    yield from (cpu, memory)


def _names(reading: Reading) -> Json:
    return {key: reading.known.pod["metadata"][key] for key in ("name", "namespace", "uid")}


def _started_at(reading: Reading, container: str) -> float:
    report = reading.known.report
    run = report and report.container(container).run
    return run.started_at if run else reading.time


def _pod_summary(reading: Reading) -> Json:
    containers = [
        {"name": name, **_figures(used, reading.time, _started_at(reading, name))}
        for name, used in reading.containers.items()
    ]
    started = min(_started_at(reading, name) for name in reading.containers)
    return {"podRef": _names(reading), "containers": containers, **_figures(reading.total, reading.time, started)}


def _figures(used: Used, when: float, started: float) -> Json:
    cpu = {"usageNanoCores": round(used.cores * 1e9), "usageCoreNanoSeconds": round(used.cpu_seconds * 1e9)}
    memory = {"usageBytes": used.memory, "workingSetBytes": used.memory}
    now = {"time": timestamp(when)}
    return {"startTime": timestamp(started), "cpu": now | cpu, "memory": now | memory}
