"""Pods as steps, on the fake Slurm."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.model.cause import BRISK_WAIT, Cause
from hpk.model.runner import Orders
from hpk.slurm.allocation import Booking, Need, left_of, place, read_allocation
from hpk.state.files import read_record
from hpk.state.layout import RunnerFolder
from tests.unit.backends.bench import simulated, start_pool


@pytest.mark.parametrize(
    ("fields", "fit"), [({"pool_millicores": 100}, 10), ({}, 10), ({"pool_memory": 1 << 30}, 4), ({"gpus": 1}, 2)]
)
@simulated
async def test_a_pool_is_filled_and_never_overbooked(bench, sruns, fields, fit):
    await bench.start()
    await start_pool(bench, "-c1 --mem=4G --gres=gpu:2")
    for number in range(12):
        bench.ensure(f"p{number}", **fields)
    await bench.wait(1)
    assert len(sruns) == fit and bench.seen("p11") == ("held", "PoolFull")
    await bench.start()  # bookings outlive the kubelet
    await bench.wait(1)
    assert len(sruns) == fit
    sruns["p1"].exit(0)
    await bench.wait(3)
    assert bench.seen("p1") == ("ended", "") and len(sruns) == fit + 1 and len(bench.slurm.jobs) == 1
    if "gpus" in fields:
        assert [srun.env["HPK_STEP_GPUS"] for srun in sruns.values()] == ["0", "1", "1"]


@simulated
async def test_which_pods_go_to_a_pool(bench, sruns):
    await bench.start()
    await start_pool(bench)
    bench.ensure("plain")
    bench.ensure("named", annotations={"pool": "Pool1"}, own_flags={"account": "x"})
    bench.ensure("absent", annotations={"pool": "other"})
    bench.ensure("flags", own_flags={"qos": "x"})
    bench.ensure("out", annotations={"pool": "none"})
    bench.ensure("large", pool_millicores=1001)
    bench.ensure("ranks", tasks=2)
    await bench.wait(1)
    assert set(sruns) == {"plain", "named"} and "--job-name=pod-plain" in sruns["plain"].argv
    assert {job.uid for job in bench.slurm.live()[1:]} == {"flags", "out", "large", "ranks"}
    assert bench.seen("absent") == ("held", "PoolAbsent")


@simulated
async def test_pods_leave_the_line_of_a_pool_in_which_nothing_ends(bench, sruns):
    await bench.start()
    await start_pool(bench)
    for number in range(6):
        bench.ensure(f"p{number}", pool_millicores=1000)
    for number in range(3):
        await bench.wait(20)
        sruns[f"p{number}"].exit(0)
    assert len(bench.slurm.jobs) == 1
    await bench.wait(35)
    assert [job.uid for job in bench.slurm.live()[1:]] == ["p4", "p5"]


@simulated
async def test_an_idle_pool_ends_and_a_busy_one_does_not(bench, sruns):
    await bench.start(pools={"idle": 60})
    job = await start_pool(bench)
    bench.ensure("a")
    await bench.wait(300)
    sruns["a"].exit(0)
    await bench.wait(55)
    assert job.alive
    await bench.wait(10)
    assert not job.alive


@simulated
async def test_the_end_of_a_pool_fails_only_the_pods_that_still_ran(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.ensure("done")
    bench.ensure("running")
    bench.ensure("unbegun")
    await bench.wait(1)
    await bench.crash()
    bench.folder.pod("done").exit.write_text("0\n")
    bench.folder.pod("running").lock.write_text(f"{job.id}.1")
    job.end("TIMEOUT")
    await bench.start()
    await bench.wait(5)
    assert (bench.seen("done"), bench.seen("running")) == (("ended", ""), ("ended", "TimeLimit"))
    assert [job.uid for job in bench.slurm.live()] == ["unbegun"]


@simulated
async def test_a_step_that_slurm_would_not_make_runs_elsewhere(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.ensure("a")
    await bench.wait(1)
    job.end("CANCELLED")
    bench.folder.pod("a").output.write_text(f"srun: error: Slurm job {job.id} has expired\n")
    sruns["a"].exit(1)
    await bench.wait(5)
    assert [job.uid for job in bench.slurm.live()] == ["a"]


@simulated
async def test_a_thousand_short_pods_cost_a_handful_of_jobs(bench, sruns):
    await bench.start(pools={"auto": True, "auto_max": 3, "idle": 20})
    for number in range(1000):
        bench.ensure(f"p{number}", pool_millicores=500)
    for _ in range(120):
        await bench.wait(1)
        for job in bench.slurm.live():
            if job.claim():
                job.start()
        while sruns:
            sruns.popitem()[1].exit(0)
    assert {bench.seen(f"p{number}") for number in range(1000)} == {("ended", "")}
    assert len(bench.slurm.jobs) == 3 and not bench.slurm.live()


@simulated
async def test_pods_get_jobs_when_automatic_pools_are_refused(bench, sruns):
    await bench.start(pools={"auto": True, "auto_flags": "-A typo"})
    bench.ensure("a")
    await bench.wait(60)
    assert [job.uid for job in bench.slurm.live()] == ["a"] and bench.slurm.count("sbatch") == 2


@pytest.mark.parametrize("megabytes", [0, 1])
def test_where_slurm_knows_no_memory_a_pool_has_a_gibibyte_for_each_cpu(megabytes):
    text = f"JobId=7 JobName=x\n   RunTime=00:00:00 TimeLimit=UNLIMITED\n     Nodes=n1 CPU_IDs=0-1 Mem={megabytes}\n"
    assert read_allocation("7", text, 0, 1 << 15).nodes[0].memory == 2 << 30


_needs = st.builds(
    Need, st.integers(1, 3000), st.integers(1, 6), st.integers(0, 2), tasks=st.integers(3, 6), nodes=st.integers(0, 3)
)


@given(st.lists(_needs, max_size=8))
def test_placement_gives_what_is_needed_and_no_more_than_there_is(needs):
    nodes = [Booking("a", 8000, 30, (0, 1, 2)), Booking("b", 2000, 10), Booking("c", 4000, 9, (0,))]
    booked = []
    for need in needs:
        if shares := place(need, left_of(nodes, booked), nodes):
            assert sum(share.tasks for share in shares) == need.tasks and need.nodes in (0, len(shares))
            assert all(len(share.gpus) == need.gpus for share in shares)
            booked += shares
    assert all(node.millicores >= 0 and node.memory >= 0 for node in left_of(nodes, booked))
    gpus = [(share.node, gpu) for share in booked for gpu in share.gpus]
    assert len(gpus) == len(set(gpus))


@pytest.mark.parametrize(
    "output", ["bash: fork: retry: Resource temporarily unavailable", "srun: error: Unable to create step for job 100"]
)
@simulated
async def test_a_pod_that_never_began_waits_and_tries_again(bench, sruns, output):
    await bench.start()
    await start_pool(bench)
    bench.ensure("a", annotations={"pool": "pool1"})
    for _ in range(6):
        await bench.wait(22)
        bench.folder.pod("a").output.write_text(output)
        sruns.pop("a").exit(1)
        await bench.wait(1)
        assert bench.seen("a") == ("held", "SlurmRefused")
    await bench.wait(22)
    assert "a" in sruns and len(bench.slurm.jobs) == 1


@simulated
async def test_forked_pods_cost_no_call_to_slurm_and_are_stopped_by_their_runner(bench, sruns):
    await bench.start(pools={"launch": " Fork"})
    job = await start_pool(bench)
    await bench.wait(300)
    before = len(bench.slurm.calls)
    for number in range(100):
        bench.ensure(f"p{number}")
        await bench.wait(0.5)
        launch = sruns[f"p{number}"]
        assert "srun" not in launch.argv and launch.env["HPK_JOB_ID"].startswith(f"{job.id}.p")
        bench.backend.cancel(f"p{number}")
        await bench.wait(0.1)
        assert launch.signal == signal.SIGTERM
        launch.exit(0)
    await bench.wait(1)
    assert bench.seen("p99") == ("ended", "") and len(bench.slurm.calls) - before <= 4


@simulated
async def test_pods_steer_clear_of_a_node_whose_runner_does_not_answer(bench, sruns):
    await bench.start()
    job = await start_pool(bench)
    bench.runners.dead.add("n1")
    bench.ensure("a")
    await bench.wait(80)
    orders = read_record(RunnerFolder(bench.folder, job.uid, "n1").orders, Orders)
    assert [order.key for order in orders.orders] == ["a"] and not sruns
    await bench.wait(20)
    assert bench.slurm.of("a") and not read_record(RunnerFolder(bench.folder, job.uid, "n1").orders, Orders).orders


@simulated
async def test_pods_in_a_brisk_line_are_not_told_that_they_wait(bench, sruns):
    await bench.start()
    await start_pool(bench)
    for number in range(5):
        bench.ensure(f"p{number}", pool_millicores=1000)
    await bench.wait(0.2)
    sruns["p0"].exit(0)
    await bench.wait(0.2)
    bench.ensure("late", pool_millicores=1000)
    await bench.wait(0.2)
    assert bench.job("late").cause == BRISK_WAIT
    await bench.wait(2)
    assert bench.job("late").cause == Cause("PoolFull", "waiting for room in pool1")
