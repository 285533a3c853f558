"""The job's status, a purged scratch folder, a missing image, and a shortage of tasks."""

import asyncio
import os
import shutil
import socket
import stat
import threading
from dataclasses import replace

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.paths import Bind, make_folder, make_mount_points
from hpk.agent.runtime.node.scratch import FIFO, BatchScript, ScratchWatch, end_when_purged
from hpk.agent.runtime.rootfs import runnable_image
from hpk.agent.runtime.volumes import PodVolumes
from hpk.base import shortage
from hpk.base.resident import Resident
from hpk.base.threads import on_own_thread
from hpk.core.lifecycle.result import job_status
from hpk.model.plan import Container, File, Plan, Volume
from hpk.model.report import DEADLINE, ContainerReport, Report, Run
from tests.unit.pods import IMAGE

ROLES = "init", "sidecar", "main", "main", "ephemeral"
RUNNING = -1


def status_of(codes, failure=None):
    """A code for each of ROLES. None stands for a container that never started."""
    plan = Plan("u", "n", "p", "p", tuple(Container(str(n), role, "Never", "i") for n, role in enumerate(ROLES)))
    runs = {
        str(n): Run(0, "i", "", 0, None if c == RUNNING else 1, max(c, 0)) for n, c in enumerate(codes) if c is not None
    }
    containers = tuple(ContainerReport(name, run) for name, run in runs.items())
    return job_status(plan, Report(1, "1", "n", 0, containers=containers, failure=failure))


@pytest.mark.parametrize(
    ("codes", "failure", "status"),
    [
        ((0, 143, 0, 0, 9), None, 0),
        ((0, 0, 0, 7, None), None, 7),
        ((0, 0, 75, 7, None), None, 75),
        ((3, None, None, None, None), None, 3),
        ((0, 0, 0, None, None), None, 1),
        ((0, 0, 0, 0, None), DEADLINE, 1),
        ((0, 0, 256, 0, None), None, 1),
    ],
)
def test_the_jobs_status(codes, failure, status):
    assert status_of(codes, failure) == status


@seed(1)
@given(st.tuples(*[st.sampled_from([None, RUNNING, 0, 0, 1, 137, 256])] * 5), st.sampled_from([None, DEADLINE]))
def test_only_a_pod_that_succeeded_leaves_a_successful_job(codes, failure):
    status = status_of(codes, failure)
    assert 0 <= status < 256 and (status == 0) == (not failure and codes[0] == codes[2] == codes[3] == 0)


@pytest.fixture
def scratch(tmp_path):
    folder = tmp_path / "scratch"
    for name in ("run/volumes/secret", "volumes/data", "roots/main.1"):
        (folder / name).mkdir(parents=True)
    os.mkfifo(folder / FIFO)
    return folder


@pytest.mark.parametrize("gone", ["", FIFO, "in-use", "run/in-use", "volumes/data", "run/volumes/secret", "roots"])
def test_a_purge_is_noticed_and_hpks_own_tidying_is_not(scratch, gone):
    watch = ScratchWatch(scratch)
    watch.mark()
    (scratch / "run/1.pid").touch()
    assert not watch.purged()
    (scratch / "run/1.pid").unlink()
    (scratch / "roots/main.1").rmdir()
    assert not watch.purged()
    shutil.rmtree(scratch / gone) if (scratch / gone).is_dir() else (scratch / gone).unlink()
    assert watch.purged()


def test_a_rank_is_ended_when_its_folder_is_purged(scratch, monkeypatch, capsys):
    monkeypatch.setattr("hpk.agent.runtime.node.scratch.WATCH_SECONDS", 0.01)
    ended = threading.Event()
    end_when_purged(scratch, ended.set)
    shutil.rmtree(scratch)
    assert ended.wait(60) and "Files were removed" in capsys.readouterr().err


async def test_nothing_makes_a_purged_folder_again(scratch):
    make_folder(scratch / "a/b", scratch)
    assert stat.S_IMODE((scratch / "a").stat().st_mode) == 0o700
    shutil.rmtree(scratch)
    volumes = PodVolumes(scratch / "volumes", scratch / "run/volumes", mounts=False)
    with pytest.raises(NotReadyError):
        await volumes.update((Volume("data", "empty"), Volume("secret", "files", files=(File("key", "eA=="),))))
    with pytest.raises(FileNotFoundError):
        make_mount_points([Bind("/", "/a/b")], scratch / "roots/main.1")
    assert not scratch.exists()


def test_the_result_reaches_the_script_after_a_purge(scratch):
    with open(scratch / FIFO, "r+b", buffering=0) as held:
        script = BatchScript(scratch)
        shutil.rmtree(scratch)
        assert script.leave_result(7) and held.read(100) == b"result 7\n"
    assert not BatchScript(scratch).leave_result(7)


def test_a_container_waits_for_its_images_file_unless_that_is_mounted(tmp_path):
    image = replace(IMAGE, path=str(tmp_path / "image.sif"), architecture="")
    container = Container("main", "main", "Never", "busybox", image)
    with pytest.raises(NotReadyError) as raised:
        runnable_image(container)
    assert raised.value.cause.reason == "ImageMissing"
    assert runnable_image(container, [image.path]) == image
    (tmp_path / "image.sif").touch()
    assert runnable_image(container) == image


async def test_threads_wait_out_a_shortage_and_a_resident_needs_none(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    resident = Resident()
    monkeypatch.setattr(shortage, "RETRY_SECONDS", 0.01)
    with monkeypatch.context() as short:
        short.setattr(threading.Thread, "start", refuse)
        assert shortage.short_of_tasks() and shortage.is_shortage("anything")
        resident.run(socket.socket).close()
        waiting = asyncio.create_task(on_own_thread(lambda: 5))
        await asyncio.sleep(0.05)
        assert not waiting.done()
    assert await waiting == 5 and not shortage.is_shortage("not found")
    resident.close()
