"""What pods use. Agents are asked only when someone wants to know.

summary.py, prometheus.py and metrics_api.py serve the figures.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from hpk.base.frozen import frozen
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.model.messages import DetailsMessage, Disconnected, Message, StorageWanted, UsageMessage, UsageWanted
from hpk.model.plan import Container
from hpk.model.report import Run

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
    details: DetailsMessage

    def run(self, container: str) -> Run | None:
        return self.known.report.container(container).run if self.known.report else None

    def started_at(self, container: str) -> float:
        return run.started_at if (run := self.run(container)) else self.time

    def planned(self, container: str) -> Container | None:
        containers = self.known.plan.containers if self.known.plan else ()
        return next((each for each in containers if each.name == container), None)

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
        self._details: dict[str, DetailsMessage] = {}
        self._answers: dict[str, asyncio.Future[None]] = {}
        deps.links.subscribe(self._on_message)

    async def read(self, pods: Iterable[KnownPod], *, storage: bool = False) -> list[Reading]:
        """Pods that do not run, or whose link is down, are left out."""
        linked = [known for known in pods if self._deps.links.connected(known.folder.uid)]
        await self._ask(linked, storage)
        if unsettled := [known for known in linked if not self._reading(known)]:
            await asyncio.sleep(LEAST_WINDOW)
            await self._ask(unsettled, storage)
        return [reading for known in linked if (reading := self._reading(known)) and reading.containers]

    async def read_node(self, *, storage: bool = False) -> tuple[Used, list[Reading]]:
        readings = await self.read(self._deps.known.values(), storage=storage)
        total = add_up(reading.total for reading in readings)
        return Used(self.cpu_seconds, total.cores, total.memory), readings

    async def _ask(self, pods: list[KnownPod], storage: bool) -> None:
        answers = []
        for uid in (known.folder.uid for known in pods):
            if storage:
                self._deps.links.send(uid, StorageWanted())
            if self._deps.links.send(uid, UsageWanted()):
                answers.append(self._answers.setdefault(uid, asyncio.get_running_loop().create_future()))
        if answers:
            await asyncio.wait(answers, timeout=ANSWER_SECONDS)

    def _on_message(self, uid: str, message: Message) -> None:
        if isinstance(message, DetailsMessage):
            self._details[uid] = message
        if isinstance(message, UsageMessage):
            self._keep(uid, Sample(message.clock, time.time(), message.containers))
        elif isinstance(message, Disconnected):
            self._samples.pop(uid, None)
            self._details.pop(uid, None)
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
        return Reading(known, last.time, window, containers, self._details.get(known.folder.uid, DetailsMessage()))
