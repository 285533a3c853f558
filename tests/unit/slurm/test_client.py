import ast
import asyncio
from pathlib import Path

import pytest

from hpk.base.python import PACKAGE
from hpk.config.settings import SlurmSettings
from hpk.core.request.partitions import route
from hpk.slurm import commands
from hpk.slurm.client import Slurm
from hpk.slurm.commands import NOT_FOUND, Result
from hpk.slurm.replies import Row, Unreachable
from tests.unit.clock import simulate

LOST = Result(1, err="sbatch: error: Batch job submission failed: Socket timed out on send/recv operation\n")
DOWN = Result(1, err="slurm_load_jobs error: Unable to contact slurm controller (connect failure)\n")
OTHERS = Result(0, "7|x|tag-12|(null)\n")
LISTED = Result(0, f"{OTHERS.out}8|x|tag-1|(null)\n")


class Scripted:
    """Gives each program's replies in turn, and then repeats the last."""

    def __init__(self, **replies):
        self.replies, self.calls = replies, []

    async def __call__(self, argv, *, give_up_on=""):
        self.calls.append(argv)
        left = self.replies[argv[0]]
        return left.pop(0) if len(left) > 1 else left[0]

    def of(self, program):
        return [argv for argv in self.calls if argv[0] == program]


@pytest.mark.parametrize(
    ("sbatch", "squeue", "kind", "job"),
    [
        (Result(0, "8\n"), [], "accepted", "8"),
        (Result(1, err="sbatch: error: invalid partition specified\n"), [], "refused", None),
        (Result(NOT_FOUND, err="sbatch is not on PATH"), [], "refused", None),
        (LOST, [LISTED], "accepted", "8"),
        (LOST, [DOWN, OTHERS, LISTED], "accepted", "8"),
        (LOST, [Result(0, "9|x|the site's own|/home/tag-1/job.sh\n")], "accepted", "9"),
        (Result(None, err="sbatch: error: Slurm job queue full, sleeping and retrying\n"), [LISTED], "accepted", "8"),
        (LOST, [OTHERS], "doubt", None),
        (LOST, [DOWN], "doubt", None),
    ],
)
def test_a_job_is_submitted_at_most_once(sbatch, squeue, kind, job):
    run = Scripted(sbatch=[sbatch], squeue=list(squeue))
    reply = simulate(Slurm(run).submit_once(Path("/job.sh"), {}, "tag-1"))
    assert reply.kind == kind and job in (None, reply.text)
    assert run.of("sbatch") == [
        ["sbatch", "--propagate=NONE", "--comment=tag-1", "--parsable", "--no-requeue", "/job.sh"]
    ]


@pytest.mark.parametrize(
    ("squeue", "kind", "calls"), [(LISTED, "accepted", 0), (DOWN, "doubt", 0), (OTHERS, "accepted", 1)]
)
def test_a_retry_submits_only_if_slurm_has_no_such_job(squeue, kind, calls):
    run = Scripted(sbatch=[Result(0, "9\n")], squeue=[squeue])
    assert simulate(Slurm(run).submit_once("true", {}, "tag-1", retry=True)).kind == kind
    assert len(run.of("sbatch")) == calls


@pytest.mark.parametrize(
    ("sbatch", "squeue", "kind"),
    [
        (Result(0, "7\n8\n2026\n"), LISTED, "accepted"),
        (Result(1, "8\nThe wrapper could not write its log\n"), LISTED, "accepted"),
        (Result(1, "7\nNo hours are left\n"), LISTED, "refused"),
        (Result(0, "7\n8\n"), DOWN, "doubt"),
        (Result(0, "8\nThank you\n"), Result(0, "8|x|the site's own|wrap\n"), "accepted"),
        (Result(0, "8\nReport any error to us\n"), DOWN, "doubt"),
        (Result(0, "2026\nNo hours are left\n"), LISTED, "doubt"),
        (Result(0, "2026\n100\nERROR: no hours are left\n"), LISTED, "refused"),
    ],
)
def test_the_queue_tells_a_jobs_id_from_a_banners_numbers(sbatch, squeue, kind):
    reply = simulate(Slurm(Scripted(sbatch=[sbatch], squeue=[squeue])).submit(Path("/job.sh"), {"comment": "tag-1"}))
    assert reply.kind == kind and (kind != "accepted" or reply.text == "8")


