"""Has the pods that are booked in pools started, follows each to its end, and stops those that are cancelled."""

import asyncio
import errno
import logging
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import replace

from hpk.backends.disk import Reader
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pools.census import Census
from hpk.backends.pools.launch import write_launch
from hpk.backends.pools.pool import Pool
from hpk.backends.pools.runners import Links, Runners, start_runners
from hpk.backends.record import Traces, modified_at, read_traces
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.report import TERMINATED, Report
from hpk.model.runner import Ending, Order
from hpk.slurm import srun
from hpk.slurm.client import Slurm
from hpk.slurm.verdicts import verdict
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, PodFolder, PoolFolder

log = logging.getLogger(__name__)
_KILL_WAIT = 30.0
_SHORT = 0.5
_SLURM_PAUSE, _NODE_PAUSE = 20.0, 3.0  # how long a pool takes no pods after trouble that will pass


@frozen
class _Query:
    """All that is known of a launch before its files are read."""

    folder: PodFolder
    submitted: float
    ending: Ending | None  # what its runner has said of its end
    over: bool  # None of its processes can still run.
    unseen: str  # why it seems never to have been started, if so
    watched: bool  # Nobody may be there to tell of its end.
    pool_ending: Cause | None


class Follower:
    """A pod's end is normally told by its runner, and costs no call to Slurm."""

    def __init__(
        self,
        folder: ClusterFolder,
        info: ClusterInfo,
        slurm: Slurm,
        ledger: Ledger,
        pools: Mapping[str, Pool],
        links: Links,
        poll_pool: Callable[[str], None],
    ) -> None:
        self._folder, self._info, self._slurm, self._ledger, self._pools = folder, info, slurm, ledger, pools
        self.runners = Runners(folder, ledger.writer, links, self.wake, poll_pool)
        self._census = Census(folder, info.settings.slurm, slurm, pools)
        self._terminated: dict[str, float] = {}
        self._have_runners: set[str] = set()
        self._files_alarm, self._slurm_alarm = Alarm(), Alarm()
        self._files = Reader(_read_launch, self.wake)

    async def run(self) -> None:
        live = self._ledger.live_steps
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_files())
            tasks.create_task(self.runners.run())
            while True:
                await self._cancel([entry for entry in live.values() if entry.record.ending])
                unattended = [each for each in live.values() if not each.record.ticket and not self._query(each).over]
                if unattended and now() >= self._census.polling.due:
                    await self._census.take(unattended)
                    self.wake()
                self._have_runners &= self._pools.keys()
                self.runners.keep_to(lambda key: key in self._pools and not self._pools[key].over)
                await self._slurm_alarm.wait(now() + (2 if live else 10))

    def wake(self) -> None:
        self._files_alarm.ring()

    def poll_soon(self, entry: Entry) -> None:
        if not entry.record.ticket:
            self._census.polling.hurry(now())
        if entry.record.ending or not entry.record.ticket:
            self._slurm_alarm.ring()
        if _lacks_id(entry) or not entry.record.ticket:
            self.wake()

    async def launch(self, entry: Entry, request: JobRequest, pool: Pool) -> None:
        """Start the pod of an entry that has begun with its bookings."""
        allocation, job = pool.allocation, Job("running", "", "RUNNING", entry.record.bookings[0].node)
        assert allocation
        ticket, forked = os.urandom(4).hex(), self._info.settings.pools.launch == "fork"
        running = replace(entry.record, job=job, ticket=ticket, forked=forked)

        def write() -> Order:
            if pool.key not in self._have_runners:
                start_runners(PoolFolder(self._folder, pool.key), self._info, allocation, self._slurm.cluster_flags)
                self._have_runners.add(pool.key)
            return write_launch(entry.folder, self._info, request, running, allocation)

        order = None
        try:
            order = await self._ledger.stage(entry, running, write)
        except OSError as error:
            record = self._ledger.postpone(entry, error)
        except HpkError as error:
            cause = Cause("InvalidTemplate", str(error))
            refused = replace(entry.record, job=Job("refused", cause=cause))
            record = self._ledger.postpone(entry, cause) if entry.record.persist else refused
        else:
            order = order if pool.open and not entry.forgotten else None
            record = replace(entry.record, job=job, ticket=ticket, forked=forked) if order else entry.record
        self._ledger.finish(entry, record)
        if order:
            self.runners.order(entry, order)

    def _query(self, entry: Entry) -> _Query:
        record, pool, pool_ending = entry.record, self._pools.get(entry.record.pool), None
        if pool and not pool.open:
            pool_ending = pool.job.cause or Cause("Cancelled", f"pool {pool.name} was stopped")
        found, ending = self._census.found.get(entry.key), None
        unseen = "its step has not shown itself" if found == "unseen" else ""
        if record.ticket:
            self.runners.adopt(entry)
            ending, unseen = self.runners.ending(entry), "" if record.job.suspended else self.runners.silence(entry)
        over = bool(ending or found == "over" or (pool and pool.over))
        # Where hpk follows the pool's own job, a runner that has hung up leaves the verdict to that job's end.
        has_witness = record.ticket and not unseen and ((pool and pool.job.id) or self.runners.is_linked(entry))
        watched = bool(record.ending or not has_witness)
        return _Query(entry.folder, entry.submitted, ending, over, unseen, watched, pool_ending)

    async def _follow_files(self) -> None:
        live = self._ledger.live_steps
        while True:
            asked = ((entry, self._query(entry)) for entry in live.values())
            queries = {entry.key: query for entry, query in asked if query.over or query.watched or _lacks_id(entry)}
            for key in [key for key, query in queries.items() if _needs_no_files(live[key], query)]:
                self._follow(live[key], queries.pop(key), Traces(), cut_short=False)
            for key, (traces, cut_short) in (await self._files.read(queries)).items():
                if key in live and self._query(live[key]) == queries[key]:
                    self._follow(live[key], queries[key], traces, cut_short=cut_short)
            await self._files_alarm.wait(now() + (2 if live else 10))

    def _follow(self, entry: Entry, query: _Query, traces: Traces, *, cut_short: bool) -> None:
        record, pool = entry.record, self._pools.get(entry.record.pool)
        step = record.job.id or traces.holder or (query.ending.holder if query.ending else "")
        if step and pool and not record.job.id:
            pool.refusals = 0
        if not step and self._never_began(entry, query, traces):
            # It goes back into the line. If that is wrong, the lock stops the second launch.
            self._ledger.writer.write_soon(entry.key, lambda: _forget_launch(query.folder))
            self._leave(entry, Job("held"))
        elif query.over or traces.exited_at:
            cause = verdict(step, "", traces.output or "")
            if cause and cause.reason == "Cancelled":
                cause = None if record.ending else query.pool_ending or cause
            elif not cause and cut_short:  # The end of a pool is no verdict on a pod that had finished by itself.
                cause = query.pool_ending
            self._leave(entry, Job("ended", step, "", record.job.node, cause))
        elif step != record.job.id:
            self._census.found.pop(entry.key, None)
            self._ledger.update(entry, replace(record, job=replace(record.job, id=step)))
            if record.ending:
                self._slurm_alarm.ring()

    def _never_began(self, entry: Entry, query: _Query, traces: Traces) -> bool:
        """Whether a launch without an agent has come to nothing through no fault of the pod's own script.

        If so, the pool pauses. Trouble that is not known to pass counts toward giving the pool up.
        """
        ending, pool = query.ending, self._pools.get(entry.record.pool)
        exited, output = bool(traces.exited_at or (ending and ending.exited)), ending.output if ending else ""
        if entry.record.ending or not ending:
            pause = None if entry.record.ticket else 0
            return not exited and (query.over or self._pause(entry, pool, query.unseen, pause))
        if os.strerror(errno.EAGAIN) in output:
            return self._pause(entry, pool, "the user may start no more processes on its node for now", _NODE_PAUSE)
        if exited:
            return False
        if ending.setback:
            return self._pause(entry, pool, ending.setback, _NODE_PAUSE)
        if trouble := srun.slurms_refusal(output):
            return self._pause(entry, pool, trouble, _SLURM_PAUSE)
        if query.pool_ending or not output.strip():
            return self._pause(entry, pool, "its process ended without a word", None)
        return self._pause(entry, pool, srun.sites_refusal(output), None)

    def _pause(self, entry: Entry, pool: Pool | None, trouble: str, seconds: float | None) -> bool:
        """False if there is no trouble. Without `seconds`, it counts as a refusal."""
        if trouble and pool and pool.open:
            log.warning("%s has not begun in %s: %s", entry.key, pool.name, trouble)
            pool.trouble = trouble
            if seconds is not None:
                pool.paused_until = max(pool.paused_until, now() + seconds)
            elif pool.paused_until < now():  # Launches that began together count once.
                pool.refusals += 1
                pool.paused_until = now() + (_SLURM_PAUSE if pool.refusal else 2)
        return bool(trouble)

    def _leave(self, entry: Entry, job: Job) -> None:
        self._terminated.pop(entry.key, None)
        self._census.found.pop(entry.key, None)
        if entry.record.ticket:
            self.runners.withdraw(entry)
        if pool := self._pools.get(entry.record.pool):
            pool.active_at = now()
        self._ledger.update(entry, replace(entry.record, job=job))

    async def _cancel(self, entries: list[Entry]) -> None:
        """Plain scancel kills a step outright, and would leave its scratch folder behind. So SIGTERM comes first."""
        gentle: list[str] = []
        hard: list[str] = []
        for entry in entries:
            record, since = entry.record, self._terminated.get(entry.key)
            if since is not None and now() < since + _KILL_WAIT:
                continue
            if record.job.id and not record.forked:
                (gentle if since is None else hard).append(record.job.id)
            elif record.forked or (record.ticket and now() > entry.submitted + 5):  # That srun has made no step.
                self.runners.signal(entry, signal.SIGTERM if since is None else signal.SIGKILL)
            else:
                continue
            self._terminated[entry.key] = now()
        await self._slurm.cancel(gentle, "--signal=TERM")
        await self._slurm.cancel(hard)


def _lacks_id(entry: Entry) -> bool:
    """A short pod's id comes with its end, which saves a reading and a writing."""
    return not entry.record.job.id and now() > entry.submitted + _SHORT


def _needs_no_files(entry: Entry, query: _Query) -> bool:
    """Slurm leaves no verdict in the output of a forked pod."""
    return bool(entry.record.forked and query.ending and query.ending.holder and not query.pool_ending)


def _read_launch(query: _Query) -> tuple[Traces, bool]:
    """The launch's files, and whether the end of its pool has cut it short."""
    folder = query.folder
    ended = query.over or (query.watched and bool(modified_at(folder.exit)))
    traces = read_traces(folder, ended=ended)
    return traces, ended and query.pool_ending is not None and _was_cut_short(folder, traces)


def _was_cut_short(folder: PodFolder, traces: Traces) -> bool:
    try:
        report = read_record(folder.report, Report)
    except BadRecordError:
        return True
    if not report or not report.finished:
        return not traces.exited_at
    return report.doubtful or bool(report.failure and report.failure.reason == TERMINATED)


def _forget_launch(folder: PodFolder) -> None:
    folder.output.unlink(missing_ok=True)
    folder.exit.unlink(missing_ok=True)
