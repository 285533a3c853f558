"""A folder that hangs or fails delays only its own pod, and its files never count as absent."""

import asyncio
import errno
import functools
import io
import os
import threading
from pathlib import Path

import pytest

from hpk.backends import disk
from hpk.backends.jobs.usage import read_usage
from hpk.backends.record import read_job
from tests.unit.backends.bench import simulated, start_pool
from tests.unit.backends.test_batch import running


class Faults:
    """Calls on paths that contain `where` raise ESTALE, or hang until `mend`."""

    def __init__(self, monkeypatch):
        self.where, self.hang, self.hits = None, False, 0
        self._mended = threading.Event()
        for module, name in [(io, "open"), *((os, name) for name in ("open", "stat", "listdir", "unlink", "mkdir"))]:
            monkeypatch.setattr(module, name, functools.partial(self._call, getattr(module, name)))

    def mend(self):
        self.where = None
        self._mended.set()

    def _call(self, real, path, *arguments, **named):
        if self.where and self.where in f"{path}/":
            self.hits += 1
            if not self.hang:
                raise OSError(errno.ESTALE, "Stale file handle")
            assert threading.current_thread() is not threading.main_thread(), "a call on the event loop"
            self._mended.wait()
        return real(path, *arguments, **named)


@pytest.fixture
def faults(monkeypatch):
    faults = Faults(monkeypatch)
    yield faults
    faults.mend()


def in_real_time(test):
    """Calls can hang only on real threads."""
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 120)))


async def until(bench, condition):
    while not condition():
        await bench.wait(0.02)


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_estale_neither_ends_a_job_nor_submits_it_again(bench, faults, restart):
    await bench.start()
    bench.ensure("a")
    bench.ensure("b")
    await bench.wait(0.1)
    for job in bench.slurm.live():  # They vanish so early that, without their locks, they would count as lost.
        job.claim()
        job.end()
        job.forgotten = True
    faults.where = "/pods/a/"
    if restart:
        await bench.start()
    await bench.wait(100)
    assert (bench.job("a").phase, bench.job("b").phase) == ("queued", "ended")
    faults.mend()
    await bench.wait(300)
    assert bench.seen("a") == ("ended", "") and len(bench.slurm.jobs) == 2


@simulated
async def test_jobs_and_pools_outlive_a_restart_in_which_nothing_can_be_read(bench, faults, sruns):
    await bench.start(pools={"idle": 60}, slurm={"core_hours": 10})
    job = await running(bench)
    pool = await start_pool(bench)
    bench.ensure("step")
    await bench.wait(100)
    used = read_usage(bench.folder).core_hours
    faults.where = "/slurm/"
    await bench.start()
    await bench.wait(100)
    faults.where = "/pods/step/"
    await bench.start()
    await bench.wait(200)
    assert job.alive and pool.alive and len(bench.slurm.jobs) == 2 and read_usage(bench.folder).core_hours > used > 0
    faults.where = "/pods/a/"
    await bench.start()
    bench.backend.cancel("a")
    await bench.wait(10)
    assert job.alive
    faults.mend()
    await bench.wait(10)
    assert bench.seen("a") == ("ended", "") and not job.alive


@pytest.mark.parametrize("pooled", [False, True])
@simulated
async def test_a_pod_whose_folder_fails_lets_the_others_pass(bench, faults, sruns, pooled):
    async def prepare():
        bench.folder.pod("a").root.mkdir(exist_ok=True)

    await bench.start()
    if pooled:
        await start_pool(bench)
    faults.where = "/pods/a/"
    bench.ensure("a", prepare=prepare)
    bench.ensure("b")
    await bench.wait(1)
    assert bench.seen("a") == ("held", "StateFolderError") and read_job(bench.folder.pod("b")).alive
    faults.mend()
    await bench.wait(5)
    assert read_job(bench.folder.pod("a")).alive


