"""Pods with jobs of their own, on the fake Slurm."""

import errno
import random
import shutil
from collections import Counter

import pytest

from hpk.backends import script
from hpk.backends.jobs.usage import read_usage
from hpk.base.errors import HpkError
from hpk.base.tasks import now
from tests.unit.backends.bench import Bench, simulated
from tests.unit.slurm.fake import FakeJob


async def running(bench: Bench, uid: str = "a", **fields) -> FakeJob:
    bench.ensure(uid, **fields)
    await bench.wait(0.1)
    (job,) = bench.slurm.of(uid)
    job.start()
    job.claim()
    await bench.wait(30)
    assert bench.job(uid).phase == "running"
    return job


def busiest_minute(bench: Bench, since: float) -> int:
    times = [at for at, _ in bench.slurm.calls if at >= since]
    return max(sum(start <= at < start + 60 for at in times) for start in times)


@simulated
async def test_a_pod_is_submitted_at_once_and_followed_to_its_end(bench):
    await bench.start()
    bench.ensure("a", flags={"partition": "debug"})
    await bench.wait(0.05)
    (job,) = bench.slurm.of("a")
    assert {"job-name": "pod-a", "comment": "hpk:c1:a", "no-requeue": "", "time": "5"}.items() <= job.flags.items()
    await bench.wait(2)
    assert "Priority" in bench.job("a").cause.message
    job.start("n2")
    job.end()
    bench.backend.poll_soon("a")
    await bench.wait(1)
    assert (*bench.seen("a"), bench.job("a").node) == ("ended", "", "n2")
    await bench.start()
    await bench.wait(100)
    assert bench.seen("a") == ("ended", "") and bench.slurm.count("sbatch") == 1


@pytest.mark.parametrize("fault", ["lose_replies", "lose_requests"])
@simulated
async def test_a_submission_in_doubt_ends_in_one_job(bench, fault):
    await bench.start()
    setattr(bench.slurm, fault, 1)
    bench.ensure("a")
    await bench.wait(60)
    assert [job.id for job in bench.slurm.of("a")] == [bench.job("a").id]


@pytest.mark.parametrize("moment", [0.005, 0.015])
@simulated
async def test_a_crash_during_sbatch_ends_in_one_job(bench, moment):
    await bench.start()
    bench.ensure("a")
    await bench.wait(moment)
    await bench.start()
    await bench.wait(60)
    assert [job.id for job in bench.slurm.of("a")] == [bench.job("a").id]


@pytest.mark.parametrize(("age", "phase"), [(2, "queued"), (60, "ended")])
@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_only_a_new_job_can_have_been_lost_with_slurmctld(bench, age, phase, restart):
    await bench.start()
    bench.ensure("a")
    await bench.wait(age)
    (job,) = bench.slurm.live()
    job.end("CANCELLED")
    job.forgotten = True
    if restart:
        await bench.start()
    await bench.wait(60)
    assert bench.job("a").phase == phase and len(bench.slurm.live()) == (phase == "queued")


@simulated
async def test_the_lock_holder_is_followed_and_its_twin_cancelled(bench):
    await bench.start()
    bench.ensure("a")
    await bench.wait(1)
    (first,) = bench.slurm.of("a")
    late = bench.slurm.add(first.script, **first.flags)
    late.start()
    await bench.wait(60)
    assert first.alive  # the claim does not show yet
    late.claim()
    await bench.wait(30)
    assert (first.state, late.state, bench.job("a").id) == ("CANCELLED", "RUNNING", late.id)


@pytest.mark.parametrize("damage", [b"", b'{"job":{"pha', None])
@simulated
async def test_a_damaged_record_does_not_run_the_pod_again(bench, damage):
    await bench.start()
    job = await running(bench)
    await bench.crash()
    job.end()
    job.forgotten = True
    path = bench.folder.pod("a").job
    path.unlink() if damage is None else path.write_bytes(damage)
    await bench.start()
    await bench.wait(60)
    assert (bench.job("a").phase, bench.job("a").id, len(bench.slurm.jobs)) == ("ended", job.id, 1)


@simulated
async def test_a_resumed_pod_is_not_mistaken_for_its_old_job(bench):
    await bench.start()
    (await running(bench)).end("CANCELLED")
    await bench.wait(30)
    bench.backend.forget("a")
    shutil.rmtree(bench.folder.pod("a").root)
    bench.slurm.lose_requests = 1
    bench.ensure("a")
    await bench.wait(60)
    assert bench.job("a").phase == "queued" and len(bench.slurm.live()) == 1


