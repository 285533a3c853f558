"""Books room in a pool for each pod that waits for one, starts it there as a named step, and follows the step."""

import asyncio
import contextlib
import logging
import math
import os
import re
import signal
import subprocess
from dataclasses import replace
from typing import Literal

from hpk.backends.disk import Reader
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pacing import Polling
from hpk.backends.pools.pool import Pool, PoolSource
from hpk.backends.processes import script_runners, spawn, watch
from hpk.backends.record import Traces, modified_at, read_traces
from hpk.backends.script import write_job
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.python import PACKAGE
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.report import TERMINATED, Report
from hpk.model.variables import JobVariables
from hpk.slurm.allocation import Allocation, Booking, Need, left_of, place
from hpk.slurm.client import Slurm
from hpk.slurm.commands import clean_environment
from hpk.slurm.verdicts import verdict
from hpk.state.files import read_record, write_atomically
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
_STARTER = PACKAGE / "templates/step.sh"
_NOT_CREATED = re.compile(r"srun: error: (Unable to (?:create step|confirm allocation).*|Slurm job \d+ has expired)")
_KILL_WAIT = 30.0
_SHOWS_WITHIN = 20.0  # seconds for a step to reach the queue

# What is known of a step before its files are read. It is running under this kubelet's srun, has no such srun, has
# no such srun and has not shown in the queue in time, has an srun that failed, or is certainly over.
_Stage = Literal["attended", "orphan", "unseen", "failed", "over"]


@frozen
class _Query:
    folder: PodFolder
    submitted: float
    stage: _Stage
    ending: Cause | None  # why its pool is ending, if it is


