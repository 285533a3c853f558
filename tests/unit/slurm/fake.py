"""A Slurm in memory that prints what the real one does."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpk.slurm.commands import NOT_FOUND, Result

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation\n"
AT_LIMIT = (
    "sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Batch job submission failed: Job violates "
    "accounting/QOS policy (job submit limit, user's size and/or time limits)\n"
)
BAD_ACCOUNT = "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified\n"


@dataclass
class FakeJob:
    id: str
    flags: dict[str, str]
    script: Path
    state: str = "PENDING"
    reason: str = "Priority"
    node: str = ""
    expected_start: str = "N/A"
    started: float | None = None
    ended: float | None = None
    forgotten: bool = False  # squeue no longer lists it
    signals: list[str] = field(default_factory=list)

    @property
    def uid(self) -> str:
        return self.script.parent.name

    @property
    def alive(self) -> bool:
        return self.ended is None

    @property
    def elapsed(self) -> int:
        return 0 if self.started is None else int((self.ended or _now()) - self.started)

    def start(self, node: str = "n1") -> None:
        self.state, self.reason, self.node, self.started = "RUNNING", "None", node, _now()

    def claim(self) -> bool:
        """What its agent does first. False for a twin."""
        try:
            with (self.script.parent / "claim").open("x") as file:
                file.write(self.id)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def end(self, state: str = "COMPLETED") -> None:
        self.state, self.ended = state, _now()


class FakeSlurm:
    """A `commands.Runner`. Jobs move only when a test moves them, bar the end that scancel brings."""

    def __init__(self) -> None:
        self.jobs: dict[str, FakeJob] = {}
        self.calls: list[tuple[float, list[str]]] = []
        self.down = False  # slurmctld does not answer
        self.lose_replies = 0  # that many sbatch calls queue their job, and report a time-out
        self.lose_requests = 0  # and that many report one without queueing it
        self.steps: list[str] | None = []  # those that have processes; None if a node does not answer
        self.submit_limit: int | None = None
        self.accounting = False  # whether there is an sacct
        self.latency = 0.01  # before a call takes effect, and again before it returns
        self.on_signal: Callable[[FakeJob, str], None] = lambda job, name: None  # USR1, or TERM from a plain scancel
        self.kill_wait = 0.0  # how long a cancelled job that was running stays COMPLETING

    def of(self, uid: str) -> list[FakeJob]:
        return [job for job in self.jobs.values() if job.uid == uid]

    def live(self) -> list[FakeJob]:
        return [job for job in self.jobs.values() if job.alive]

    def count(self, program: str = "", since: float = 0) -> int:
        return sum(at >= since and argv[0].startswith(program) for at, argv in self.calls)

    def add(self, script: Path = Path("/home/alice/own.sh"), **flags: str) -> FakeJob:
        """By default, one of the user's other jobs."""
        job = FakeJob(str(100 + len(self.jobs)), flags, script)
        self.jobs[job.id] = job
        return job

    async def __call__(self, argv: Sequence[str], *, give_up_on: str = "") -> Result:
        self.calls.append((_now(), list(argv)))
        await asyncio.sleep(9 if self.down else self.latency)
        if self.down:
            return Result(1, err=f"{argv[0]}: error: Unable to contact slurm controller (connect failure)\n")
        flags = {word[2:].partition("=")[0]: word.partition("=")[2] for word in argv if word.startswith("--")}
        result = getattr(self, f"_{argv[0]}")(flags, [word for word in argv[1:] if not word.startswith("--")])
        await asyncio.sleep(self.latency)
        return result

    def _sbatch(self, flags: dict[str, str], words: list[str]) -> Result:
        if flags.get("account") == "typo":
            return Result(1, err=BAD_ACCOUNT)
        if self.submit_limit is not None and len(self.live()) >= self.submit_limit:
            return Result(1, err=AT_LIMIT)
        if self.lose_requests:
            self.lose_requests -= 1
            return Result(1, err=TIMED_OUT)
        job = self.add(Path(words[0]), **flags)
        if self.lose_replies:
            self.lose_replies -= 1
            return Result(1, err=TIMED_OUT)
        return Result(0, f"{job.id}\n")

    def _squeue(self, flags: dict[str, str], words: list[str]) -> Result:
        lines = (
            f"{job.id}|{job.state}|{job.flags.get('cpus-per-task', 1)}|{job.elapsed // 60}:{job.elapsed % 60:02}|"
            f"UNLIMITED|{job.node}|{job.expected_start}|{job.reason}|"
            f"{job.flags.get('comment', '(null)')}|{job.script}\n"
            for job in self.jobs.values()
            if not job.forgotten
        )
        return Result(0, "".join(lines))

    def _srun(self, flags: dict[str, str], words: list[str]) -> Result:
        """Only the census of a job's steps comes this way."""
        if self.steps is None:
            return Result(1, "census 1.searched\n", "srun: error: Task launch failed on node n2\n")
        return Result(0, f"census {' '.join(self.steps)} {flags['jobid']}.searched\n")

    def _scancel(self, flags: dict[str, str], words: list[str]) -> Result:
        for job in [self.jobs[word] for word in words if word in self.jobs and self.jobs[word].alive]:
            job.signals.append(flags.get("signal", "TERM"))
            if job.state == "RUNNING":
                self.on_signal(job, job.signals[-1])
            if "signal" in flags:
                continue
            if job.state == "RUNNING" and self.kill_wait:
                job.state = "COMPLETING"
                asyncio.get_running_loop().call_later(self.kill_wait, job.end, "CANCELLED")
            else:
                job.end("CANCELLED")
        return Result(0)

    def _sacct(self, flags: dict[str, str], words: list[str]) -> Result:
        if not self.accounting:
            return Result(NOT_FOUND, err="sacct is not on PATH")
        jobs = (self.jobs[word] for word in flags["jobs"].split(",") if word in self.jobs)
        return Result(0, "".join(f"{job.id}|{job.state}|1|{job.elapsed}|{job.node}\n" for job in jobs))

    def _sinfo(self, flags: dict[str, str], words: list[str]) -> Result:
        return Result(0, "main*|4:00:00|32|16000|gpu:test:2|n[1-2]\ndebug|5:00|32|16000|gpu:test:2|n[1-2]\n")

    def _scontrol(self, flags: dict[str, str], words: list[str]) -> Result:
        if words[1] != "job":
            return Result(0)
        job = self.jobs[words[2]]
        cpus, memory = int(job.flags.get("cpus-per-task", 1)), job.flags.get("mem", "4G")[:-1]
        gres = f"{job.flags['gres']}(IDX:0-1)" if "gres" in job.flags else ""
        detail = f"Nodes={job.node} CPU_IDs=0-{cpus - 1} Mem={int(memory) * 1024} GRES={gres}"
        return Result(
            0, f"JobId={job.id} JobName=x\n   RunTime=00:00:00 TimeLimit=UNLIMITED TimeMin=N/A\n     {detail}\n"
        )


def _now() -> float:
    return asyncio.get_running_loop().time()