@simulated
async def test_pods_wait_at_the_submit_limit_without_flooding(bench):
    await bench.start()
    bench.slurm.submit_limit = 1
    other = bench.slurm.add()
    for number in range(300):
        bench.ensure(f"p{number}", flags={"mem": f"{number % 7}G"})
    await bench.wait(900)
    assert {bench.seen(f"p{number}") for number in range(300)} == {("held", "SubmitLimit")}
    assert "QOSMaxSubmitJobPerUserLimit" in bench.job("p9").cause.message
    assert busiest_minute(bench, 120) <= 4
    bench.changes.clear()
    other.end()
    await bench.wait(30)
    assert len(bench.slurm.live()) == 1 and len(set(bench.changes)) == 1


@simulated
async def test_a_refusal_fails_one_pod_and_holds_those_that_persist(bench):
    await bench.start()
    bench.ensure("once", flags={"account": "typo"})
    for number in range(50):
        bench.ensure(f"replica{number}", flags={"account": "typo"}, persist=True)
    bench.ensure("good")
    await bench.wait(600)
    assert bench.seen("once") == ("refused", "SlurmRefused") and bench.job("good").phase == "queued"
    assert "Invalid account" in bench.job("replica49").cause.message
    assert bench.slurm.count("sbatch") <= 9
    bench.ensure("replica0", persist=True)
    await bench.wait(1)
    assert bench.job("replica0").phase == "queued"


@pytest.mark.parametrize(("persist", "phase"), [(False, "refused"), (True, "queued")])
@simulated
async def test_a_job_that_can_never_start(bench, persist, phase):
    await bench.start()
    bench.ensure("a", persist=persist)
    await bench.wait(0.1)
    bench.slurm.of("a")[0].reason = "PartitionTimeLimit"
    await bench.wait(20)
    assert bench.seen("a") == (phase, "SlurmRefused") and len(bench.slurm.live()) == persist


@simulated
async def test_silence_is_not_an_end(bench):
    await bench.start()
    await running(bench)
    bench.slurm.down = True
    for number in range(20):
        bench.ensure(f"new{number}")
    await bench.wait(1200)
    assert bench.seen("a") == ("running", "") and bench.seen("new19")[1] == "SlurmUnreachable"
    assert busiest_minute(bench, 200) <= 4
    bench.slurm.down = False
    await bench.wait(90)
    assert Counter(job.uid for job in bench.slurm.live()) == Counter(["a", *(f"new{n}" for n in range(20))])


@pytest.mark.parametrize(
    ("accounting", "output", "reason"),
    [
        (True, "", "TimeLimit"),
        (False, "", ""),
        (
            False,
            "slurmstepd: error: *** JOB 100 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
            "TimeLimit",
        ),
    ],
)
@simulated
async def test_a_forgotten_job(bench, accounting, output, reason):
    await bench.start()
    bench.slurm.accounting = accounting
    job = await running(bench)
    bench.folder.pod("a").output.write_text(output)
    job.end("TIMEOUT")
    job.forgotten = True
    await bench.wait(30)
    assert bench.seen("a") == ("ended", reason)


@simulated
async def test_an_unknown_state_is_alive_and_a_requeued_job_is_cancelled(bench):
    await bench.start()
    job = await running(bench)
    job.state = "HIBERNATING"
    await bench.wait(60)
    assert bench.seen("a") == ("running", "")
    job.state = "PENDING"
    await bench.wait(60)
    assert bench.seen("a") == ("ended", "Preempted") and not job.alive


@simulated
async def test_only_this_clusters_jobs_are_cancelled_and_in_one_call(bench):
    await bench.start()
    others = [bench.slurm.add(), bench.slurm.add(comment="hpk:c2:p0"), bench.slurm.add(comment="x|y\n5|PENDING|")]
    for number in range(10):
        bench.ensure(f"p{number}")
    await bench.wait(5)
    await bench.crash()
    bench.slurm.of("p0")[0].flags["comment"] = "rewritten by the site"
    shutil.rmtree(bench.folder.pod("p0").root)
    await bench.start()
    for number in range(1, 10):
        bench.backend.cancel(f"p{number}")
    await bench.wait(5)
    assert bench.slurm.live() == others and bench.slurm.count("scancel") == 1
    assert bench.seen("p1") == ("ended", "")


