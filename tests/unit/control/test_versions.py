"""Old versions go only on evidence that nothing uses them."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from hpk.backends.record import JobRecord, store_job
from hpk.controlplane import versions
from hpk.controlplane.job import Chain
from hpk.controlplane.lease import StopRequest, take
from hpk.model.job import Job
from hpk.slurm.replies import Row, Unreachable
from hpk.state.files import write_record
from hpk.state.installation import Installation
from hpk.state.layout import ClusterFolder
from tests.harness.waiting import eventually

OLD = {"venv", "aaaa"}


class Queue:
    def __init__(self):
        self.texts = []  # each job's comment and command; None while Slurm does not answer

    async def queue(self, key_in):
        return Unreachable("away") if self.texts is None else [Row("1", "PENDING", key_in(each)) for each in self.texts]


@pytest.fixture
def slurm(monkeypatch):
    queue = Queue()
    monkeypatch.setattr(versions, "_slurm_of", lambda folders: [queue])
    return queue


@pytest.fixture
def home(tmp_path, slurm):
    for name in ("venv/bin/hpk", "versions/aaaa/complete", "versions/bbbb/complete", "versions/half/bin", "bin/hpk"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "bin/hpk").write_text('exec "$home/versions/bbbb/bin/python"')
    return tmp_path


def removed(home):
    gone = versions.remove_unused(Installation(home))
    assert not any(path.exists() for path in gone) and (home / "versions/bbbb").exists()
    return {path.name for path in gone}


def add_job(root, version, phase="queued"):
    pod = ClusterFolder(root).pod("uid")
    pod.root.mkdir(parents=True)
    pod.script.write_text(f"exec '/another spelling/{version}/bin/python' -c agent")
    store_job(pod, JobRecord(Job(phase, "1")))
    return pod


def test_unused_versions_go(home, slurm):
    add_job(home / "cluster", "venv", "ended")
    slurm.texts = ["|/home/alice/unrelated.sh"]
    assert removed(home) == OLD


@pytest.mark.parametrize("where", ["cluster", "joined/site/cluster", "runs/1-a", "other/cluster"])
def test_a_job_keeps_its_version(home, where):
    Installation(home).serve(home / "other")
    pod = add_job(home / where, "versions/aaaa")
    assert removed(home) == {"venv"}
    pod.exit.touch()
    assert removed(home) == {"aaaa"}


def test_a_job_that_only_slurm_knows_keeps_its_version(home, slurm):
    slurm.texts = [f"hpk:0123abcd:uid|{add_job(home / 'unknown/cluster', 'venv', 'ended').script}"]
    assert removed(home) == {"aaaa"}


def test_a_control_plane_keeps_its_version(home):
    lease = take(ClusterFolder(home / "cluster"), StopRequest())
    assert not removed(home), "it has yet to say which it runs"
    lease.files.supervisor_config.write_text(f"{home}/venv/bin/python")
    assert removed(home) == {"aaaa"}
    lease.release("keep")
    assert removed(home) == {"venv"}


def test_a_process_keeps_its_version(home):
    with subprocess.Popen([home / "venv/bin/python"], executable="cat", stdin=subprocess.PIPE) as process:
        eventually(Path(f"/proc/{process.pid}/cmdline").read_bytes)  # Popen can return before the kernel shows it.
        assert removed(home) == {"aaaa"}


@pytest.mark.parametrize("doubt", ["no answer", "no script", "queued chain", "unknown chain", "own command", "new"])
def test_in_doubt_all_stay(home, slurm, doubt):
    if doubt == "no answer":
        slurm.texts = None
    elif doubt == "no script":
        add_job(home / "cluster", "venv").script.unlink()
    elif doubt == "queued chain":
        (home / "cluster").mkdir()
        write_record(ClusterFolder(home / "cluster").control_job, Chain("token", {}, 0))
    elif doubt == "unknown chain":
        slurm.texts = ["hpk-0123456789abcdef-first|(null)"]
    elif doubt == "own command":
        (home / "bin/hpk").write_text("exec my-wrapper")
    else:
        os.utime(home / "bin/hpk", (0, 0))
    assert not removed(home)


def test_nothing_goes_while_the_launcher_works(home):
    with Installation(home).lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not removed(home)