class Steps:
    """A step's end is normally seen at once, as the end of its srun, and costs no call to Slurm.

    A step goes on when its srun is killed, or belongs to an earlier kubelet. Such an orphan is followed through its
    files, and through a shared poll of the user's steps.
    """

    def __init__(
        self,
        folder: ClusterFolder,
        info: ClusterInfo,
        slurm: Slurm,
        ledger: Ledger,
        line: WaitingLine,
        source: PoolSource,
    ) -> None:
        self._folder, self._info, self._slurm, self._ledger, self._pools = folder, info, slurm, ledger, source.pools
        self._line, self._source, self._line_alarm = line, source, Alarm()
        self._children: dict[str, int] = {}
        self._stages: dict[str, _Stage] = {}  # A step that is not listed here is an orphan.
        self._terminated: dict[str, float] = {}
        self._polling, self._files_alarm, self._slurm_alarm = Polling(slowest=60), Alarm(), Alarm()
        self._files = Reader(_read_step, self.wake)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_files())
            tasks.create_task(self._serve_line(tasks))
            while True:
                await self._cancel([entry for entry in self._ledger.live_steps.values() if entry.record.ending])
                orphans = [entry for entry in self._ledger.live_steps.values() if self._stage(entry) == "orphan"]
                if orphans and now() >= self._polling.due:
                    await self._poll(orphans)
                await self._slurm_alarm.wait(now() + (2 if self._ledger.live_steps else 10))

    def wake(self) -> None:
        self._files_alarm.ring()

    def line_changed(self) -> None:
        self._line_alarm.ring()

    def poll_soon(self, entry: Entry) -> None:
        if entry.key not in self._children or entry.record.ending:
            self._polling.hurry(now())
            self._slurm_alarm.ring()
        self.wake()

    async def _serve_line(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            for lane in list(self._line.steps.values()):
                await self._serve(lane, tasks)
            await self._line_alarm.wait(now() + 1 if self._line.steps else math.inf)

    async def _serve(self, lane: Lane[StepKind], tasks: asyncio.TaskGroup) -> None:
        while (entry := lane.first()) and entry.request:
            candidates = self._source.candidates(lane.kind)
            for pool in candidates:
                if pool.paused_until < now() and (bookings := self._place(lane.kind.need, pool)):
                    self._ledger.begin(entry, replace(entry.record, pool=pool.key, bookings=bookings))
                    self._source.used(pool)
                    tasks.create_task(self._launch(entry, entry.request, pool))
                    break
            else:
                self._source.no_room(lane, candidates)
                return
            await asyncio.sleep(0)

    def _place(self, need: Need, pool: Pool) -> tuple[Booking, ...]:
        assert pool.allocation
        steps = self._ledger.booked.get(pool.key, {}).values()
        booked = (booking for step in steps for booking in step.record.bookings)
        return place(need, left_of(pool.allocation.nodes, booked), pool.allocation.nodes)

    async def _launch(self, entry: Entry, request: JobRequest, pool: Pool) -> None:
        """Start the step of an entry that has begun with its bookings."""
        folder, allocation, bookings = entry.folder, pool.allocation, entry.record.bookings
        assert allocation
        running = replace(entry.record, job=Job("running", "", "RUNNING", bookings[0].node))
        argv = [*_srun(request, allocation, bookings[0]), "bash", str(_STARTER), str(folder.script)]
        environment = clean_environment() | _variables(request, allocation, bookings).environment()

        def start() -> subprocess.Popen[bytes] | None:
            write_job(folder, self._info, request, running)
            if request.resources.tasks > 1:
                write_atomically(folder.hosts, "".join(f"{each.node}\n" * each.tasks for each in bookings).encode())
            return spawn(argv, folder, environment) if pool.open else None

        try:
            child = await self._ledger.stage(entry, running, start)
        except OSError as error:
            record = self._ledger.postpone(entry, error)
        except HpkError as error:
            cause = Cause("InvalidTemplate", str(error))
            refused = replace(entry.record, job=Job("refused", cause=cause))
            record = self._ledger.postpone(entry, cause) if entry.record.persist else refused
        else:
            record = replace(entry.record, job=running.job) if child else entry.record
            if child:
                self._children[entry.key], self._stages[entry.key] = child.pid, "attended"
                watch(child, lambda code: self._exited(entry, child.pid, code))
        self._ledger.finish(entry, record)

    def _exited(self, entry: Entry, pid: int, code: int) -> None:
        if self._children.get(entry.key) != pid:
            return
        del self._children[entry.key], self._stages[entry.key]
        if code < 0 or code == os.EX_TEMPFAIL:  # srun itself was killed, or this step was a twin.
            self.poll_soon(entry)
        else:
            self._stages[entry.key] = "failed" if code else "over"
            self.wake()

    def _stage(self, entry: Entry) -> _Stage:
        stage, pool = self._stages.get(entry.key, "orphan"), self._pools.get(entry.record.pool)
        return "over" if pool and pool.over and stage != "failed" else stage

    def _query(self, entry: Entry) -> _Query:
        pool, ending = self._pools.get(entry.record.pool), None
        if pool and not pool.open:
            ending = pool.job.cause or Cause("Cancelled", f"pool {pool.name} was stopped")
        return _Query(entry.folder, entry.submitted, self._stage(entry), ending)

    async def _follow_files(self) -> None:
        live = self._ledger.live_steps
        while True:
            watched = (entry for entry in live.values() if not entry.record.job.id or self._stage(entry) != "attended")
            queries = {entry.key: self._query(entry) for entry in watched}
            for key, (traces, cut_short) in (await self._files.read(queries)).items():
                if key in live and self._query(live[key]) == queries[key]:
                    self._follow(live[key], queries[key], traces, cut_short)
            await self._files_alarm.wait(now() + (2 if live else 10))

    def _follow(self, entry: Entry, query: _Query, traces: Traces, cut_short: bool) -> None:
        record, step = entry.record, entry.record.job.id or traces.holder
        refusals = _NOT_CREATED.findall(traces.output or "") if query.stage == "failed" and not step else []
        if refusals:
            log.warning("no step for %s: %s", entry.key, refusals[-1])
            if pool := self._pools.get(record.pool):
                pool.paused_until, pool.trouble = now() + 20, refusals[-1]
            self._ledger.writer.write_soon(entry.key, entry.folder.output.unlink)
        if refusals or (query.stage == "unseen" and not step and not traces.exited_at):
            # It never started, so it goes back into the line. If that is wrong, the lock stops the second step.
            self._leave(entry, Job("held"))
        elif query.stage in ("failed", "over") or traces.exited_at:
            cause = verdict(step, "", traces.output or "")
            if cause and cause.reason == "Cancelled":
                cause = None if record.ending else query.ending or cause
            elif not cause and cut_short:  # The end of a pool is no verdict on a step that had finished by itself.
                cause = query.ending
            self._leave(entry, Job("ended", step, "", record.job.node, cause))
        elif step != record.job.id:
            if query.stage == "unseen":
                del self._stages[entry.key]
            self._ledger.update(entry, replace(record, job=replace(record.job, id=step)))
            self._slurm_alarm.ring()

    def _leave(self, entry: Entry, job: Job) -> None:
        for table in (self._children, self._stages, self._terminated):
            table.pop(entry.key, None)
        if pool := self._pools.get(entry.record.pool):
            pool.active_at = now()
        self._ledger.update(entry, replace(entry.record, job=job))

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

    async def _poll(self, orphans: list[Entry]) -> None:
        began = now()
        self._polling.begin(began)
        attended = set((await in_thread(script_runners, self._folder)).values())
        orphans = [entry for entry in orphans if entry.key not in attended]
        ids = {entry.key: entry.record.job.id for entry in orphans}
        live = await self._slurm.steps() if orphans else None
        self._polling.end(now(), len(live or ()), idle=False)
        for entry in orphans:
            if live is None or not entry.record.alive or entry.forgotten or entry.key in self._stages:
                continue
            if step := ids[entry.key]:
                if live.isdisjoint((step, f"*.{step.partition('.')[2]}")):
                    self._stages[entry.key] = "over"
            elif not entry.record.job.id and began > entry.submitted + _SHOWS_WITHIN:
                self._stages[entry.key] = "unseen"
        self.wake()


def _read_step(query: _Query) -> tuple[Traces, bool]:
    """The step's files, and whether the end of its pool has cut it short."""
    folder = query.folder
    ended = query.stage in ("failed", "over") or (query.stage != "attended" and bool(modified_at(folder.exit)))
    traces = read_traces(folder, ended=ended)
    if not ended or not query.ending:
        return traces, False
    try:
        report = read_record(folder.report, Report)
    except BadRecordError:
        return traces, True
    if not report or not report.finished:
        return traces, not traces.exited_at
    return traces, report.doubtful or bool(report.failure and report.failure.reason == TERMINATED)


def _srun(request: JobRequest, allocation: Allocation, booking: Booking) -> list[str]:
    gpus = next(len(node.gpus) for node in allocation.nodes if node.node == booking.node)
    return overlapping_step(allocation.job_id, request.name, booking.node, gpus if booking.gpus else 0)


def overlapping_step(job_id: str, name: str, node: str, gpus: int = 0) -> list[str]:
    """Slurm counts whole CPUs only, so steps overlap on all of them, and hpk keeps the count."""
    return [
        *("srun", f"--jobid={job_id}", f"--job-name={name}", f"--nodelist={node}"),
        *("--nodes=1", "--ntasks=1", "--overlap", "--mem=0", f"--gres=gpu:{gpus}" if gpus else "--gres=none"),
        *("--cpu-bind=none", "--mpi=none", "--input=none", "--chdir=/", "--quiet"),
    ]


def _variables(request: JobRequest, allocation: Allocation, bookings: tuple[Booking, ...]) -> JobVariables:
    """What the agent and templates/step.sh read."""
    warning_at, tasks = round(allocation.warning_at(request.grace) or 0), request.resources.tasks
    variables = JobVariables(warning_at=warning_at, step_gpus=" ".join(map(str, bookings[0].gpus)))
    if tasks == 1:
        return variables
    nodes = ",".join(booking.node for booking in bookings)
    return replace(variables, step_ranks=tasks, step_nodes=nodes, step_node_count=len(bookings))