@pytest.mark.parametrize("moment", [0, 0.005, 0.015, 1])
@pytest.mark.parametrize("lost", [0, 1])
@simulated
async def test_cancelling_at_any_stage(bench, moment, lost):
    await bench.start()
    bench.slurm.lose_replies = lost
    bench.ensure("a")
    if moment:
        await bench.wait(moment)
    bench.backend.cancel("a")
    await bench.wait(30)
    assert bench.seen("a") == ("ended", "") and not bench.slurm.live()


@simulated
async def test_an_interrupt_waits_for_the_agent(bench):
    await bench.start()
    bench.ensure("a")
    await bench.wait(1)
    (job,) = bench.slurm.live()
    job.start()
    bench.backend.interrupt("a")
    await bench.wait(5)
    assert not job.signals
    job.claim()
    await bench.wait(100)
    assert job.signals == ["USR1"]


@simulated
async def test_pacing_the_cap_and_polling(bench):
    await bench.start(slurm={"submits_per_minute": 30, "max_jobs": 40})
    for number in range(100):
        bench.ensure(f"p{number}")
    await bench.wait(59)
    assert len(bench.slurm.jobs) == 30 and bench.seen("p99") == ("held", "SubmissionPaced")
    await bench.wait(600)
    assert [job.uid for job in bench.slurm.live()] == [f"p{number}" for number in range(40)]
    assert bench.seen("p99") == ("held", "JobCap") and busiest_minute(bench, 130) <= 3
    bench.slurm.live()[0].end()
    await bench.wait(30)
    assert bench.job("p40").phase == "queued"


@simulated
async def test_partitions_are_read_hourly_also_while_a_pod_is_held(bench):
    await bench.start(slurm={"max_jobs": 1})
    bench.ensure("a")
    bench.ensure("b")
    await bench.wait(7300)
    assert bench.seen("b") == ("held", "JobCap") and bench.slurm.count("sinfo") == 3


@simulated
async def test_core_hours_are_counted_across_restarts_and_capped(bench):
    await bench.start(slurm={"core_hours": 2})
    job = await running(bench, flags={"cpus-per-task": "4"})
    await bench.wait(900)
    await bench.start()
    await bench.wait(1)
    assert read_usage(bench.folder).core_hours == pytest.approx(now() * 4 / 3600, abs=0.01)
    await bench.wait(900)
    bench.ensure("b")
    await bench.wait(60)
    assert (bench.seen("a"), bench.seen("b")) == (("ended", "BudgetExhausted"), ("held", "BudgetExhausted"))
    assert not job.alive
    await bench.start(slurm={"core_hours": 3})
    await bench.wait(1)
    assert bench.job("b").phase == "queued"


@simulated
async def test_the_cap_on_gpu_hours_ends_and_holds_only_jobs_with_gpus(bench):
    await bench.start(slurm={"gpu_hours": 1})
    plain, with_gpus = await running(bench), await running(bench, "gpu", flags={"gres": "gpu:a100:2"})
    await bench.wait(900)
    await bench.start()
    await bench.wait(1)
    assert read_usage(bench.folder).gpu_hours == pytest.approx(0.5, abs=0.05)
    await bench.wait(960)
    bench.ensure("more", flags={"gpus": "1"})
    bench.ensure("b")
    await bench.wait(60)
    assert (bench.seen("gpu"), bench.seen("more")) == (("ended", "BudgetExhausted"), ("held", "BudgetExhausted"))
    assert "slurm.gpu_hours" in bench.job("more").cause.message
    assert plain.alive and not with_gpus.alive and bench.job("b").phase == "queued"


@simulated
async def test_slurms_estimate_is_shown_and_small_revisions_are_not(bench):
    await bench.start()
    bench.ensure("a")
    await bench.wait(5)
    (job,), shown = bench.slurm.live(), []
    for estimate in ("2099-03-04T05:06:00", "2099-03-04T05:06:40", "2199-01-02T03:04:00", "N/A"):
        job.expected_start = estimate
        await bench.wait(60)
        shown.append(bench.job("a").cause.message.partition("start at ")[2][:16])
    assert shown == ["2099-03-04 05:06", "2099-03-04 05:06", "2199-01-02 03:04", ""]


