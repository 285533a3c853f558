"""The messages and formats are those of Slurm's source, at 22.05 and at 26.05."""

import random

import pytest

from hpk.slurm.allocation import Booking, read_allocation
from hpk.slurm.client import output_pattern
from hpk.slurm.commands import Result, clean_environment, run
from hpk.slurm.replies import Row, read_dry_run, read_history, read_queue, read_submission
from hpk.slurm.site import read_site
from hpk.slurm.verdicts import never_starts, verdict

FAILED = "sbatch: error: Batch job submission failed: "
BANNER = "-----\n  Welcome to the centre\n2026\n-----\n"
POLICY = f"{FAILED}Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)\n"


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        (Result(0, "Welcome to site 7\n42;cluster\n", "sbatch: warning: try again with -N\n"), "accepted"),
        (Result(None, "Submitted batch job 42\n"), "accepted"),
        (Result(0), "doubt"),
        (Result(None), "doubt"),
        (Result(1), "doubt"),
        (Result(1, err=f"{FAILED}Socket timed out on send/recv operation"), "doubt"),
        (Result(1, err=f"{FAILED}Zero Bytes were transmitted or received"), "doubt"),
        (Result(1, err=f"{FAILED}Unable to contact slurm controller (connect failure)"), "doubt"),
        (Result(1, err=f"{FAILED}Rate limit exceeded, please retry later"), "doubt"),
        (Result(1, err=f"{FAILED}Protocol authentication error"), "doubt"),
        (Result(None, err="sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying"), "full"),
        (Result(None, err="sbatch: error: Slurm job queue full, sleeping and retrying"), "full"),
        (Result(1, err=f"{FAILED}Resource temporarily unavailable"), "full"),
        (Result(1, err=f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}"), "full"),
        (Result(1, err=f"sbatch: error: QOSGrpSubmitJobsLimit\n{POLICY}"), "full"),
        (Result(1, err=f"sbatch: error: MaxSubmitJobsPerAccount\n{POLICY}"), "full"),
        (Result(1, err=POLICY), "full"),
        (Result(1, err=f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}"), "refused"),
        (Result(1, err=f"sbatch: error: QOSMinGRES\n{POLICY}"), "refused"),
        (Result(1, err=f"{FAILED}Requested node configuration is not available"), "refused"),
        (Result(1, err=f"{FAILED}Invalid account or account/partition combination specified"), "refused"),
        (Result(1, f"{BANNER}--> Submission error: please remove --mem\n"), "refused"),
        (Result(1, "2026\nThe GPUs are taken\n"), "refused"),
        (Result(0, "2026\nERROR: no project given\n"), "refused"),
        (Result(0, "2026\n42\n"), "doubt"),
        (Result(1, "42\n"), "doubt"),
        (Result(0, "\x1b[1m42\x1b[0m\r\n"), "accepted"),
        (Result(0, "42\n", "sbatch: error: no account, so using yours\n"), "accepted"),
        (Result(1, err=f"sbatch: error: closed, try again on Monday\n{FAILED}Unspecified error"), "refused"),
        (
            Result(1, err=f"sbatch: error: Socket timed out asking the bank\n{FAILED}Access/permission denied"),
            "refused",
        ),
        (Result(1, err=f"sbatch: error: no GPU hours left, try again next month\n{POLICY}"), "refused"),
        (Result(1, "Project timed out. Scratch is temporarily unavailable; renew before retrying\n"), "refused"),
        (Result(1, "Do not submit too many jobs\nERROR: give a project\n"), "refused"),
        (Result(1, "Do not submit too many jobs\n", f"{FAILED}Invalid qos specification"), "refused"),
        (Result(1, f"{BANNER}ERROR: Too many simultaneous jobs in queue.\n"), "full"),
        (Result(1, f"{BANNER}{FAILED}Socket timed out on send/recv operation\n"), "doubt"),
        (Result(1, err="sbatch: error: Problem talking to the database: Connection refused\n"), "doubt"),
        (Result(255, err="sbatch: unrecognized option '--nope'\n"), "refused"),
    ],
)
def test_submissions(result, kind):
    reply = read_submission(result)
    assert reply.kind == kind and (kind != "accepted" or reply.text == "42")


@pytest.mark.parametrize("seed", range(40))
def test_a_refusal_keeps_its_text_among_any_banners(seed):
    chance = random.Random(seed)

    def banner():
        lines = (
            f"{chance.choice(['', 'try again at ', 'News of day '])}{chance.randrange(1, 9999)}" for _ in range(300)
        )
        return "".join(f"{line}\n" for line in list(lines)[: chance.choice([0, 3, 300])])

    streams = [f"{banner()}ERROR: --mem is refused here\n{banner()}", banner()]
    chance.shuffle(streams)
    reply = read_submission(Result(chance.choice([1, 255]), *streams))
    assert reply.kind == "refused" and "--mem is refused here" in reply.text and len(reply.text) < 2100


def test_dry_runs():
    start = "to start at 2026-01-01T00:00:00 using 32 processors on nodes n1 in partition main"
    assert read_dry_run(Result(0, BANNER, f"sbatch: Job 9 {start}\n")).text == start
    assert read_dry_run(Result(0, BANNER)).kind == "accepted"
    assert read_dry_run(Result(0, "ERROR: no project\n")).kind == "refused"
    assert (
        read_dry_run(Result(1, err="sbatch: error: try again\nallocation failure: Unspecified error\n")).kind
        == "refused"
    )
    assert read_dry_run(Result(1, err="allocation failure: Unable to contact slurm controller\n")).kind == "doubt"


