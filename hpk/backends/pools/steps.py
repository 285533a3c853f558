"""Books room in a pool for each pod that waits for one, starts it there as a named step, and follows the step."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from hpk.backends.disk import Reader
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import Lane, StepKind, WaitingLine
from hpk.backends.pacing import Polling
from hpk.backends.pools.pool import Pool, PoolSource
from hpk.backends.processes import script_runners, spawn, watch
from hpk.backends.record import Traces, launch_status, modified_at, read_traces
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
from hpk.slurm import srun
from hpk.slurm.allocation import Allocation, Booking, Need
from hpk.slurm.client import Slurm
from hpk.slurm.commands import clean_environment
from hpk.slurm.open import enclosing_client
from hpk.slurm.replies import Row
from hpk.slurm.verdicts import verdict
from hpk.state.files import read_record, write_atomically
from hpk.state.layout import ClusterFolder, PodFolder

log = logging.getLogger(__name__)
_STARTER = PACKAGE / "templates/step.sh"
_KILL_WAIT = 30.0
_SHOWS_WITHIN = 20.0  # seconds for a step to take the lock
_POLLS_AT_ONCE = 8

# What is known of a step before its files are read. It is running under this kubelet's srun, has no such srun, has
# no such srun and has not shown itself in time, has an srun that failed, or is certainly over. Or this kubelet has
# asked the pool's job to start it.
_Stage = Literal["attended", "relayed", "orphan", "unseen", "failed", "over"]


@frozen
class _Query:
    folder: PodFolder
    submitted: float
    stage: _Stage
    relayed: bool
    ending: Cause | None  # why its pool is ending, if it is


class Steps:
    """A step's end is normally seen at once, as the end of its srun, and costs no call to Slurm.

    A step goes on when its srun is killed, or belongs to an earlier kubelet. Such an orphan is followed through its
    files, and through a census of the processes on its pool's nodes. Slurm's list of steps is never asked for, since it
    is empty where the step manager is on. If a pool's own job has started a step, it says how that srun ended.
    """

    def __init__(
        self,
        folder: ClusterFolder,
        info: ClusterInfo,
        slurm: Slurm,
        ledger: Ledger,
        line: WaitingLine,
        source: PoolSource,
        avoided: Callable[[], frozenset[str]],
    ) -> None:
        self._avoided = avoided
        self._folder, self._info, self._slurm, self._ledger, self._pools = folder, info, slurm, ledger, source.pools
        self._line, self._source, self._line_alarm = line, source, Alarm()
        self._children: dict[str, int] = {}
        self._stages: dict[str, _Stage] = {}  # A step that is not listed here is an orphan.
        self._terminated: dict[str, float] = {}
        self._polling, self._files_alarm, self._slurm_alarm = Polling(slowest=120), Alarm(), Alarm()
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

    def pools_changed(self) -> None:
        """A step is suspended when its pool is."""
        for key, pool in self._pools.items():
            state = pool.job.state if pool.job.suspended else "RUNNING"
            for entry in list(self._ledger.booked.get(key, {}).values()):
                if entry.record.alive and entry.record.job.state != state and pool.job.phase == "running":
                    self._ledger.update(entry, replace(entry.record, job=replace(entry.record.job, state=state)))
        self.line_changed()
        self.wake()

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
            need, candidates = lane.kind.need, self._source.candidates(lane.kind)
            if candidates and (avoided := self._avoided()):
                careful = replace(need, avoid=(*need.avoid, *avoided))
                if sound := [pool for pool in candidates if pool.could_hold(careful)]:
                    need, candidates = careful, sound
                elif self._source.divert(lane):
                    return
            for pool in candidates:
                if pool.paused_until < now() and not pool.job.suspended and (bookings := self._place(need, pool)):
                    record = replace(entry.record, pool=pool.key, bookings=bookings, relayed=pool.relays)
                    self._ledger.begin(entry, record)
                    self._source.used(pool)
                    tasks.create_task(self._launch(entry, entry.request, pool))
                    break
            else:
                self._source.no_room(lane, candidates)
                return
            await asyncio.sleep(0)

    def _place(self, need: Need, pool: Pool) -> tuple[Booking, ...]:
        steps = self._ledger.booked.get(pool.key, {}).values()
        return pool.place(need, (booking for step in steps for booking in step.record.bookings))

    async def _launch(self, entry: Entry, request: JobRequest, pool: Pool) -> None:
        """Start the step of an entry that has begun with its bookings."""
        folder, allocation, bookings = entry.folder, pool.allocation, entry.record.bookings
        assert allocation
        running = replace(entry.record, job=Job("running", "", "RUNNING", bookings[0].node))
        gpus = next(len(node.gpus) for node in allocation.nodes if node.node == bookings[0].node)
        shape = srun.overlapping(request.name, gpus if bookings[0].gpus else 0, self._info.settings.slurm)
        words = [*srun.on_node(bookings[0].node), *shape, "bash", str(_STARTER), str(folder.script)]
        variables = _variables(request, allocation, bookings).environment()

        def start() -> subprocess.Popen[bytes] | bool:
            write_job(folder, self._info, request, running)
            if request.resources.tasks > 1:
                write_atomically(folder.hosts, "".join(f"{each.node}\n" * each.tasks for each in bookings).encode())
            if not pool.open:
                return False
            if running.relayed:
                return _relay(pool, folder, srun.relayed(["srun", *words], variables, folder))
            argv = ["srun", *self._slurm.cluster_flags, f"--jobid={allocation.job_id}", *words]
            return spawn(argv, folder, clean_environment() | variables)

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
            if child is True:
                self._stages[entry.key] = "relayed"
                self.wake()
            elif child:
                self._children[entry.key], self._stages[entry.key] = child.pid, "attended"
                watch(child, lambda code: self._exited(entry, child.pid, code))
            elif child is False and running.relayed:
                _count_refusal(pool)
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
        return _Query(entry.folder, entry.submitted, self._stage(entry), entry.record.relayed, ending)

    async def _follow_files(self) -> None:
        live = self._ledger.live_steps
        while True:
            watched = (entry for entry in live.values() if not entry.record.job.id or self._stage(entry) != "attended")
            queries = {entry.key: self._query(entry) for entry in watched}
            for key, (stage, traces, cut_short) in (await self._files.read(queries)).items():
                if key in live and self._query(live[key]) == queries[key]:
                    self._follow(live[key], replace(queries[key], stage=stage), traces, cut_short)
            await self._files_alarm.wait(now() + (2 if live else 10))

    def _follow(self, entry: Entry, query: _Query, traces: Traces, cut_short: bool) -> None:
        record, step = entry.record, entry.record.job.id or traces.holder
        refused = query.stage == "failed" and not step and self._was_refused(entry, traces)
        if refused or (query.stage == "unseen" and not step and not traces.exited_at):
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
            if pool := self._pools.get(record.pool):
                pool.refusals = 0
            self._ledger.update(entry, replace(record, job=replace(record.job, id=step)))
            self._slurm_alarm.ring()

    def _was_refused(self, entry: Entry, traces: Traces) -> bool:
        """Whether a failed srun made no step at all. If so, the pool pauses, or tries another way."""
        passing = srun.slurms_refusal(traces.output or "")
        trouble = passing or (not traces.exited_at and srun.sites_refusal(traces.output or ""))
        if not trouble:
            return False
        log.warning("no step for %s: %s", entry.key, trouble)
        self._ledger.writer.write_soon(entry.key, entry.folder.output.unlink)
        if pool := self._pools.get(entry.record.pool):
            pool.trouble = trouble
            if passing:
                pool.paused_until = now() + 20
            elif pool.mailbox and not entry.record.relayed:
                pool.relays = True
            else:
                _count_refusal(pool)
        return True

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
        by_job: dict[str, dict[str, Entry]] = {}
        for entry in (entry for entry in orphans if entry.key not in attended and self._is_orphan(entry)):
            if not (step := entry.record.job.id):
                if began > entry.submitted + _SHOWS_WITHIN:
                    self._stages[entry.key] = "unseen"
            elif not entry.record.relayed and not entry.record.job.suspended:
                by_job.setdefault(step.partition(".")[0], {})[step] = entry
        turns = asyncio.Semaphore(_POLLS_AT_ONCE)
        await asyncio.gather(*(self._count(job_id, steps, turns) for job_id, steps in by_job.items()))
        self._polling.end(now(), len(orphans), idle=False)
        self.wake()

    async def _count(self, job_id: str, steps: dict[str, Entry], turns: asyncio.Semaphore) -> None:
        """A step is over only if every node of its job has answered without it, or if the job itself is over."""
        held = next(
            (each for pool in self._pools.values() if (each := pool.allocation) and each.job_id == job_id), None
        )
        async with turns:
            if held:
                nodes = len(held.nodes)
                shape = [f"--nodes={nodes}", f"--ntasks={nodes}", *srun.everywhere(self._info.settings.slurm)]
                result = await self._slurm.call(["srun", f"--jobid={job_id}", *shape, "/bin/bash", "-c", srun.CENSUS])
                live = srun.read_census(result, nodes)
            else:
                row = await self._slurm.job(job_id)
                live = set() if isinstance(row, Row) and row.over else None
        for step, entry in steps.items():
            if live is not None and step not in live and self._is_orphan(entry):
                self._stages[entry.key] = "over"

    def _is_orphan(self, entry: Entry) -> bool:
        return entry.record.alive and not entry.forgotten and entry.key not in self._stages


def _count_refusal(pool: Pool) -> None:
    if pool.paused_until < now():  # Steps that began together count once.
        pool.refusals += 1
        pool.paused_until = now() + (20 if pool.refusal else 2)


def _relay(pool: Pool, folder: PodFolder, command: str) -> bool:
    """False if the pool's job takes no requests, as that of an earlier release. Blocks, and raises OSError."""
    if not pool.mailbox or not modified_at(pool.mailbox):
        return False
    folder.launched.unlink(missing_ok=True)
    write_atomically(pool.mailbox / folder.uid, command.encode(errors="surrogateescape"))
    return True


