"""Indexed Jobs on a small machine, around the real kubelet: a Job controller, a Slurm that counts CPUs, and ranks."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import replace

from hpk.base import records
from hpk.base.tasks import now
from hpk.model.cause import Cause
from hpk.model.plan import Plan
from hpk.model.report import RELEASED, TERMINATED, TIME_LIMIT, ContainerReport, Report, Run
from hpk.model.variables import JobVariables
from hpk.slurm.commands import Result
from hpk.state.files import read_record
from tests.unit.backends.runners import FakeRunners
from tests.unit.kubelet.site import Site
from tests.unit.pods import container, pod
from tests.unit.slurm.fake import FakeSlurm

INDEX = "batch.kubernetes.io/job-completion-index"
WARNING = next(iter(JobVariables(warning_at=1).environment()))


def cpus_of(job):
    return int(job.flags.get("ntasks", 1)) * int(job.flags["cpus-per-task"])


def left_of(job):
    return max(60 * int(job.flags["time"]) - job.elapsed, 0)


class TimedSlurm(FakeSlurm):
    """Its jobs have time limits, and two nodes if they have several tasks."""

    def _squeue(self, flags, words):
        lines = super()._squeue(flags, words).out.splitlines(keepends=True)
        timed = (line.replace("UNLIMITED", f"0:{left_of(self.jobs[line.partition('|')[0]])}") for line in lines)
        return Result(0, "".join(timed))

    def _scontrol(self, flags, words):
        if words[1] != "job":
            return Result(0)
        job = self.jobs[words[2]]
        tasks, cpus = int(job.flags["ntasks"]), int(job.flags["cpus-per-task"])
        shares = {"n1": (tasks + 1) // 2 * cpus, "n2": tasks // 2 * cpus}
        nodes = (f"     Nodes={node} CPU_IDs=0-{each - 1} Mem={each * 600}\n" for node, each in shares.items() if each)
        return Result(
            0, f"JobId={job.id} \n   RunTime=0:{job.elapsed} TimeLimit={job.flags['time']}:00\n{''.join(nodes)}"
        )


class Links(FakeRunners):
    """Runners have links. Agents have none, so all their news comes through files."""

    def __init__(self, folder):
        super().__init__(folder)
        self._listeners = []

    def subscribe(self, listener):
        self._listeners = [*self._listeners, listener] if listener else []

    def _listener(self, name, message):
        for listener in self._listeners:
            listener(name, message)

    def connected(self, uid):
        return "/" in uid

    def send(self, uid, message):
        return self.connected(uid) and super().send(uid, message)


class Training:
    """A Job whose ranks make progress only while all of them run in one Slurm job, and keep it in a checkpoint."""

    def __init__(self, api, name, size, work, annotations):
        self.name, self.size, self.left, self.suspended = name, size, work, False
        self.graces = {}  # by index, where they are not the usual few seconds
        self.running, self.created = {}, {}  # Slurm's job by pod, and the index of each pod
        self._api, self._annotations = api, annotations

    def indexes(self, *phases):
        pods = (self._api.pods.get(name) for name in self.created)
        return {self.created[each["metadata"]["name"]] for each in pods if each and _phase(each) in phases}

    @property
    def complete(self):
        return len(self.indexes("Succeeded")) == self.size

    def reconcile(self, random):
        done = ",".join(map(str, sorted(self.indexes("Succeeded"))))
        spec = {"completionMode": "Indexed", "completions": self.size, "parallelism": self.size}
        status = {"completedIndexes": done, "conditions": [{"type": "Complete", "status": str(self.complete)}]}
        wanted = {"spec": spec | {"suspend": self.suspended}, "status": status}
        if not wanted.items() <= self._api.objects["jobs"].get(self.name, {}).items():
            self._api.put("jobs", self.name, **wanted)
        for name in self.created if self.suspended else ():
            if (known := self._api.pods.get(name)) and _phase(known) in ("Pending", "Running"):
                self._api.delete(name, 3)
        for index in sorted(set(range(self.size)) - self.indexes("Pending", "Running", "Terminating", "Succeeded")):
            if not self.suspended and random.random() < 0.5:
                self._create(index)

    def _create(self, index):
        name = f"{self.name}-{index}-{len(self.created)}"
        self.created[name] = index
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.name, "controller": True}
        about = {"name": name, "uid": name, "ownerReferences": [owner], "annotations": {INDEX: str(index)}}
        about["annotations"] |= self._annotations
        main = container(resources={"limits": {"cpu": "2"}})
        grace = self.graces.get(index, 3 + 3 * index)
        self._api._store(pod(main, metadata=about, subdomain=self.name, terminationGracePeriodSeconds=grace))


def _phase(known):
    phase = known["status"].get("phase", "Pending")
    return "Terminating" if "deletionTimestamp" in known["metadata"] and phase != "Succeeded" else phase


class GangSite(Site):
    def __init__(self, root, seed=0, cpus=8, **settings):
        super().__init__(root, seed, **settings)
        self.slurm, self.links, self.cpus = TimedSlurm(), Links(self.folder), cpus
        self.trainings, self.doomed, self.faults = [], set(), []
        self.stuck = set()  # the indexes of ranks that cannot begin
        self.idle = 0  # seconds for which jobs ran no rank
        self._ranks, self._begun, self._steps = set(), set(), itertools.count()

    def train(self, name, work, size=4, **annotations):
        ours = {f"slurm-job.hpk.io/{key.rstrip('_')}": value for key, value in annotations.items()}
        self.trainings.append(Training(self.api, name, size, work, ours))
        return self.trainings[-1]

    async def restart(self):
        await super().restart()
        asyncio.get_running_loop().call_later(1, self.links.reconnect)

    async def pass_time(self, seconds, until=lambda: False):
        for _ in range(seconds):
            if until():
                return
            self._tick()
            await asyncio.sleep(1)
            if self.kubelet.done() and not self.kubelet.cancelled():
                self.kubelet.result()
            for rank in [rank for rank in self._ranks if rank.done()]:
                self._ranks.remove(rank)
                rank.result()

    def running(self):
        return [job for job in self.slurm.live() if job.state == "RUNNING"]

    def _tick(self):
        for training in self.trainings:
            training.reconcile(self.random)
            jobs = list(training.running.values())
            if len(set(jobs)) > 1:
                self.faults.append(f"{training.name} runs in several jobs: {training.running}")
            training.left -= len(jobs) == training.size and training.left > 0
        busy = {job for training in self.trainings for job in training.running.values()}
        for job in self.slurm.live():
            if job.state == "RUNNING" and not left_of(job):
                job.end("TIMEOUT")
            elif job.state == "RUNNING":
                self.idle += job.id not in busy
            elif job.state == "PENDING" and sum(map(cpus_of, [job, *self.running()])) <= self.cpus:
                job.start()
                if not job.uid.startswith("pool."):
                    self._spawn(job.uid, job, job.id, time.time() + left_of(job) - 70, lambda _, job=job: job.end())
                elif not job.claim():
                    job.end("FAILED")
        for key, launch in list(self.links.started.items()):
            if launch.exit not in self._begun:
                self._begun.add(launch.exit)
                if job := self._job_of(key):
                    step = f"{job.id}.{next(self._steps)}"
                    self._spawn(key, job, step, int(launch.env[WARNING]), launch.exit)

    def _job_of(self, key):
        with contextlib.suppress(FileNotFoundError):
            record = self.folder.pod(key).job.read_text()
            return next((job for job in self.running() if job.uid in record), None)
        return None

    def _spawn(self, key, *details):
        self._ranks.add(asyncio.create_task(self._agent(self.folder.pod(key), *details)))

    async def _agent(self, folder, job, holder, warning_at, exited):
        def is_cancelled():
            return bool(job.state != "RUNNING" or (launch and launch.signal) or holder in self._cancelled())

        launch, plan = self.links.started.get(folder.uid), read_record(folder.plan, Plan)
        if not plan or folder.lock.exists():
            exited(75)
            return
        folder.lock.write_text(holder)
        while time.time() < plan.standby_until and not plan.stop and not is_cancelled():
            await asyncio.sleep(0.5)
            plan = read_record(folder.plan, Plan) or plan
        if not plan.standby_until or plan.stop:
            await self._rank(
                folder, job, Report(1, holder, "n1", time.time(), term=plan.term), warning_at, is_cancelled
            )
        if job.alive:
            with contextlib.suppress(FileNotFoundError):
                folder.exit.write_text("0")
            exited(0)

    def _cancelled(self):
        return {word for _, argv in self.slurm.calls[-20:] if argv[0] == "scancel" for word in argv}

    async def _rank(self, folder, job, report, warning_at, is_cancelled):
        def tell(**fields):
            with contextlib.suppress(FileNotFoundError):
                folder.report.write_bytes(records.dumps(replace(report, **fields)))

        plan = read_record(folder.plan, Plan)
        if not plan or plan.stop:
            tell(finished=True, failure=plan and plan.stop.cause)
            return
        training = next(each for each in self.trainings if plan.uid in each.created)
        if training.created[plan.uid] in self.stuck:
            tell()
            await asyncio.sleep(plan.release_after)
            tell(sequence=2, finished=True, failure=Cause(RELEASED, "idle"), stuck=Cause("FailedMount", "no such path"))
            return
        if plan.uid in training.running:
            self.faults.append(f"{plan.uid} runs twice")
        training.running[plan.uid] = job.id
        run = Run(plan.containers[0].first_attempt, "image", "id", time.time())
        tell(initialized=True, containers=(ContainerReport("main", run),))
        while training.left and not (
            plan.stop or is_cancelled() or time.time() > warning_at or plan.uid in self.doomed
        ):
            await asyncio.sleep(1)
            plan = read_record(folder.plan, Plan) or plan
        del training.running[plan.uid]
        failure = None
        if training.left and plan.uid not in self.doomed:
            failure = plan.stop.cause if plan.stop else Cause(TERMINATED if is_cancelled() else TIME_LIMIT, "stopped")
        code = 143 if training.left else 0
        run = replace(run, finished_at=time.time(), exit_code=code, reason="Error" if code else "Completed")
        if job.state != "NODE_FAIL":
            tell(
                sequence=2, finished=True, initialized=True, failure=failure, containers=(ContainerReport("main", run),)
            )


def follow_the_loop(monkeypatch):
    """Time limits are in seconds since the epoch, so that clock must jump with the loop's."""
    real, start = time.time, time.time()

    def simulated():
        with contextlib.suppress(RuntimeError):
            return start + now()
        return real()

    monkeypatch.setattr(time, "time", simulated)
