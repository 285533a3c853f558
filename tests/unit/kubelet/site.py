"""The kubelet's real workers, planner and back end, on the fakes of world.py and the fake Slurm."""

import asyncio
import contextlib
from dataclasses import replace
from random import Random

from hpk.backends.router import Router
from hpk.base.records import loads
from hpk.kube.informer import Informer
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import Events
from hpk.kubelet.inputs.planner import Planner
from hpk.kubelet.pods.workers import Workers
from hpk.model.network import NetworkPlan
from hpk.model.plan import Plan
from hpk.state.layout import ClusterFolder
from tests.unit.cluster import cluster_info
from tests.unit.kubelet.world import FakeApi, FakeLinks
from tests.unit.pods import IMAGE
from tests.unit.slurm.fake import FakeSlurm


class Images:
    def find(self, name):
        return replace(IMAGE, path=__file__)  # The kubelet checks that the file is there.

    async def pull(self, name, secrets):
        await asyncio.sleep(1)
        return self.find(name)


class Network:
    def __init__(self):
        self.released = []

    async def start(self):
        pass

    def plan_for(self, pod, previous, nodes):
        return NetworkPlan()

    def api_address(self, plan):
        return "10.96.0.1", 443

    def observe(self, uid, report):
        pass

    def vacate(self, uid):
        pass

    def release(self, uid):
        self.released.append(uid)


class Site:
    def __init__(self, root, seed=0, **settings):
        self.random, self.folder, self.settings = Random(seed), ClusterFolder(root), settings
        self.api, self.slurm, self.links = FakeApi(self.random), FakeSlurm(), FakeLinks()
        self.images, self.kubelet = Images(), None
        self.api.put("namespaces", "ns")

    async def crash(self):
        self.links.subscribe(None)
        while self.kubelet and self.kubelet.cancel():  # Python 3.11's wait_for can swallow one cancellation
            await asyncio.wait([self.kubelet], timeout=0.001)
        if self.kubelet and not self.kubelet.cancelled():
            self.kubelet.result()

    async def restart(self):
        await self.crash()
        self.kubelet = asyncio.create_task(self._kubelet())

    async def cause_fault(self, number):
        """The numbers from 0 to 7 stand for faults of the kubelet, Slurm and the API server. Others do nothing."""
        match number:
            case 0:
                await self.crash()
            case 1 | 2 | 3:
                await self.restart()
            case 4:
                self.slurm.lose_replies += 1
            case 5:
                self.slurm.lose_requests += 1
            case 6:
                self.slurm.down = self.random.random() < 0.3
            case 7:
                self.api.down, self.api.flaky = self.random.random() < 0.3, self.random.random() < 0.5

    async def wait(self, seconds=3):
        if (await asyncio.wait([self.kubelet], timeout=seconds))[0]:
            self.kubelet.result()

    def plan(self, name):
        return loads(Plan, self.folder.pod(name).plan.read_bytes())

    def status(self, name):
        return self.api.pods[name]["status"]

    def add_parts(self, deps):
        """For a test that needs more of the kubelet. The fake link serves only the workers."""

    async def _kubelet(self):
        info = cluster_info(self.settings)
        async with asyncio.TaskGroup() as tasks:
            backend = Router(self.folder, info, lambda uid: workers.wake(uid), self.links, run=self.slurm)
            events, pods = Events(self.api, "node"), Informer(self.api, "/api/v1/pods")
            deps = Dependencies(self.folder, info, self.api, self.links, backend, events, tasks, pods)
            self.network = Network()
            planner = Planner(deps, self.images, self.network)
            self.add_parts(deps)
            workers = Workers(deps, planner)
            await workers.adopt()
            for work in (backend.run(), events.run(), pods.run()):
                deps.spawn(work)
            await planner.start()
            await pods.synced.wait()
            workers.follow()
            with contextlib.closing(workers):
                await asyncio.Future()