@simulated
async def test_a_step_whose_folder_fails_gets_its_verdict_later(bench, faults, sruns):
    await bench.start()
    await start_pool(bench)
    bench.ensure("a")
    await bench.wait(1)
    folder = bench.folder.pod("a")
    folder.lock.write_text("100.0")
    folder.output.write_text(
        "slurmstepd: error: *** STEP 100.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
    )
    sruns["a"].exit(1)
    faults.where = "/pods/a/"
    await bench.wait(60)
    assert bench.job("a").phase == "running"
    faults.mend()
    await bench.wait(3)
    assert bench.seen("a") == ("ended", "TimeLimit")


@simulated
async def test_a_held_pod_needs_no_folder(bench):
    await bench.start(slurm={"max_jobs": 1})
    bench.ensure("first")
    bench.ensure("a", prepare=pytest.fail)
    await bench.wait(10)
    bench.backend.cancel("a")
    await bench.wait(1)
    assert bench.seen("a") == ("ended", "") and not bench.folder.pod("a").root.exists()


@in_real_time
async def test_a_folder_that_hangs_holds_up_neither_submissions_nor_polls_nor_a_restart(bench, faults):
    await bench.start()
    bench.ensure("a-old")
    await until(bench, lambda: (record := read_job(bench.folder.pod("a-old"))) and record.job.id)
    bench.ensure("a-new")
    faults.where, faults.hang = "/pods/a-", True
    bench.slurm.live()[0].end()
    for uid in ("b", "c"):
        bench.ensure(uid)
        await until(bench, lambda uid=uid: bench.job(uid).id)
        bench.slurm.of(uid)[0].end()
        await until(bench, lambda uid=uid: bench.job(uid).phase == "ended")
        assert bench.job("a-old").phase == "queued" and not bench.slurm.of("a-new")
        if uid == "b":
            await bench.start()
    faults.mend()
    await until(bench, lambda: bench.job("a-old").phase == "ended" and bench.job("a-new").id)
    assert len(bench.slurm.jobs) == 4


@in_real_time
async def test_a_folder_that_hangs_holds_up_no_other_step(bench, faults, sruns, monkeypatch):
    job = bench.slurm.add(Path("/own.sh"))
    job.start()
    monkeypatch.setenv("HPK_ALLOCATION", job.id)
    bench.kind = "allocation"
    await bench.start()
    bench.ensure("a-old")
    await until(bench, lambda: bench.job("a-old").phase == "running")
    bench.ensure("a-new")
    faults.where, faults.hang = "/pods/a-", True
    sruns["a-old"].exit(0)
    bench.ensure("b")
    await until(bench, lambda: bench.job("b").phase == "running")
    sruns["b"].exit(0)
    await until(bench, lambda: bench.job("b").phase == "ended")
    assert (bench.job("a-old").phase, bench.job("a-new").phase) == ("running", "held")
    faults.mend()
    await until(bench, lambda: (bench.job("a-old").phase, bench.job("a-new").phase) == ("ended", "running"))


@in_real_time
async def test_a_job_ends_only_once_its_last_write_has_landed(bench, faults):
    await bench.start()
    bench.ensure("a")
    await until(bench, lambda: bench.job("a").id)
    faults.where, faults.hang = "/pods/a/.job.json", True
    bench.backend.cancel("a")
    await until(bench, lambda: faults.hits and not bench.slurm.live())
    polls = bench.slurm.count("squeue")
    await until(bench, lambda: bench.slurm.count("squeue") > polls + 1)
    assert bench.job("a").phase == "queued"
    faults.mend()
    await until(bench, lambda: bench.job("a").phase == "ended")
    assert read_job(bench.folder.pod("a")).job.phase == "ended"


@pytest.mark.parametrize(("query", "calls"), [("old", ["old"]), ("new", ["old", "new"])])
@in_real_time
async def test_a_late_result_serves_only_the_same_query(query, calls):
    def slow(asked):
        made.append(asked)
        release.wait()
        return asked

    made, release, late = [], threading.Event(), asyncio.Event()
    reader = disk.Reader(slow, late.set)
    while not made:
        assert await reader.read({"a": "old"}) == {}
    assert await reader.read({"a": "old"}) == {}
    release.set()
    await late.wait()
    while not (found := await reader.read({"a": query})):
        await asyncio.sleep(0.01)
    assert found == {"a": query} and made == calls