def test_a_user_may_propagate_a_limit():
    run = Scripted(sbatch=[Result(0, "8\n")])
    simulate(Slurm(run).submit(Path("/job.sh"), {"propagate": "STACK"}))
    assert [word for word in run.calls[0] if "propagate" in word] == ["--propagate=STACK"]


def test_every_command_goes_to_the_cluster_whose_header_is_no_answer():
    header = Result(0, "CLUSTER: b\n", "slurm_load_jobs error: Socket timed out\n")
    others = {name: [Result(0, "CLUSTER: b\nmain*\n")] for name in ("sinfo", "sacct", "scancel", "scontrol")}
    run = Scripted(sbatch=[Result(0, "8;b\n")], squeue=[header], **others)
    slurm = Slurm(run, "b")
    assert simulate(slurm.submit(Path("/job.sh"), {})).text == "8"
    assert isinstance(simulate(slurm.queue(str)), Unreachable)
    assert simulate(slurm.partition_names()).out == "main*\n"
    for call in (slurm.history(["8"]), slurm.cancel(["8"]), slurm.cancel_named("x"), slurm.site(), slurm.dry_run({})):
        simulate(call)
    assert {argv[1] for argv in run.calls} == {"--clusters=b"}


def test_a_forgotten_job_is_not_an_unreachable_slurm():
    forgotten = Result(1, err="slurm_load_jobs error: Invalid job id specified\n")
    slurm = Slurm(Scripted(squeue=[forgotten, DOWN, Result(0, "5|PENDING|1|0:00|5:00||N/A|Resources|(null)|x\n")]))
    assert simulate(slurm.job("5")) == Row("5", "")
    assert isinstance(simulate(slurm.job("5")), Unreachable)
    assert simulate(slurm.job("5")).summary == "PENDING (Resources)"


def test_only_the_client_names_slurms_programs():
    programs = {"sbatch", "squeue", "scancel", "sinfo", "sacct", "scontrol"}
    naming = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in programs
    }
    assert naming - {"slurm/site.py", "slurm/rest/runner.py"} == {"slurm/client.py"}


async def test_this_process_neither_searches_path_nor_loads_the_program(tmp_path, monkeypatch):
    (tmp_path / "sinfo").write_text("#!/bin/sh\necho found\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    started, start = [], asyncio.create_subprocess_exec
    monkeypatch.setattr(asyncio, "create_subprocess_exec", lambda *a, **k: started.append(a[0]) or start(*a, **k))
    assert await commands.run(["sinfo"]) == Result(None, err="sinfo could not be started: Permission denied")
    (tmp_path / "sinfo").chmod(0o755)
    assert await commands.run(["sinfo"]) == Result(0, "found\n")
    assert set(started) == {"/usr/bin/env"}


@pytest.mark.parametrize(
    ("sbatch", "partition"),
    [
        (Result(0, err="sbatch: Job 1 to start at 2030-01-01T00:00:00 on nodes n1 in partition b\n"), ""),
        (Result(1, err="allocation failure: Invalid account or account/partition combination specified\n"), ""),
        (Result(1, err="allocation failure: No partition specified or system default partition\n"), "a"),
        (Result(1, "ERROR: You must name a queue.\n"), "a"),
    ],
)
def test_without_a_default_partition_hpk_names_one_only_if_the_site_asks_for_that(sbatch, partition):
    listing = Result(0, "a|4:00:00|32|16000|(null)|n1\nb|4:00:00|32|16000|(null)|n2\n")
    site = simulate(Slurm(Scripted(sinfo=[listing], scontrol=[Result(0)], sbatch=[sbatch])).site())
    assert route({"ntasks": "1"}, SlurmSettings(), site).partition == partition
