"""Gangs that compete for a small machine, with the real kubelet: in calm, and under seeded crashes and lost replies."""

import logging
import os

import pytest

from hpk.backends.pools import follow
from hpk.state.notices import read_notices
from tests.unit.backends.bench import simulated
from tests.unit.kubelet.gang_world import GangSite, cpus_of, follow_the_loop

SEEDS = int(os.environ.get("HPK_SEEDS", 8))


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, caplog):
    follow_the_loop(monkeypatch)
    monkeypatch.setattr(follow, "start_runners", lambda *_: None)
    yield
    assert not [each.exc_text or each.message for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


async def finish(site):
    await site.pass_time(3000, lambda: all(training.complete for training in site.trainings))
    assert all(training.complete for training in site.trainings), {
        name: (each["status"].get("phase"), each["status"].get("message")) for name, each in site.api.pods.items()
    }
    await site.pass_time(30, lambda: not site.slurm.live())
    assert not site.slurm.live() and not site.faults
    await site.crash()


async def started(root, work=1000, **options):
    site = GangSite(root, cpus=options.pop("cpus", 8))
    training = site.train("a", work, **options)
    await site.restart()
    await site.pass_time(60, lambda: len(training.running) == 4)
    return site, training


@simulated
async def test_two_gangs_with_room_for_one_hold_no_idle_cpus(tmp_path):
    site = GangSite(tmp_path, cpus=10)
    site.train("a", 60), site.train("b", 60)
    await site.restart()
    await finish(site)
    assert [cpus_of(job) for job in site.slurm.jobs.values()] == [8, 8]
    assert site.idle < 30


@simulated
async def test_replacements_of_all_members_find_the_job_after_a_restart(tmp_path):
    site, training = await started(tmp_path, 60)
    site.doomed |= training.running.keys()
    training.size, size = 0, training.size  # The controller backs off.
    training.reconcile = lambda random: None
    await site.pass_time(30)
    assert "waits up to 2m (pools.gang_wait) for pods of Job a" in str(read_notices(site.folder))
    await site.restart()
    await site.pass_time(40)
    training.size = size
    del training.reconcile
    await finish(site)
    assert len(site.slurm.jobs) == 1 and not any("gang_wait" in each for each in read_notices(site.folder).values())


@pytest.mark.parametrize("stuck, jobs", [({0, 1, 2, 3}, 2), ({2}, 1)])
@simulated
async def test_a_gang_gives_its_job_back_when_its_last_member_is_released(tmp_path, stuck, jobs):
    site = GangSite(tmp_path, pods={"release_after": 60})
    site.train("a", 20)
    site.stuck |= stuck
    await site.restart()
    await site.pass_time(100)
    assert len(site.slurm.jobs) == 1 and len(site.slurm.live()) == (len(stuck) < 4)
    site.stuck.clear()
    await finish(site)
    assert len(site.slurm.jobs) == jobs and len(site.api.pods) == 4


@simulated
async def test_suspend_gives_the_job_back_and_the_gang_comes_again(tmp_path):
    site, training = await started(tmp_path, 60)
    training.suspended = True
    await site.pass_time(20)
    assert not site.slurm.live()
    training.suspended = False
    await finish(site)
    assert len(site.slurm.jobs) == 2


@simulated
async def test_cancelling_the_queued_job_fails_the_members(tmp_path):
    site, training = await started(tmp_path, cpus=0)
    first = list(training.created)
    site.slurm.live()[0].end("CANCELLED")
    await site.pass_time(90)
    assert [site.status(name)["reason"] for name in first] == ["Cancelled"] * 4
    await site.crash()


@simulated
async def test_cancelling_the_running_job_does_not_fail_the_replacements(tmp_path):
    site, training = await started(tmp_path, 60)
    site.running()[0].end("CANCELLED")
    await finish(site)
    assert len(training.created) == 8


@simulated
async def test_a_gang_that_slurm_refuses_is_split(tmp_path):
    site = GangSite(tmp_path)
    sbatch = site.slurm._sbatch
    site.slurm._sbatch = lambda flags, words: sbatch(
        flags | {"account": "typo"} if flags["ntasks"] != "1" else flags, words
    )
    site.train("a", 0)
    await site.restart()
    await site.pass_time(90, lambda: site.trainings[0].complete)
    assert [cpus_of(job) for job in site.slurm.jobs.values()] == [2] * 4
    warnings = [each["message"] for each in site.api.events if each.get("reason") == "NoGang"]
    assert len(warnings) >= 4 and all("Job a cannot be one job" in each for each in warnings)
    await site.crash()


@pytest.mark.parametrize("cpus", [8, 16], ids=["after the limit", "ahead of it"])
@simulated
async def test_a_whole_gang_continues(tmp_path, cpus):
    site, training = await started(tmp_path, 620, cpus=cpus, continue_="true", time="5")
    await finish(site)
    assert len(training.created) == 4, "no pod failed"
    assert [cpus_of(job) for job in site.slurm.jobs.values()] == [8] * 3
    assert site.idle < 60
    first, second, _ = site.slurm.jobs.values()
    assert (
        sorted(at for at, argv in site.slurm.calls if argv[0] == "sbatch")[1] < first.started + 260
    )  # before the warning
    assert (second.started < first.ended) == (cpus == 16)


@simulated
async def test_the_next_job_starts_before_the_longest_grace_period_stops_the_gang(tmp_path):
    site = GangSite(tmp_path, cpus=16)
    site.train("a", 250, continue_="true", time="5").graces[0] = 120
    await site.restart()
    await finish(site)
    first, second = site.slurm.jobs.values()
    assert second.started < first.started + 300 - 120 - 5


@simulated
async def test_a_whole_gang_continues_after_preemption(tmp_path):
    site, training = await started(tmp_path, 100, continue_="true")
    site.running()[0].end("PREEMPTED")
    await finish(site)
    assert len(training.created) == 4 and len(site.slurm.jobs) == 2


@pytest.mark.parametrize("seed", range(SEEDS))
@simulated
async def test_gangs_stay_whole_finish_and_leave_no_job(tmp_path, seed):
    site = GangSite(tmp_path, seed, cpus=[10, 16][seed % 2])
    random, slurm = site.random, site.slurm
    trainings = [site.train("a", 250, continue_="true", time="4"), site.train("b", 100, time="4")]
    await site.restart()
    for _ in range(40):
        training, running = random.choice(trainings), site.running()
        await site.cause_fault(fault := random.randrange(12))
        match fault:
            case 8 if training.running:
                site.doomed.add(random.choice(sorted(training.running)))
            case 9 if running:
                random.choice(running).end(random.choice(["NODE_FAIL", "PREEMPTED", "CANCELLED"]))
            case 10:
                training.suspended = random.random() < 0.3
        await site.pass_time(random.choice([1, 1, 3, 10, 40]))
    site.api.down = site.api.flaky = slurm.down = False
    for training in trainings:
        training.suspended = False
    await site.restart()
    await finish(site)


@simulated
async def test_a_gang_that_grows_does_not_wait_for_a_pod_that_started_alone(tmp_path):
    site = GangSite(tmp_path)
    training = site.train("a", 1000, size=1)
    await site.restart()
    await site.pass_time(30, lambda: training.running)
    training.size = 3
    await site.pass_time(30)
    assert [cpus_of(job) for job in site.running()] == [2, 4] and len(training.running) == 3
    await site.crash()