def _read_step(query: _Query) -> tuple[_Stage, Traces, bool]:
    """The step's stage and its files, and whether the end of its pool has cut it short."""
    folder, stage = query.folder, query.stage
    if query.relayed and (status := launch_status(folder)) is not None:
        stage = "failed" if status else "over"
    ended = stage in ("failed", "over") or (stage != "attended" and bool(modified_at(folder.exit)))
    traces = read_traces(folder, ended=ended)
    return stage, traces, ended and query.ending is not None and _was_cut_short(folder, traces)


def _was_cut_short(folder: PodFolder, traces: Traces) -> bool:
    try:
        report = read_record(folder.report, Report)
    except BadRecordError:
        return True
    if not report or not report.finished:
        return not traces.exited_at
    return report.doubtful or bool(report.failure and report.failure.reason == TERMINATED)


def overlapping_step(job_id: str, name: str, node: str) -> list[str]:
    """A step of the job that this process is in."""
    return [
        "srun",
        *enclosing_client().cluster_flags,
        f"--jobid={job_id}",
        *srun.on_node(node),
        *srun.overlapping(name),
    ]


def _variables(request: JobRequest, allocation: Allocation, bookings: tuple[Booking, ...]) -> JobVariables:
    """What the agent and templates/step.sh read."""
    warning_at, tasks = round(allocation.warning_at(request.grace) or 0), request.resources.tasks
    variables = JobVariables(warning_at=warning_at, step_gpus=" ".join(map(str, bookings[0].gpus)))
    if tasks == 1:
        return variables
    nodes = ",".join(booking.node for booking in bookings)
    return replace(variables, step_ranks=tasks, step_nodes=nodes, step_node_count=len(bookings))
