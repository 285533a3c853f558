"""A Slurm that has time limits, and agents that stand by, stop at the warning and give up idle allocations."""

import asyncio
import contextlib
import dataclasses
import re
import time

from hpk.base import records
from hpk.base.times import timestamp
from hpk.kube.api import ApiError
from hpk.model.cause import Cause
from hpk.model.messages import Connected, Disconnected, ReportMessage
from hpk.model.plan import Plan
from hpk.model.report import CONTINUING, RELEASED, TERMINATED, TIME_LIMIT, ContainerReport, Report, Run
from hpk.state.files import read_record
from hpk.state.layout import pod_of
from tests.unit.kubelet.site import Site
from tests.unit.kubelet.world import FakeApi
from tests.unit.pods import pod
from tests.unit.slurm.fake import FakeSlurm

REPLICA_SET = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}


def limit_of(job):
    return 60 * int(job.flags["time"])


class TimedSlurm(FakeSlurm):
    def _squeue(self, flags, words):
        def left(line):
            job = self.jobs[line[1]]
            seconds = max(limit_of(job) - job.elapsed, 0)
            return f"{line[1]}{line[2]}|{seconds // 60}:{seconds % 60:02}|"

        result = super()._squeue(flags, words)
        return dataclasses.replace(result, out=re.sub(r"(?m)^(\d+)(.*?)\|UNLIMITED\|", left, result.out))


class StrictApi(FakeApi):
    """It notes each status that the real one would refuse."""

    def __init__(self, random):
        super().__init__(random)
        self.refused = []

    def _apply(self, method, parts, body):
        old = self.pods.get(parts[6]) if method == "PUT" else None
        if old and old["spec"]["restartPolicy"] == "Never":
            for before, after in zip(*(each["status"].get("containerStatuses", ()) for each in (old, body))):  # noqa: B905
                if "terminated" in before["state"] and "terminated" not in after["state"]:
                    self.refused.append(after)
                    raise ApiError(422, "may not be transitioned to non-terminated state")
        return super()._apply(method, parts, body)


class TimedSite(Site):
    def __init__(self, root, seed=0, **settings):
        super().__init__(root, seed, **{"slurm": {"time": 10}, "pools": {"pack": "off"}} | settings)
        self.api, self.slurm = StrictApi(self.random), TimedSlurm()
        self.api.put("namespaces", "ns")
        self.slurm.on_signal, self.slurm.kill_wait = self._signal, 2
        self.agents = {}
        self.running, self.runs, self.faults = (
            {},
            {},
            [],
        )  # by pod: its job, and each (job, attempt, start)
        self.work, self.broken = {}, set()  # the seconds that pods have yet to work, and those that cannot begin
        self.chance, self.lags, self.linking = 1, [0], 1  # of a job's start in a second; of files; of a link

    def create(self, name, annotation=None, *, owner=None, policy="Never", work=None, **spec):
        about = {"name": name, "uid": name, "labels": {"app": "web" if owner else name}}
        about |= {"creationTimestamp": timestamp(time.time())}
        about |= {"annotations": {"slurm-job.hpk.io/continue": annotation}} if annotation else {}
        about |= {"ownerReferences": [owner]} if owner else {}
        self.work[name] = work or float("inf")
        self.api._store(pod(metadata=about, restartPolicy=policy, terminationGracePeriodSeconds=5, **spec))

    def create_replica(self, name):
        self.create(name, owner=REPLICA_SET, policy="Always")

    def entry(self, name):
        return self.status(name)["containerStatuses"][0]

    def jobs_of(self, name):
        return [job for job in self.slurm.jobs.values() if pod_of(job.uid) == name]

    def end_job(self, job, state):
        """As at a preemption: all processes get SIGTERM at once."""
        self._signal(job, "TERM")
        job.state = "COMPLETING"
        asyncio.get_running_loop().call_later(2, job.end, state)

    def _signal(self, job, name):
        if name == "TERM" and job.id in self.agents:
            self.agents[job.id].terminated = True

    async def schedule(self):
        while True:
            await asyncio.sleep(1)
            for job in self.slurm.live():
                if job.state == "PENDING" and self.random.random() < self.chance:
                    self.start(job)

    def start(self, job):
        job.start()
        self.agents[job.id] = TimedAgent(job, self)


