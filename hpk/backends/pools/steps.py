"""Runs pods as named steps of an allocation, and follows them."""

import contextlib
import logging
import os
import re
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import hpk
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pacing import Polling
from hpk.backends.processes import script_runners, spawn
from hpk.backends.record import claimant, tail
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.report import TERMINATED, Report
from hpk.slurm.allocation import Allocation, Share
from hpk.slurm.client import Slurm
from hpk.slurm.commands import clean_environment
from hpk.slurm.verdicts import verdict
from hpk.state.files import read_record, write_atomically, write_record
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
_STARTER = Path(hpk.__file__).parent / "templates/step.sh"
_NOT_CREATED = re.compile(r"srun: error: (Unable to (?:create step|confirm allocation).*|Slurm job \d+ has expired)")
_KILL_WAIT = 30.0
_SHOWS_WITHIN = 20.0  # seconds for a step to reach the queue


class Steps:
    """A step's end is normally seen at once, as the end of its srun, and costs no call to Slurm.

    A step goes on when its srun is killed, or belongs to an earlier kubelet. Such an orphan is followed through its
    files, and through a shared look at the user's steps.
    """

    def __init__(
        self,
        folder: ClusterFolder,
        slurm: Slurm,
        ledger: Ledger,
        on_failure: Callable[[str, str], None],
        ending: Callable[[str], Cause | None],
    ) -> None:
        self._folder, self._slurm, self._ledger = folder, slurm, ledger
        self._on_failure = on_failure  # hears the pool's key and the message, when Slurm would not make a step
        self._ending = ending  # tells why the pool with that key is ending, if that is known
        self._children: dict[str, int] = {}
        self._terminated: dict[str, float] = {}
        self._polling, self._alarm = Polling(slowest=60), Alarm()

    def launch(self, entry: Entry, script: str, pool: str, allocation: Allocation, shares: tuple[Share, ...]) -> None:
        """Raises OSError."""
        request, folder = entry.request, entry.folder
        assert request
        record = replace(entry.record, job=Job("running", "", "RUNNING", shares[0].node), pool=pool, shares=shares)
        write_atomically(folder.script, script.encode(), mode=0o700)
        if request.tasks > 1:
            write_atomically(folder.root / "hosts", "".join(f"{each.node}\n" * each.tasks for each in shares).encode())
        write_record(folder.job, record)
        argv = [*srun_command(request, allocation, shares[0]), "bash", str(_STARTER), str(folder.script)]
        environment = clean_environment() | step_variables(request, allocation, shares)
        try:
            self._children[entry.key] = spawn(argv, folder, environment, lambda code: self._exited(entry, code))
        except OSError:
            folder.job.unlink()
            raise
        entry.submitted = now()
        self._ledger.update(entry, record, kept=True)

    def poll_soon(self, entry: Entry) -> None:
        self._identify(entry)
        if entry.key not in self._children or entry.record.ending:
            self._polling.hurry(now())
        self._alarm.ring()

    def conclude(self, entry: Entry) -> None:
        """The step is over. The end of its pool is no verdict on a step that had finished by itself."""
        record = entry.record
        step = record.job.id or claimant(entry.folder)
        cause, ending = verdict(step, "", tail(entry.folder.output)), self._ending(record.pool)
        if cause and cause.reason == "Cancelled":
            cause = None if record.ending else ending or cause
        elif not cause and ending and _cut_short(entry.folder):
            cause = ending
        self._terminated.pop(entry.key, None)
        self._ledger.update(entry, replace(record, job=Job("ended", step, "", record.job.node, cause)))

    async def run(self) -> None:
        while True:
            watched = [
                entry
                for entry in self._ledger.alive.values()
                if entry.record.ending or entry.key not in self._children or not entry.record.job.id
            ]
            for entry in watched:
                self._identify(entry)
                if entry.key not in self._children and entry.folder.exit.exists():
                    self.conclude(entry)
            await self._cancel([entry for entry in watched if entry.record.alive and entry.record.ending])
            orphans = [entry for entry in watched if entry.record.alive and entry.key not in self._children]
            if orphans and now() >= self._polling.due:
                await self._look(orphans)
            await self._alarm.wait(now() + (2 if self._ledger.alive else 10))

    def _identify(self, entry: Entry) -> None:
        job = entry.record.job
        if entry.record.alive and not job.id and (step := claimant(entry.folder)):
            self._ledger.update(entry, replace(entry.record, job=replace(job, id=step)))

    def _exited(self, entry: Entry, code: int) -> None:
        self._children.pop(entry.key, None)
        if not entry.record.alive:
            return
        if code < 0 or code == os.EX_TEMPFAIL:  # srun itself was killed, or this step was a twin
            self.poll_soon(entry)
        elif code and not claimant(entry.folder) and (failures := _NOT_CREATED.findall(tail(entry.folder.output))):
            log.warning("no step for %s: %s", entry.key, failures[-1])
            self._on_failure(entry.record.pool, failures[-1])
            entry.folder.output.unlink(missing_ok=True)
            self._take_back(entry)
        else:
            self.conclude(entry)

    def _take_back(self, entry: Entry) -> None:
        """It never started. If that is wrong, the claim stops the second step."""
        if entry.record.ending:
            self.conclude(entry)
        else:
            self._ledger.update(entry, replace(entry.record, job=Job("held"), pool="", shares=()))

    async def _cancel(self, entries: list[Entry]) -> None:
        """Plain scancel kills a step outright, and would leave its scratch folder behind. So SIGTERM comes first."""
        gentle: list[str] = []
        hard: list[str] = []
        for entry in entries:
            step, since = entry.record.job.id, self._terminated.get(entry.key)
            if since is not None and now() < since + _KILL_WAIT:
                continue
            if step:
                (gentle if since is None else hard).append(step)
            elif entry.key in self._children and now() > entry.submitted + 5:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._children[entry.key], signal.SIGTERM)
            else:
                continue
            self._terminated[entry.key] = now()
        await self._slurm.cancel(gentle, "--signal=TERM")
        await self._slurm.cancel(hard)

    async def _look(self, orphans: list[Entry]) -> None:
        began = now()
        self._polling.begin(began)
        attended = set(script_runners(self._folder).values())
        orphans = [entry for entry in orphans if entry.key not in attended]
        live = await self._slurm.steps() if orphans else None
        self._polling.end(now(), len(live or ()), idle=False)
        for entry in orphans:
            if live is None or not entry.record.alive or entry.key in self._children:
                continue
            if step := entry.record.job.id:
                if live.isdisjoint((step, f"*.{step.partition('.')[2]}")):
                    self.conclude(entry)
            elif began > entry.submitted + _SHOWS_WITHIN and not claimant(entry.folder):
                self._take_back(entry)


