"""The chain of jobs of `hpk up --as-job`, with real leases. This process stands for each control plane."""

import shlex

import pytest

from hpk.base.errors import HpkError
from hpk.commands import control_job
from hpk.commands.home import Home
from hpk.controlplane import job
from hpk.controlplane.folder import create
from hpk.controlplane.lease import StopRequest, newest_lease, take
from hpk.slurm.client import Slurm
from hpk.slurm.commands import Result
from hpk.state.files import write_record
from tests.unit.clock import simulate
from tests.unit.slurm.test_client import LOST, Scripted

CHAIN = job.Chain("token", {"mem": "4G", "begin": "noon", "dependency": "afterok:1"}, 0)


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path, tmp_path / "tools")
    create(home.cluster)
    write_record(home.cluster.control_job, CHAIN)
    return home


def running(elapsed="0:05", left="11:59:55"):
    return Result(0, f"10|RUNNING|2|{elapsed}|{left}|n1|N/A|None|(null)|(null)\n")


def successor(home, run, retry=False):
    return simulate(job.submit_successor(Slurm(run), home.cluster, CHAIN, "10", ["serve"], retry=retry))


@pytest.mark.parametrize(
    ("elapsed", "left", "timing"),
    [
        ("0:05", "11:59:55", ["--dependency=after:10+660?afterany:10", "--begin=now+20"]),
        ("6:00:00", "6:00:00", ["--dependency=after:10+660?afterany:10", "--begin=now+20"]),
        ("0:05", "5:55", ["--dependency=after:10+4?afterany:10", "--begin=now+20"]),
        ("0:05", "UNLIMITED", ["--dependency=afterany:10", "--begin=now+20"]),
        ("0:05", "1:55", ["--begin=now+57"]),
    ],
)
def test_when_a_successor_may_start(home, elapsed, left, timing):
    run = Scripted(sbatch=[Result(0, "11\n")], squeue=[running(elapsed, left)])
    assert successor(home, run) == "11"
    [argv] = run.of("sbatch")
    assert [word for word in argv if word.startswith(("--dependency", "--begin"))] == timing
    assert shlex.split(argv[-1])[:4] == ["--wrap=exec", "serve", "token", "10"]


def test_a_successor_whose_reply_is_lost_is_submitted_once_even_if_it_appears_late(home):
    run = Scripted(sbatch=[LOST], squeue=[running(), Result(0)])
    with pytest.raises(HpkError, match="did not confirm"):
        successor(home, run)
    run.replies["squeue"] = [running(), Result(0, "11|x|hpk-token-10|(null)\n")]
    assert successor(home, run, retry=True) == "11"
    assert len(run.of("sbatch")) == 1


@pytest.fixture
def stopped(home, monkeypatch):
    """The jobs whose control planes were asked to stop. Job 10 has the control plane at first."""
    jobs = []

    def stop_lease(lease, how):
        if lease.alive():
            jobs.append(lease.owner().job)
            lease.release(how)

    monkeypatch.setattr(control_job, "stop_lease", stop_lease)
    monkeypatch.setattr(control_job, "start_options", lambda *_: None)
    monkeypatch.setattr(control_job, "start", lambda folder, _, request, job: take(folder, request, job))
    monkeypatch.setattr(control_job, "_stay", lambda *_: None)
    take(home.cluster, StopRequest(deadline=99), "10")
    return jobs


def holder(home):
    lease = newest_lease(home.cluster)
    assert lease.alive() and lease.stop_request().deadline == 99
    return lease.owner().job


def test_a_twin_leaves_a_healthy_control_plane_alone(home, stopped):
    control_job.serve(home, "11", "token", "10")
    control_job.serve(home, "12", "token", "10")
    assert (holder(home), stopped) == ("11", ["10"])
    control_job.serve(home, "13", "token", "11")
    control_job.serve(home, "14", "token", "10")
    assert (holder(home), stopped) == ("13", ["10", "11"])
    assert job.read_chain(home.cluster) == CHAIN


def test_twins_that_start_together(home, stopped, monkeypatch):
    def overtaken(*_):
        monkeypatch.setattr(control_job, "start_options", lambda *_: None)
        control_job.serve(home, "11", "token", "10")

    monkeypatch.setattr(control_job, "start_options", overtaken)
    control_job.serve(home, "12", "token", "10")
    assert (holder(home), stopped) == ("11", ["10"])


def test_a_twin_replaces_a_control_plane_that_has_gone(home, stopped):
    control_job.serve(home, "11", "token", "10")
    newest_lease(home.cluster).release("keep")
    control_job.serve(home, "12", "token", "10")
    control_job.serve(home, "13", "token", "11")
    assert (holder(home), stopped) == ("12", ["10"])


def test_a_job_of_an_earlier_release_takes_over_and_one_of_another_chain_does_not(home, stopped):
    control_job.serve(home, "11", "token")
    control_job.serve(home, "12", "other")
    assert (holder(home), stopped) == ("11", ["10"])
