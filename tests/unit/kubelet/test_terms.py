"""Pods that continue or are released, with the kubelet's real workers and back end on a simulated clock."""

import asyncio
import itertools
import logging
import os
import time

import pytest

from hpk.base.times import seconds_of
from hpk.kube.api import ApiError
from hpk.kubelet.inputs.tokens import Tokens
from tests.unit.clock import simulate
from tests.unit.kubelet.terms import TimedSite
from tests.unit.kubelet.test_neighbours import rule
from tests.unit.pods import container

SEEDS = int(os.environ.get("HPK_SEEDS", 4))


def run(site, story):
    async def whole():
        scheduling = asyncio.create_task(site.schedule())
        await site.restart()
        await story()
        assert not scheduling.done()
        await site.crash()

    simulate(whole())
    assert not site.faults and not site.api.refused


async def fewest_running(site, seconds):
    counts = []
    for _ in range(2 * seconds):
        await site.wait(0.5)
        counts.append(len(site.running))
    return min(counts)


def test_replicas_take_turns_and_overlap_little(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        site.create_replica("a")
        site.create_replica("b")
        await site.wait(10)
        assert await fewest_running(site, 1000) == 1
        for name in "ab":
            jobs, attempts, starts = zip(*site.runs[name], strict=True)
            assert attempts == (0, 1, 2, 3) == tuple(range(len(site.jobs_of(name))))
            assert all(old.ended - new.started < 30 for old, new in itertools.pairwise(jobs))
            assert all(start - old.ended < 3 for old, start in zip(jobs, starts[1:], strict=False))
            assert site.entry(name)["restartCount"] == 3 and site.status(name)["podIP"]
            assert set(itertools.dropwhile("Pending".__eq__, site.api.phases[name])) == {"Running"}
            annotations = site.api.pods[name]["metadata"]["annotations"]
            assert annotations["slurm-job.hpk.io/id"] == jobs[-1].id
            left = seconds_of(annotations["slurm-job.hpk.io/ends-at"]) - time.time()
            assert left == pytest.approx(600 - jobs[-1].elapsed, abs=15)
        assert not site.network.released
        assert sorted(path.name for path in site.folder.pods.iterdir()) == ["a", "a.3", "b", "b.3"]
        assert [path.name for path in site.folder.pod("a").root.iterdir()] == ["history.json"]

    run(site, story)


def test_replicas_take_turns_where_a_successor_can_start_only_in_its_predecessors_place(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        site.create_replica("a")
        site.create_replica("b")
        await site.wait(10)
        site.chance, counts = 0, set()
        for _ in range(700):
            waiting = [job for job in site.slurm.live() if job.state == "PENDING" and job.uid[0] not in site.running]
            site.chance = 0
            for job in waiting:
                site.start(job)
            await site.wait(1)
            counts.add(len(site.running))
        assert min(counts) == 1 and [len(site.runs[name]) for name in "ab"] == [2, 2]

    run(site, story)


@pytest.mark.parametrize("desired, fewest", [(2, 2), (3, 3), (4, 3)])
def test_a_disruption_budget_says_how_many_may_be_away(tmp_path, desired, fewest):
    site = TimedSite(tmp_path)

    async def story():
        status = {"expectedPods": 4, "currentHealthy": 4, "desiredHealthy": desired}
        site.api.put("poddisruptionbudgets", "web", spec={"selector": {"matchLabels": {"app": "web"}}}, status=status)
        for name in "abcd":
            site.create_replica(name)
        await site.wait(10)
        assert await fewest_running(site, 400) == fewest
        assert all(len(site.runs[name]) == 2 for name in "abcd")

    run(site, story)


@pytest.mark.parametrize(
    "annotation, jobs, phase",
    [
        (None, 1, "Failed"),
        ("False", 1, "Failed"),
        (" 2\r\n", 2, "Failed"),
        ("3", 3, "Succeeded"),
        ("Yes", 3, "Succeeded"),
    ],
)
def test_the_annotation_says_how_many_jobs_a_pod_may_have(tmp_path, annotation, jobs, phase):
    site = TimedSite(tmp_path, slurm={"time": 2})

    async def story():
        site.create("p", annotation, work=200)
        await site.wait(300)
        assert (len(site.jobs_of("p")), site.status("p")["phase"]) == (jobs, phase)
        assert site.status("p").get("reason") == ("TimeLimit" if phase == "Failed" else None)

    run(site, story)


def test_a_bad_annotation_is_refused_by_name(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        site.create("p", "always")
        await site.wait(10)
        assert "slurm-job.hpk.io/continue: 'always' is not" in site.status("p")["message"] and not site.slurm.jobs

    run(site, story)


@pytest.mark.parametrize("state, phase", [("PREEMPTED", "Succeeded"), ("CANCELLED", "Failed")])
def test_a_preemption_is_no_failure_and_no_counted_restart(tmp_path, state, phase):
    site = TimedSite(tmp_path)

    async def story():
        site.create("p", "true", policy="OnFailure", work=100)
        await site.wait(50)
        site.end_job(site.running["p"], state)
        await site.wait(200)
        assert (site.status("p")["phase"], site.entry("p")["restartCount"]) == (phase, 0)

    run(site, story)


def test_a_pod_that_is_deleted_between_two_jobs_has_not_succeeded(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        site.create("p", "true")
        await site.wait(10)
        site.chance = 0
        await site.wait(700)
        assert (site.status("p")["phase"], site.entry("p")["state"]["waiting"]["reason"]) == ("Running", "Queued")
        site.api.delete("p", 5)
        await site.wait(60)
        assert site.api.phases["p"][-1] == "Failed" and not site.slurm.live() and not list(site.folder.pods.iterdir())

    run(site, story)


def test_a_jobs_deadline_sizes_its_pods_time_limit(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        for name, seconds in (("short", 55), ("long", 7195)):
            site.api.put("jobs", name, spec={"activeDeadlineSeconds": seconds})
            site.create(
                name, owner={"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": True}
            )
        await site.wait(10)
        assert {job.uid: job.flags["time"] for job in site.slurm.live()} == {"short": "1", "long": "120"}

    run(site, story)


@pytest.mark.parametrize("policy", ["IfNotPresent", "Always"])  # With Always, a restarted kubelet pulls again.
def test_a_released_pod_backs_off_and_is_tried_at_once_when_its_inputs_change(tmp_path, policy):
    site = TimedSite(tmp_path)

    async def story():
        site.api.put("configmaps", "c", data={"a": "1"})
        site.broken.add("p")
        site.create("p", containers=[container(envFrom=[{"configMapRef": {"name": "c"}}], imagePullPolicy=policy)])
        await site.wait(400)
        await site.restart()
        await site.wait(1000)
        jobs = site.jobs_of("p")
        assert [round(job.elapsed, -1) for job in jobs] == [300, 60, 60]
        pauses = [round(new.started - old.ended, -2) for old, new in itertools.pairwise(jobs)]
        assert pauses == [300, 600]
        waiting = site.entry("p")["state"]["waiting"]
        assert set(site.api.phases["p"]) == {"Pending"} and waiting["reason"] == "FailedMount"
        assert "no such path" in waiting["message"] and "It is tried again at" in waiting["message"]
        site.broken.clear()
        site.api.put("configmaps", "c", data={"a": "2"})
        await site.wait(10)
        assert site.status("p")["phase"] == "Running"

    run(site, story)


def test_a_released_pod_keeps_its_back_off_when_a_new_kubelet_cannot_plan_it_at_first(tmp_path, monkeypatch):
    site = TimedSite(tmp_path)

    async def no_token(*_):
        raise ApiError(503, "the API server is starting")

    async def story():
        site.broken.add("p")
        site.create("p")
        await site.wait(400)
        with monkeypatch.context() as patch:
            patch.setattr(Tokens, "current", no_token)
            await site.restart()
            await site.wait(5)
        await site.wait(100)
        assert len(site.jobs_of("p")) == 1
        await site.wait(150)
        assert len(site.jobs_of("p")) == 2

    run(site, story)


def test_a_released_pod_holds_up_no_pod_that_repels_it_and_comes_back_on_another_node(tmp_path):
    site = TimedSite(tmp_path)

    async def story():
        site.broken.add("old")
        site.create("old", affinity=rule("podAntiAffinity"))
        await site.wait(400)
        site.create("new", affinity=rule("podAntiAffinity"))
        await site.wait(30)
        assert site.status("new")["phase"] == "Running" and len(site.jobs_of("old")) == 1
        await site.wait(220)
        assert site.jobs_of("old")[1].flags["exclude"] == site.jobs_of("new")[0].node

    run(site, story)


async def mischief(site):
    random, slurm = site.random, site.slurm
    running = [job for job in slurm.live() if job.state == "RUNNING"]
    match random.randrange(14):
        case 0:
            await site.crash()
        case 1 | 2 | 3 | 4:
            await site.restart()
        case 5:
            slurm.lose_replies += 1
        case 6:
            slurm.lose_requests += 1
        case 7:
            slurm.down, slurm.submit_limit = random.random() < 0.3, random.choice([None, None, 5])
        case 8:
            site.api.down, site.api.flaky = random.random() < 0.3, random.random() < 0.5
        case 9 if running:
            site.end_job(random.choice(running), "PREEMPTED")
        case 10 if successors := [job for job in slurm.live() if job.state == "PENDING" and "." in job.uid]:
            random.choice(successors).end("PREEMPTED")
        case 11:
            site.chance = random.choice([0.01, 0.3, 1])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_under_crashes_and_lost_replies_no_pod_is_lost_or_runs_in_two_jobs(tmp_path, seed, caplog):
    site = TimedSite(tmp_path, seed, slurm={"time": 2})
    site.lags, site.linking = [0, 0, 3, 30], 0.7

    async def story():
        for name in "ab":
            site.create_replica(name)
        for name in "xy":
            site.create(name, "true", work=250)
        for _ in range(80):
            await mischief(site)
            await asyncio.sleep(site.random.choice([0.005, 0.015, 0.03, 0.3, 2, 8, 25]))
        site.api.down = site.api.flaky = site.slurm.down = False
        site.slurm.submit_limit, site.chance = None, 1
        await site.restart()
        while any(site.status(name).get("phase") in (None, "Pending", "Running") for name in "xy"):
            await site.wait(50)
            assert asyncio.get_running_loop().time() < 5000
        for name in "xy":
            assert site.status(name)["phase"] == "Succeeded" and site.work[name] == 0, site.status(name)
        for name, runs in site.runs.items():
            assert [attempt for _, attempt, _ in runs] == list(range(len(runs))) and len(runs) > 2
            assert set(itertools.dropwhile("Pending".__eq__, site.api.phases[name])) <= {"Running", "Succeeded"}
            site.api.delete(name, 5)
        await site.wait(300)
        assert not site.slurm.live() and not site.api.pods and not list(site.folder.pods.iterdir())

    run(site, story)
    assert not [record.exc_text for record in caplog.records if record.levelno >= logging.ERROR]
