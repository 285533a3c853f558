"""Jobs that die early, purged images, suspended jobs, and a folder that cannot be read at the start."""

import errno
import logging
from dataclasses import replace

import pytest

from hpk.base.errors import HpkError
from hpk.kubelet.inputs import purged
from hpk.kubelet.network import addresses
from hpk.kubelet.network.directory import DirectoryPublisher, Members
from hpk.kubelet.pods import files
from hpk.model.cause import Cause
from hpk.model.messages import ReportMessage
from hpk.model.report import IMAGE_MISSING, ContainerReport, Report, Run
from hpk.state.files import write_record
from hpk.state.notices import read_notices
from tests.unit.backends.bench import simulated
from tests.unit.kubelet.site import Site
from tests.unit.pods import IMAGE, pod

RUNNING = ContainerReport("main", Run(0, "image", "id", 1), started=True, ready=True)
MISSING = ContainerReport("main", waiting=Cause(IMAGE_MISSING))


@pytest.fixture
def site(tmp_path, caplog):
    yield Site(tmp_path, pools={"pack": "off"})  # These tests are about pods with jobs of their own.
    assert not [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


class Store:
    def __init__(self, file):
        self.file, self.reachable = file, True
        file.touch()

    def find(self, name):
        return replace(IMAGE, path=str(self.file)) if self.file.exists() else None

    async def pull(self, name, secrets):
        if not self.reachable:
            raise HpkError("no such image")
        self.file.touch()
        return self.find(name)


def create(site, name, policy="Always"):
    owner = {"kind": "ReplicaSet", "name": "web", "uid": "rs", "controller": True}
    site.api._store(pod(metadata={"name": name, "uid": name, "ownerReferences": [owner]}, restartPolicy=policy))


def report(site, job, state, sequence=1, **fields):
    if job.state == "PENDING":
        job.start()
    site.links.listener(job.uid, ReportMessage(Report(sequence, job.id, "n1", 1, containers=(state,), **fields)))


def reasons(site):
    return [event["reason"] for event in site.api.events if "reason" in event]


async def kill_all_jobs(site, seconds, replace_failed=False):
    for _ in range(seconds):
        for job in site.slurm.live():
            job.start()
            site.folder.pod(job.uid).output.write_text("hpk: runtime.prologue ended with status 1")
            site.folder.pod(job.uid).exit.write_text("1")
            job.end("FAILED")
        await site.wait(1)
        while replace_failed and sum(each["status"].get("phase") != "Failed" for each in site.api.pods.values()) < 3:
            create(site, f"p{len(site.api.pods)}", "Never")


@pytest.mark.parametrize("policy", ["Always", "Never"])
@simulated
async def test_an_owner_backs_off_until_a_container_starts(site, policy):
    await site.restart()
    for number in range(3):
        create(site, f"p{number}", policy)
    await kill_all_jobs(site, 60, replace_failed=True)
    assert 4 <= site.slurm.count("sbatch") <= 6
    await kill_all_jobs(site, 900, replace_failed=True)
    assert site.slurm.count("sbatch") <= 12 and len(site.api.pods) == (
        3 if policy == "Always" else 3 + len(site.slurm.jobs)
    )
    waiting = [each["status"] for each in site.api.pods.values() if each["status"]["phase"] == "Pending"]
    assert [(each["reason"], "runtime.prologue" in each["message"]) for each in waiting] == [("JobBackOff", True)] * 3
    assert "ReplicaSet ns/web" in read_notices(site.folder)["starts.owner.rs"]

    while not site.slurm.live():
        await site.wait(1)
    report(site, site.slurm.live()[0], RUNNING)
    await site.wait()
    assert len(site.slurm.live()) == 3 and not read_notices(site.folder)


@simulated
async def test_a_purged_image_is_pulled_again_at_one_check_for_all_pods(site, tmp_path, monkeypatch):
    checks, check = [], purged.modified_at
    monkeypatch.setattr(purged, "modified_at", lambda path: checks.append(path) or check(path))
    site.images = Store(tmp_path / "image.sif")
    await site.restart()
    for number in range(5):
        site.api.create(f"p{number}")
    await site.wait(5)
    site.images.file.unlink()
    await site.wait(purged.CHECK_EVERY)
    assert (len(checks), site.images.file.exists(), len(site.slurm.jobs)) == (1, True, 5) and IMAGE_MISSING in reasons(
        site
    )
    assert all(site.plan(f"p{number}").containers[0].image for number in range(5))


@pytest.mark.parametrize("has_run", [False, True])
@simulated
async def test_a_pod_whose_image_cannot_be_had_holds_no_allocation_in_silence(site, tmp_path, has_run):
    site.images = Store(tmp_path / "image.sif")
    await site.restart()
    site.api.create("p", restartPolicy="OnFailure")
    await site.wait()
    site.images.file.unlink()
    site.images.reachable = False
    (job,) = site.slurm.live()
    state = replace(MISSING, run=Run(0, "image", "id", 1, 2, 1) if has_run else None)
    report(site, job, state)
    await site.wait(5)
    plan = site.plan("p")
    state = replace(state, waiting=plan.containers[0].blocked)
    report(site, job, state, 2, finished=not has_run, failure=plan.stop and plan.stop.cause)
    if plan.stop:
        job.end("FAILED")
    await site.wait(5)
    assert (job.alive, "IdleAllocation" in reasons(site)) == (has_run, has_run)
    assert "no such image" in site.status("p")["containerStatuses"][0]["state"]["waiting"]["message"]
    site.images.reachable = True
    await site.wait(60)
    assert len(site.slurm.live()) == 1 and site.plan("p").containers[0].image and not site.plan("p").stop


@simulated
async def test_a_suspended_pod_is_not_ready_until_it_is_resumed(site):
    await site.restart()
    site.api.create("p")
    await site.wait()
    (job,) = site.slurm.live()
    report(site, job, RUNNING, initialized=True)
    for job.state, ready, event in (("SUSPENDED", False, "Suspended"), ("RUNNING", True, "Resumed")):
        await site.wait(30)
        status = site.status("p")
        assert {each["status"] for each in status["conditions"] if each["type"].endswith("Ready")} == {str(ready)}
        assert (status["phase"], status["containerStatuses"][0]["ready"]) == ("Running", ready)
        assert reasons(site)[-1] == event


@simulated
async def test_a_folder_that_cannot_be_read_at_the_start_holds_up_only_its_own_pod(site, monkeypatch):
    await site.restart()
    site.api.create("stale")
    await site.wait()
    before, read_plan = site.plan("stale"), files.read_plan

    def failing(folder):
        if folder.uid == "stale":
            raise OSError(errno.ESTALE, "Stale file handle")
        return read_plan(folder)

    monkeypatch.setattr(files, "read_plan", failing)
    await site.restart()
    site.api.create("other")
    await site.wait(20)
    assert [job.uid for job in site.slurm.live()] == ["stale", "other"] and site.plan("stale") == before
    assert "StateFolderError" in reasons(site)
    site.api.delete("stale", 3)
    monkeypatch.setattr(files, "read_plan", read_plan)
    await site.wait(20)
    assert [job.uid for job in site.slurm.live()] == ["other"] and "stale" not in site.api.pods


@pytest.mark.parametrize("source", ["book", "status", "none"])
@simulated
async def test_the_address_of_an_unread_pod_goes_to_no_other(site, source):
    old, new = (Members("10.244.0.0/24", DirectoryPublisher(site.folder.network, site.links)) for _ in range(2))
    (taken,) = old.assign("unread", 1)
    if source == "book":
        write_record(site.folder.addresses, addresses._Book(old.addresses()))
    await addresses.reserve(site.folder.addresses, new, {"unread": taken if source == "status" else ""})
    assert taken not in new.assign("others", 100 if source == "none" else 252)
