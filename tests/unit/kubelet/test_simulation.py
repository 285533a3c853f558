"""The kubelet's real workers and Slurm back end, under seeded crashes, lost replies and late files."""

import asyncio
import logging
import os

import pytest

from tests.unit.clock import simulate
from tests.unit.kubelet.site import Site
from tests.unit.kubelet.world import Agent

PODS = 12
SEEDS = int(os.environ.get("HPK_SEEDS", 20))


class Simulation(Site):
    def __init__(self, root, seed):
        super().__init__(root, seed)
        self.truths, self.agents, self.deleted = {}, {}, set()
        self.slurm.on_signal, self.slurm.kill_wait = self._signal, 2
        self.own_job = self.slurm.add()

    async def run(self):
        scheduling = asyncio.create_task(self._schedule())
        await self.restart()
        waiting = [f"p{number}" for number in range(PODS)]
        while waiting or self.random.random() < 0.95:
            if waiting and self.random.random() < 0.3:
                self.api.create(waiting.pop())
            await self._mischief()
            await asyncio.sleep(self.random.choice([0.005, 0.015, 0.03, 0.3, 2, 8]))
        self.api.down = self.api.flaky = self.slurm.down = False
        self.slurm.submit_limit = None
        await self.restart()
        await asyncio.wait([self.kubelet, scheduling], timeout=900, return_when=asyncio.FIRST_COMPLETED)
        assert not self.kubelet.done() and not scheduling.done()

    async def _mischief(self):
        random, slurm = self.random, self.slurm
        running = [job for job in slurm.live() if job.state == "RUNNING" and job.id in self.agents]
        await self.cause_fault(fault := random.randrange(16))
        match fault:
            case 6:
                slurm.submit_limit = random.choice([None, None, 2])
            case 8 if self.api.pods:
                name = random.choice(sorted(self.api.pods))
                self.deleted.add(name)
                self.api.delete(name, random.choice([0, 3]))
            case 9 if running:  # the node fails, or the agent is killed
                job = random.choice(running)
                self.agents[job.id][1].cancel()
                job.end(random.choice(["NODE_FAIL", "FAILED"]))
            case 10 if running:
                self._signal(job := random.choice(running), "TERM")
                job.state = "COMPLETING"
                asyncio.get_running_loop().call_later(2, job.end, random.choice(["CANCELLED", "TIMEOUT", "PREEMPTED"]))
            case 11:
                for job in slurm.jobs.values():
                    job.forgotten = not job.alive

    def _signal(self, job, name):
        if name == "TERM" and job.id in self.agents:
            self.agents[job.id][0].terminated = True

    async def _schedule(self):
        while True:
            await asyncio.sleep(1)
            for job in self.slurm.live():
                if job.state == "PENDING" and job is not self.own_job and self.random.random() < 0.3:
                    job.start()
                    agent = Agent(job, self.folder.pod(job.uid), self.links, self.random, self.truths)
                    self.agents[job.id] = agent, asyncio.create_task(agent.run())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_pod_runs_at_most_once_ends_truly_and_leaves_no_job(tmp_path, seed, caplog):
    world = Simulation(tmp_path, seed)
    simulate(world.run())

    assert not [record.exc_text for record in caplog.records if record.levelno >= logging.ERROR]
    assert world.slurm.live() == [world.own_job] and not world.own_job.signals
    assert sorted(world.api.pods) == sorted({f"p{number}" for number in range(PODS)} - world.deleted)
    assert sorted(path.name for path in world.folder.pods.iterdir()) == sorted(world.api.pods)
    for name, phases in world.api.phases.items():
        assert not {"Succeeded", "Failed"} & set(phases[:-1]), "a final phase was changed"
        assert phases[-1] != "Succeeded" or world.truths[name] == 0
    for name, pod in world.api.pods.items():
        status, truth = pod["status"], world.truths.get(name, "not run")
        assert status["phase"] == ("Succeeded" if truth == 0 else "Failed"), (name, truth, status)
        if truth == 3:
            assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
        elif truth != 0:
            assert status["reason"], (name, status)
