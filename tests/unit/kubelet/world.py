"""All that surrounds a kubelet, in memory and on a simulated clock: an API server, links, and agents on late files."""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import itertools
import time

from hpk.base import records
from hpk.kube.api import ApiError
from hpk.model.cause import Cause
from hpk.model.messages import Connected, Disconnected, ReportMessage
from hpk.model.plan import Plan
from hpk.model.report import TERMINATED, ContainerReport, Report, Run
from hpk.state.files import read_record
from tests.unit.pods import pod


class FakeApi:
    def __init__(self, random):
        self.pods, self.phases = {}, collections.defaultdict(list)
        self.down, self.flaky = False, False
        self.objects = collections.defaultdict(dict)  # all but pods, by resource and name
        self.events, self.lagging = [], set()  # the watches of lagging resources deliver nothing
        self._random, self._history, self._changed = random, [], asyncio.Event()

    def create(self, name, *containers, **spec):
        self._store(pod(*containers, metadata={"name": name, "uid": name}, terminationGracePeriodSeconds=3, **spec))

    def put(self, resource, name, annotations=None, **fields):
        about = {"name": name, "uid": name, "resourceVersion": str(len(self._history) + 1)}
        about |= {"labels": {}, "annotations": annotations or {}} | (
            {} if resource == "namespaces" else {"namespace": "ns"}
        )
        self.objects[resource][name] = {"metadata": about, **fields}
        self._announce(resource, "MODIFIED", self.objects[resource][name])

    def catch_up(self):
        self.lagging.clear()
        self._changed.set()

    def delete(self, name, grace):
        if known := self.pods.get(name):
            marks = {"deletionTimestamp": "now", "deletionGracePeriodSeconds": grace}
            self._store(known | {"metadata": known["metadata"] | marks}, "MODIFIED" if grace else "DELETED")

    async def request(self, method, path, body=None, **_):
        await asyncio.sleep(0.01)
        if self.down:
            raise ApiError(0, "down")
        result = copy.deepcopy(self._apply(method, path.split("/"), copy.deepcopy(body)))
        await asyncio.sleep(0.01)
        if self.flaky and self._random.random() < 0.1:
            raise ApiError(0, "the reply was lost")
        return result

    async def get(self, path):
        resource, name = path.split("/")[-2:]
        return copy.deepcopy(self.objects[resource].get(name))

    async def watch(self, path, params):
        watched = path.rpartition("/")[2]
        for version in itertools.count(int(params["resourceVersion"])):
            while version >= len(self._history) or watched in self.lagging:
                self._changed.clear()
                await self._changed.wait()
            if self.down:
                raise ApiError(410, "too old")
            resource, event = self._history[version]
            if resource == watched:
                yield copy.deepcopy(event)

    def _apply(self, method, parts, body):
        if "events" in parts:
            self.events.append(body)
            return {}
        if method == "GET":
            items = self.pods if parts[-1] == "pods" else self.objects[parts[-1]]
            return {"items": list(items.values()), "metadata": {"resourceVersion": str(len(self._history))}}
        if not (known := self.pods.get(name := parts[6])):
            raise ApiError(404, "not found")
        if method == "DELETE":
            return self.delete(name, 0)
        if body["metadata"]["resourceVersion"] != known["metadata"]["resourceVersion"]:
            raise ApiError(409, "conflict")
        self.phases[name].append(body["status"]["phase"])
        return self._store(known | body)

    def _store(self, item, kind="MODIFIED"):
        item = item | {"metadata": item["metadata"] | {"resourceVersion": str(len(self._history) + 1)}}
        self.pods[item["metadata"]["name"]] = item
        if kind == "DELETED":
            del self.pods[item["metadata"]["name"]]
        self._announce("pods", kind, item)
        return item

    def _announce(self, resource, kind, item):
        self._history.append((resource, {"type": kind, "object": item}))
        self._changed.set()


class FakeLinks:
    def __init__(self):
        self.agents, self.listener = {}, None

    def subscribe(self, listener):
        self.agents, self.listener = {}, listener

    def connected(self, uid):
        return uid in self.agents

    def send(self, uid, message):
        if uid in self.agents:
            self.agents[uid].plan = message.plan


class Agent:
    """Runs one container for a while. `truth` is what became of it."""

    def __init__(self, job, folder, links, random, truths):
        self.job, self.plan, self.terminated = job, None, False
        self._folder, self._links, self._random, self._truths = folder, links, random, truths
        self._report = Report(0, job.id, "n1", time.time())
        self._lag = random.choice([0, 0, 3, 30])
        self._can_link = random.random() < 0.7

    async def run(self):
        uid = self._folder.uid
        self.plan = read_record(self._folder.plan, Plan)
        if uid in self._truths or not self.plan:  # a claim is atomic, however late its file shows
            self.job.end("FAILED")
            return
        self._truths[uid] = "not run"
        self._write(self._folder.lock, self.job.id.encode())
        try:
            await self._run_container(uid)
        finally:
            if self._links.agents.pop(uid, None):
                self._links.listener(uid, Disconnected())
        self._write(self._folder.exit, b"0")
        if not self.terminated:
            self.job.end()

    async def _run_container(self, uid):
        if self.plan.stop:
            self._tell(finished=True, failure=self.plan.stop.cause)
            return
        self._truths[uid], run = "cut short", Run(0, "image", "id", time.time())
        self._tell(initialized=True, containers=(ContainerReport("main", run),))
        for _ in range(self._random.choice([0, 1, 5, 40])):
            await asyncio.sleep(1)
            self._redial()
            with contextlib.suppress(AttributeError):
                self.plan = max(self.plan, read_record(self._folder.plan, Plan), key=lambda plan: plan.revision)
            if self.terminated or self.plan.stop:
                break
        failure = Cause(TERMINATED) if self.terminated else self.plan.stop and self.plan.stop.cause
        code = 0 if self.terminated or self.plan.stop else self._random.choice([0, 0, 3])
        if not failure:
            self._truths[uid] = code
        run = dataclasses.replace(run, finished_at=time.time(), exit_code=code, reason="Completed")
        self._tell(finished=True, failure=failure, containers=(ContainerReport("main", run),))

    def _redial(self):
        if self._can_link and self._links.listener and not self._links.connected(self._folder.uid):
            self._links.agents[self._folder.uid] = self
            self._links.listener(self._folder.uid, Connected())
            self._send()

    def _tell(self, **fields):
        self._report = dataclasses.replace(self._report, sequence=self._report.sequence + 1, **fields)
        text = records.dumps(self._report)
        if self._random.random() < 0.2:
            self._write(self._folder.report, text[:20])
        self._write(self._folder.report, text, 0.5)
        self._redial()
        self._send()

    def _send(self):
        if self._links.connected(self._folder.uid):
            self._links.listener(self._folder.uid, ReportMessage(self._report))

    def _write(self, path, data, delay=0):
        def appear():
            with contextlib.suppress(FileNotFoundError):
                path.write_bytes(data)

        asyncio.get_running_loop().call_later(self._lag + delay + self._report.sequence / 1000, appear)