def test_the_queue():
    text = (
        "CLUSTER: a\n"
        "7|RUNNING|4|1-02:03:04|9:56|n[1-2]|2026-01-02T03:04:05|None|key|/a b/job.sh\n"
        "8_[1-9]|PENDING|1|0:00|UNLIMITED||N/A|ReqNodeNotAvail, UnavailableNodes:n[1-2]|two\nlines|/x\n"
        "9+0|COMPLETING|2|5:01|INVALID|n1|N/A|TimeLimit|(null)|(null)\n"
    )
    assert read_queue(text, lambda rest: rest[:3]) == [
        Row("7", "RUNNING", "key", 4, 93784, 596, "n[1-2]"),
        Row("8_[1-9]", "PENDING", "two", 1, 0, None, "", "ReqNodeNotAvail, UnavailableNodes:n[1-2]"),
        Row("9+0", "COMPLETING", "(nu", 2, 301, 0, "n1", "TimeLimit"),
    ]
    assert read_history("7|CANCELLED by 1001|2|0|None assigned\n") == [Row("7", "CANCELLED", cpus=2)]


@pytest.mark.parametrize(
    ("state", "output", "reason"),
    [
        ("COMPLETED", "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", None),
        ("FAILED", "", None),
        ("", "*** JOB 77 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", None),
        ("NODE_FAIL", "", "NodeFailure"),
        ("OUT_OF_MEMORY", "", "OutOfMemory"),
        ("CANCELLED", "error: StepId=7.batch exceeded memory limit (9 > 8), being killed", "OutOfMemory"),
        ("", "Detected 1 oom-kill event(s) in StepId=7.batch.", "OutOfMemory"),
        ("", "Detected 2 oom_kill events in StepId=7.batch.", "OutOfMemory"),
        ("", "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "Preempted"),
        ("", "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***", "Cancelled"),
    ],
)
def test_verdicts(state, output, reason):
    cause = verdict("7", state, output)
    assert (cause and cause.reason) == reason


def test_reasons_that_never_clear():
    assert all(map(never_starts, ["PartitionConfig", "QOSMaxWallDurationPerJobLimit", "AssocMaxGRESPerJob"]))
    assert not any(map(never_starts, ["Resources", "QOSMaxJobsPerUserLimit", "AssocGrpCpuLimit", "PartitionDown"]))


def test_nodes_in_two_partitions_count_once():
    site = read_site(
        "cpu*|2-00:00:00|128|256000|(null)|c[001-100]\n"
        "long|infinite|128|256000|(null)|c[001-010]\n"
        "gpu|4:00:00|64|384000|gpu:a100:4(S:0,1),shard:8|g[1-2]\n"
        "gpu|4:00:00|64|512000|gpu:mi250x:8|g3\n"
    )
    assert (site.cpus, site.gpus) == (12992, {"nvidia.com/gpu": 8, "amd.com/gpu": 8})
    assert [each.node_memory >> 20 for each in site.partitions] == [256000, 256000, 384000]
    assert [(each.default, each.max_time) for each in site.partitions] == [
        (True, 172800),
        (False, None),
        (False, 14400),
    ]


def test_an_allocation():
    text = (
        "JobId=5 JobName=x\n   RunTime=00:00:02 TimeLimit=00:05:00 TimeMin=N/A\n   NumNodes=3 NumCPUs=7\n"
        "     Nodes=n[1-2] CPU_IDs=0-1,8 Mem=512 GRES=gpu:a100:2(IDX:0,3),tmp:9\n"
        "     Nodes=n3 CPU_IDs=0 Mem=0 GRES=\n"
        "\nJobId=6 ArrayJobId=5\n     Nodes=n4 CPU_IDs=0 Mem=1 GRES=\n"
    )
    found = read_allocation("5", text, 1000, 7 << 20)
    assert found.nodes == (
        Booking("n1", 3000, 512 << 20, (0, 1)),
        Booking("n2", 3000, 512 << 20, (0, 1)),
        Booking("n3", 1000, 7 << 20),
    )
    assert (found.ends_at, found.warning_at(30)) == (1298, 1263)
    assert found.has_time(30, 0, 1100) and not found.has_time(30, 0, 1200) and not found.has_time(30, 300, 1000)


def test_output_paths_are_not_patterns():
    assert [output_pattern(path) for path in ("/a %j/x", "/a\\b%j")] == ["/a %%j/x", "/a\\\\b%j"]


def test_the_environment_cannot_change_a_job():
    kept = {"PATH": "/bin", "SLURM_CONF": "/x", "MODULEPATH": "/m"}
    dropped = ["SBATCH_PARTITION", "SQUEUE_FORMAT", "SLURM_JOB_ID", "SLURM_CLUSTERS", "APPTAINER_BIND", "TMPDIR"]
    assert clean_environment(kept | dict.fromkeys(dropped, "x")) == kept


async def test_commands_never_raise_or_hang():
    assert (await run(["no-such-program"])).complaint == "no-such-program is not on PATH"
    assert (await run(["sh", "-c", "sleep 900 & sleep 900"], timeout=0.1)).code is None
    assert await run(["sh", "-c", "echo retrying >&2; sleep 900"], give_up_on="retry") == Result(None, err="retrying\n")