class TimedAgent:
    def __init__(self, job, site):
        self.job, self.plan, self.terminated = job, None, False
        self._site, self._folder, self._uid = site, site.folder.pod(job.uid), pod_of(job.uid)
        self._lag, self._can_link = site.random.choice(site.lags), site.random.random() < site.linking
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        self._read_plan()
        if not self.plan or not self.job.claim():
            self.job.end("FAILED")
            return
        while time.time() < self.plan.standby_until and not (self.plan.stop or self._interruption()):
            await asyncio.sleep(1)
            self._read_plan()
        self._report = Report(0, self.job.id, "n1", time.time(), pod_ip="10.0.0.1", term=self.plan.term)
        if self.plan.standby_until or self.plan.stop:
            self._can_link = False
            self._tell(finished=True, failure=self.plan.stop.cause if self.plan.stop else Cause(CONTINUING))
        else:
            try:
                await (self._wait_in_vain() if self._uid in self._site.broken else self._run_container())
            finally:
                if self._site.running.get(self._uid) is self.job:
                    del self._site.running[self._uid]
                if self._site.links.agents.get(self._uid) is self:
                    del self._site.links.agents[self._uid]
                    self._site.links.listener(self._uid, Disconnected())
        self._write(self._folder.exit, b"0")
        if not self.terminated:
            self.job.end()

    def _interruption(self):
        if self.terminated:
            return Cause(TERMINATED)
        return Cause(TIME_LIMIT, "Its time is up.") if self.job.elapsed > limit_of(self.job) - 25 else None

    async def _wait_in_vain(self):
        self._tell()
        await asyncio.sleep(self.plan.release_after)
        self._tell(finished=True, failure=Cause(RELEASED, "idle"), stuck=Cause("FailedMount", "no such path"))

    async def _run_container(self):
        site, uid = self._site, self._uid
        if uid in site.running:
            site.faults.append(f"{uid} runs in jobs {site.running[uid].id} and {self.job.id}")
        site.running[uid], run = self.job, Run(self.plan.containers[0].first_attempt, "image", "id", time.time())
        site.runs.setdefault(uid, []).append((self.job, run.attempt, asyncio.get_running_loop().time()))
        self._tell(initialized=True, containers=(ContainerReport("main", run, started=True, ready=True),))
        while site.work[uid] > 0 and not (self.plan.stop or self._interruption()):
            await asyncio.sleep(1)
            site.work[uid] -= 1
            self._redial()
            self._read_plan()
        failure = None if site.work[uid] <= 0 else self.plan.stop.cause if self.plan.stop else self._interruption()
        await asyncio.sleep(0 if self.terminated else 2)  # It writes a checkpoint, and exits with 0.
        del site.running[uid]
        run = dataclasses.replace(run, finished_at=time.time(), reason="Completed")
        self._tell(failure=failure, containers=(ContainerReport("main", run),))
        await asyncio.sleep(0.1)
        self._tell(finished=True)

    def _read_plan(self):
        if (plan := read_record(self._folder.plan, Plan)) and not (self.plan and self.plan.revision > plan.revision):
            self.plan = plan

    def _redial(self):
        links = self._site.links
        if self._can_link and links.listener and links.agents.get(self._uid) is not self:
            links.agents[self._uid] = self
            links.listener(self._uid, Connected())
            links.listener(self._uid, ReportMessage(self._report))

    def _tell(self, **fields):
        self._report = dataclasses.replace(self._report, sequence=self._report.sequence + 1, **fields)
        self._write(self._folder.report, records.dumps(self._report))
        self._redial()
        if self._site.links.agents.get(self._uid) is self:
            self._site.links.listener(self._uid, ReportMessage(self._report))

    def _write(self, path, data):
        def appear():
            with contextlib.suppress(FileNotFoundError):
                if self._folder.lock.read_text() == self.job.id:  # A late write cannot show in a newer folder.
                    path.write_bytes(data)

        asyncio.get_running_loop().call_later(self._lag + self._report.sequence / 1000, appear)