@simulated
async def test_a_full_disk_holds_the_pod_and_says_so(bench, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    await bench.start()
    with monkeypatch.context() as patch:
        patch.setattr(script, "write_atomically", full)
        bench.ensure("a")
        await bench.wait(5)
    assert "Disk quota exceeded" in bench.job("a").cause.message and not bench.slurm.jobs
    await bench.wait(30)
    assert bench.job("a").phase == "queued"


@simulated
async def test_shutting_down_says_when_slurm_does_not_confirm(bench):
    await bench.start()
    await running(bench)
    bench.slurm.down = True
    with pytest.raises(HpkError, match="not confirmed"):
        await bench.backend.shut_down()
    bench.slurm.down = False
    await bench.backend.shut_down()
    assert not bench.slurm.live()


@pytest.mark.parametrize("seed", range(25))
@simulated
async def test_any_mix_of_faults_runs_each_pod_once_and_leaves_no_job(bench, seed):
    dice, slurm, cancelled = random.Random(seed), bench.slurm, set()
    await bench.start()
    uids = [f"p{number}" for number in range(12)]
    for turn in range(400):
        calm = turn > 250
        if turn % 8 == 0 and turn // 8 < len(uids):
            bench.ensure(uids[turn // 8])
        slurm.down = not calm and dice.random() < 0.1
        slurm.submit_limit = None if calm else dice.choice([None, 2])
        slurm.lose_replies, slurm.lose_requests = (not calm and dice.random() < 0.3 for _ in "12")
        if not calm and dice.random() < 0.1:
            await bench.start()
        if not calm and dice.random() < 0.02:
            cancelled.add(dice.choice(uids[: turn // 8 + 1]))
        for uid in cancelled:
            bench.backend.cancel(uid)
        for job in [job for job in slurm.jobs.values() if dice.random() < 0.2]:
            if job.state == "PENDING":
                job.start()
                if not job.claim():
                    job.end("FAILED")
            elif job.alive:
                job.end()
            else:
                job.forgotten = True
        await bench.wait(dice.choice([0.005, 0.015, 1, 10]))
        for job in slurm.live():
            assert job.state != "RUNNING" or bench.job(job.uid).phase != "ended" or job.uid in cancelled
    assert not slurm.live() and {bench.job(uid).phase for uid in uids} == {"ended"}
    ran = Counter(job.uid for job in slurm.jobs.values() if job.state == "COMPLETED")
    assert all(ran[uid] == 1 for uid in set(uids) - cancelled)


@pytest.mark.parametrize("moment", [0.005, 0.015, 100])
@pytest.mark.parametrize("persist", [False, True])
@simulated
async def test_a_mended_request_is_tried_at_once_even_during_sbatch(bench, moment, persist):
    await bench.start()
    bench.ensure("a", flags={"account": "typo"}, persist=persist)
    await bench.wait(moment)
    too_late = bench.job("a").phase == "refused"
    bench.ensure("a", flags={"account": "good"}, persist=persist)
    await bench.wait(0.2)
    assert too_late == (moment == 100 and not persist)
    assert [job.flags["account"] for job in bench.slurm.live()] == ([] if too_late else ["good"])


@pytest.mark.parametrize("crash_after", [None, 0.1, 0.23, 0.5, 1.3])
@simulated
async def test_a_mended_request_replaces_a_job_that_can_never_start(bench, crash_after):
    await bench.start()
    bench.ensure("a", flags={"partition": "debug"}, persist=True)
    await bench.wait(0.1)
    bench.slurm.of("a")[0].reason = "PartitionTimeLimit"
    await bench.wait(100)
    bench.ensure("a", flags={"partition": "main"}, persist=True)
    if crash_after:
        await bench.wait(crash_after)
        await bench.start()
    await bench.wait(15)
    (job,) = bench.slurm.live()
    assert (job.flags["partition"], job.id, len(bench.slurm.jobs)) == ("main", bench.job("a").id, 2)
    job.reason = "PartitionTimeLimit"
    await bench.start()
    for _ in range(30):
        await bench.wait(10)
        bench.slurm.live()[0].reason = "PartitionTimeLimit"
    assert bench.seen("a") == ("queued", "SlurmRefused") and len(bench.slurm.jobs) <= 3