def _cut_short(folder: PodFolder) -> bool:
    try:
        report = read_record(folder.report, Report)
    except (BadRecordError, OSError):
        return True
    if not report or not report.finished:
        return not folder.exit.exists()
    return report.doubtful or bool(report.failure and report.failure.reason == TERMINATED)


def srun_command(request: JobRequest, allocation: Allocation, share: Share) -> list[str]:
    gpus = next(len(node.gpus) for node in allocation.nodes if node.node == share.node)
    return overlapping_step(allocation.job_id, request.name, share.node, gpus if share.gpus else 0)


def overlapping_step(job_id: str, name: str, node: str, gpus: int = 0) -> list[str]:
    """Slurm counts whole CPUs only, so steps overlap on all of them, and hpk keeps the count."""
    return [
        *("srun", f"--jobid={job_id}", f"--job-name={name}", f"--nodelist={node}"),
        *("--nodes=1", "--ntasks=1", "--overlap", "--mem=0", f"--gres=gpu:{gpus}" if gpus else "--gres=none"),
        *("--cpu-bind=none", "--mpi=none", "--input=none", "--chdir=/", "--quiet"),
    ]


def step_variables(request: JobRequest, allocation: Allocation, shares: tuple[Share, ...]) -> dict[str, str]:
    """What the agent and templates/step.sh read."""
    warning = allocation.warning_at(request.grace)
    variables = {
        "HPK_WARNING_AT": f"{warning:.0f}" if warning else "",
        "HPK_STEP_GPUS": " ".join(map(str, shares[0].gpus)),
    }
    if request.tasks > 1:
        variables["HPK_STEP_RANKS"] = str(request.tasks)
        variables["HPK_STEP_NODES"] = ",".join(share.node for share in shares)
        variables["HPK_STEP_NODE_COUNT"] = str(len(shares))
    return {name: value for name, value in variables.items() if value}
