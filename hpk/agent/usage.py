"""Answers the kubelet's requests for what the pod uses, from which it serves its metrics."""

import asyncio
import math
import time
from collections.abc import Mapping

from hpk.agent.container import ContainerRunner, PodDependencies
from hpk.agent.runtime.node.paths import measure
from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread
from hpk.link.client import LinkClient
from hpk.model.messages import DetailsMessage, Disk, Message, ProbeCount, StorageWanted, UsageMessage, UsageWanted

STORAGE_PATIENCE = 1  # A slower walk goes on, and its figures serve the next request.
STORAGE_KEPT = 10
WALK_BUDGET = 0.01  # the part of the time that walks may take


class Usage:
    def __init__(self, pod: PodDependencies, runners: Mapping[str, ContainerRunner], link: LinkClient) -> None:
        self._pod, self._runners, self._link = pod, runners, link
        self._tasks = TaskSet()
        self._disks: tuple[dict[str, Disk], dict[str, Disk], dict[str, Disk]] = {}, {}, {}
        self._walk: asyncio.Task[None] | None = None
        self._next_walk = 0.0

    def receive(self, message: Message) -> None:
        if isinstance(message, UsageWanted):
            self._tasks.spawn(self._answer())
        elif isinstance(message, StorageWanted) and time.monotonic() >= self._next_walk:
            self._next_walk = math.inf
            self._walk = self._tasks.spawn(in_thread(self._measure, list(self._runners)))

    async def _answer(self) -> None:
        walk, self._walk = self._walk, None
        if walk:
            await asyncio.wait([walk], timeout=STORAGE_PATIENCE)
        usage = {name: container.usage() for name, (container, _) in self._pod.running.items()}
        probes = tuple(
            ProbeCount(name, *key, *totals)
            for name, runner in self._runners.items()
            for key, totals in runner.probes.items()
        )
        self._link.send(DetailsMessage(probes, *self._disks))
        self._link.send(UsageMessage(time.monotonic(), usage))

    def _measure(self, containers: list[str]) -> None:
        began = time.monotonic()
        layers, volumes = self._pod.runtime.disks()
        folder = self._pod.folder.logs
        logs = {name: disk for name in containers if (disk := measure(folder, prefix=f"{name}."))}
        self._disks = layers, logs, volumes
        self._next_walk = time.monotonic() + max((time.monotonic() - began) / WALK_BUDGET, STORAGE_KEPT)
