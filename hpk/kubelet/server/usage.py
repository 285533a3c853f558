"""The CPU and memory that pods use. Agents are asked only when someone wants to know.

Stats serves the figures as /metrics/resource and /stats/summary, which a cluster's own metrics-server and dashboards
read from each kubelet.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.model.messages import Disconnected, Message, UsageMessage, UsageWanted

ANSWER_SECONDS = 3
LEAST_WINDOW, GOOD_WINDOW, MOST_WINDOW = 1, 10, 90  # seconds between the two samples that give a CPU rate


@frozen
class Sample:
    clock: float  # the agent's
    time: float  # the kubelet's, in seconds since the epoch
    containers: dict[str, tuple[float, int]]  # CPU seconds, and bytes of memory


@frozen
class Used:
    cpu_seconds: float
    cores: float
    memory: int


@frozen
class Reading:
    known: KnownPod
    time: float
    window: float
    containers: dict[str, Used]

    @property
    def total(self) -> Used:
        return add_up(self.containers.values())


def add_up(parts: Iterable[Used]) -> Used:
    parts = list(parts)
    return Used(sum(p.cpu_seconds for p in parts), sum(p.cores for p in parts), sum(p.memory for p in parts))


class UsageMeter:
    def __init__(self, deps: Dependencies) -> None:
        self.cpu_seconds = 0.0  # of all pods, as far as samples show; it never falls, as a counter must not
        self._deps = deps
        self._samples: dict[str, deque[Sample]] = {}
        self._answers: dict[str, asyncio.Future[None]] = {}
        deps.links.subscribe(self._on_message)

    async def read(self, pods: Iterable[KnownPod]) -> list[Reading]:
        """Pods that do not run, or whose link is down, are left out."""
        linked = [known for known in pods if self._deps.links.connected(known.folder.uid)]
        await self._ask(linked)
        if unsettled := [known for known in linked if not self._reading(known)]:
            await asyncio.sleep(LEAST_WINDOW)
            await self._ask(unsettled)
        return [reading for known in linked if (reading := self._reading(known)) and reading.containers]

    async def read_node(self) -> tuple[Used, list[Reading]]:
        readings = await self.read(self._deps.known.values())
        total = add_up(reading.total for reading in readings)
        return Used(self.cpu_seconds, total.cores, total.memory), readings

    async def _ask(self, pods: list[KnownPod]) -> None:
        answers = []
        for uid in (known.folder.uid for known in pods):
            if self._deps.links.send(uid, UsageWanted()):
                answers.append(self._answers.setdefault(uid, asyncio.get_running_loop().create_future()))
        if answers:
            await asyncio.wait(answers, timeout=ANSWER_SECONDS)

    def _on_message(self, uid: str, message: Message) -> None:
        if isinstance(message, UsageMessage):
            self._keep(uid, Sample(message.clock, time.time(), message.containers))
        elif isinstance(message, Disconnected):
            self._samples.pop(uid, None)
        else:
            return
        if answer := self._answers.pop(uid, None):
            answer.set_result(None)

    def _keep(self, uid: str, sample: Sample) -> None:
        samples = self._samples.setdefault(uid, deque())
        if samples:
            rises = [cpu - samples[-1].containers.get(name, (0, 0))[0] for name, (cpu, _) in sample.containers.items()]
            self.cpu_seconds += sum(rise for rise in rises if rise > 0)
            if min(rises, default=0) < 0 or sample.containers.keys() - samples[-1].containers.keys():
                samples.clear()  # A container has started since the last sample.
        if len(samples) >= 2 and sample.clock - samples[-2].clock < LEAST_WINDOW:
            samples.pop()
        samples.append(sample)
        while len(samples) > 1 and (
            sample.clock - samples[0].clock > MOST_WINDOW or sample.clock - samples[1].clock >= GOOD_WINDOW
        ):
            samples.popleft()

    def _reading(self, known: KnownPod) -> Reading | None:
        samples = self._samples.get(known.folder.uid)
        if not samples or time.time() - samples[-1].time > GOOD_WINDOW:
            return None
        first, last = samples[0], samples[-1]
        window = last.clock - first.clock
        if window < LEAST_WINDOW * 0.9:
            return None
        containers = {
            name: Used(cpu, (cpu - first.containers[name][0]) / window, memory)
            for name, (cpu, memory) in last.containers.items()
        }
        return Reading(known, last.time, window, containers)


class Stats:
    def __init__(self, deps: Dependencies, meter: UsageMeter) -> None:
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
