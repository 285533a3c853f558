"""Back-off for owners whose jobs die early, failing nodes, and steps that Slurm does not list or will not start."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.backends.health import Health, steered
from hpk.backends.record import read_job, store_job
from hpk.model.cause import Cause
from hpk.model.job import Start
from hpk.model.site import NodeKind, Partition, Site, host_set
from hpk.slurm import srun
from hpk.slurm.commands import Result
from hpk.state import notices
from hpk.state.layout import PoolFolder
from tests.harness.waiting import eventually
from tests.unit.backends.bench import simulated, start_pool

DIED = Cause("AgentLost", "no room")
SITE = Site(partitions=(Partition("main", default=True, kinds=(NodeKind("n[1-3]", 1, 1),)),))
_hosts = st.frozensets(st.sampled_from(["n1", "n2", "n3", "other"]))


def fail_on(bench, node, times=2):
    for _ in range(times):
        bench.backend.note_start(Start("", "", node, DIED))


def test_an_owners_delay_doubles_for_each_try_and_a_start_resets_it():
    health, delays = Health(), []
    for _ in range(7):
        for _ in range(3):
            health.note(Start("o", "Job ns/j", "", DIED), 0)
        delays.append(health.owners["o"].delay)
        health.owners["o"].let_one_through(0)
    assert delays == [10, 20, 40, 80, 160, 300, 300]
    health.note(Start("o", "Job ns/j", "n1"), 0)
    assert not health.owners


@given(_hosts, _hosts, _hosts, st.integers(1, 3))
def test_steering_keeps_what_the_pod_asks_for_and_leaves_enough(avoided, wanted, unwanted, nodes):
    flags = {name: ",".join(hosts) for name, hosts in (("nodelist", wanted), ("exclude", unwanted)) if hosts}
    excluded = host_set(steered(flags, avoided, SITE, nodes).get("exclude", ""))
    assert unwanted <= excluded and excluded - unwanted <= avoided - wanted
    assert excluded == unwanted or len({"n1", "n2", "n3"} - excluded) >= nodes


@simulated
async def test_a_failing_node_is_avoided_for_a_while_and_not_when_all_fail(bench):
    notices.post(bench.folder, "starts.node.n9", "stale")
    await bench.start()
    for uid, node, pause in (("once", "n1", 1), ("twice", "n1", 600), ("later", "", 1), ("again", "n1", 1)):
        fail_on(bench, node, 1)
        bench.ensure(uid)
        await bench.wait(1)
        assert list(notices.read_notices(bench.folder)) == ["starts.node.n1"] * (uid in ("twice", "again"))
        await bench.wait(pause)
    fail_on(bench, "n2")
    bench.ensure("all")
    await bench.wait(1)
    assert [job.flags.get("exclude") for job in bench.slurm.live()] == [None, "n1", None, "n1", None]
    assert not notices.read_notices(bench.folder)


@pytest.mark.parametrize("reason", ["BadConstraints", "ReqNodeNotAvail, UnavailableNodes:n2", ""])
@simulated
async def test_a_job_that_cannot_run_without_the_avoided_node_gets_it_back(bench, reason):
    await bench.start()
    fail_on(bench, "n1")
    sbatch, refusal = bench.slurm._sbatch, Result(1, err="sbatch: error: Requested node configuration is not available")
    bench.slurm._sbatch = lambda flags, words: refusal if "exclude" in flags and not reason else sbatch(flags, words)
    bench.ensure("a")
    await bench.wait(0.5)
    bench.slurm.of("a")[0].reason = reason or "Priority"
    await bench.wait(60)
    assert [job.flags.get("exclude") for job in bench.slurm.live()] == [None] and bench.job("a").phase == "queued"


@simulated
async def test_steps_back_off_too_and_leave_a_pool_whose_node_fails(bench, sruns):
    await bench.start()
    await start_pool(bench)
    bench.backend.note_start(Start("o", "Job ns/j", "n1", DIED))
    bench.ensure("a", owner="o")
    await bench.wait(9)
    assert not sruns and bench.seen("a") == ("held", "JobBackOff")
    await bench.wait(2)
    fail_on(bench, "n1")
    bench.ensure("free")
    bench.ensure("named", annotations={"pool": "pool1"})
    await bench.wait(1)
    assert set(sruns) == {"a", "named"} and bench.slurm.of("free")[0].flags["exclude"] == "n1"


@simulated
async def test_flags_that_always_time_out_hold_up_no_others(bench):
    await bench.start()
    sbatch = bench.slurm._sbatch
    bench.slurm._sbatch = lambda flags, words: Result(None) if "qos" in flags else sbatch(flags, words)
    bench.ensure("stuck", flags={"qos": "x"})
    bench.ensure("first")
    await bench.wait(120)
    for number in range(30):
        bench.ensure(f"p{number}")
        await bench.wait(2)
        assert bench.slurm.of(f"p{number}")


@simulated
async def test_a_step_of_the_release_ends_only_when_every_node_says_so(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.ensure("a")
    await bench.wait(1)
    await bench.crash()
    pod = bench.folder.pod("a")
    pod.lock.write_text(f"{job.id}.0")
    store_job(pod, replace(read_job(pod), ticket=""))
    await bench.start()
    used = PoolFolder(bench.folder, job.uid).used
    for bench.slurm.steps in ([f"{job.id}.0"], None):
        for _ in range(5):
            used.unlink()
            await bench.wait(80)
            assert bench.job("a").phase == "running" and used.exists(), "an earlier release's pool would end"
    bench.slurm.steps = [f"{job.id}.1"]
    await bench.wait(130)
    assert bench.job("a").phase == "ended" and not any("--steps" in argv for _, argv in bench.slurm.calls)


def test_the_census_finds_the_steps_of_its_own_job():
    job = f"9{os.getpid()}"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"HPK_JOB_ID": f"{job}.7"}) as step:
        eventually(Path(f"/proc/{step.pid}/environ").read_bytes)  # Popen can return before the kernel shows it.
        for asked, steps in ((job, {f"{job}.7"}), (job[1:], set())):
            done = subprocess.run(
                ["/bin/bash", "-c", srun.CENSUS],
                env={"SLURM_JOB_ID": asked},
                capture_output=True,
                text=True,
                check=True,
            )
            assert srun.read_census(Result(0, done.stdout), 1) == {*steps, f"{asked}.searched"}
            assert srun.read_census(Result(0, done.stdout), 2) is None, "one node's word is not enough for two"


@simulated
async def test_a_pool_in_which_the_site_allows_no_step_ends_and_its_pods_get_jobs(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.ensure("a", annotations={"pool": "pool1"})
    for _ in range(30):
        await bench.wait(1)
        if sruns:
            bench.folder.pod("a").output.write_text("--> srun is not allowed here\n")
            sruns.pop("a").exit(1)
    assert [each.uid for each in bench.slurm.live()] == ["a"] and not sruns
    assert "srun is not allowed here" in bench.job(job.uid).cause.message


@simulated
async def test_the_steps_of_a_suspended_pool_are_suspended_and_no_more_start(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.ensure("a")
    await bench.wait(1)
    job.state = "SUSPENDED"
    await bench.wait(30)
    bench.ensure("b", annotations={"pool": "pool1"})
    await bench.wait(1)
    assert bench.job("a").suspended and bench.seen("b") == ("held", "PoolSuspended")
    job.state = "RUNNING"
    await bench.wait(30)
    assert not bench.job("a").suspended and "b" in sruns
