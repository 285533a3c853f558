"""Submits the jobs that wait in the line, within the cluster's limits, and acts on Slurm's replies."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from hpk.backends.disk import PATIENCE
from hpk.backends.health import steered
from hpk.backends.jobs.follow import REFUSED
from hpk.backends.jobs.queue import JobQueue
from hpk.backends.jobs.throttle import Scope, Throttle
from hpk.backends.jobs.watcher import Watcher
from hpk.backends.ledger import Entry, Ledger
from hpk.backends.line import JobKind, WaitingLine
from hpk.backends.record import JobRecord
from hpk.backends.script import write_job
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, now
from hpk.config.cluster import ClusterInfo
from hpk.core.request import sizes
from hpk.core.request.job import JobRequest, timed_flags
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.site import Site
from hpk.slurm.replies import Reply, Row, Unreachable
from hpk.slurm.site import this_machine
from hpk.slurm.verdicts import with_advice

log = logging.getLogger(__name__)

_FULL, _AWAY = "SubmitLimit", "SlurmUnreachable"
_SITE_AGE = 3600.0


class Submitter:
    def __init__(
        self,
        info: ClusterInfo,
        queue: JobQueue,
        ledger: Ledger,
        line: WaitingLine,
        watcher: Watcher,
        avoided: Callable[[], frozenset[str]],
    ) -> None:
        self._avoided = avoided
        self.site: Site = this_machine()
        self._info, self._queue, self._ledger, self._line, self._watcher = info, queue, ledger, line, watcher
        self._throttle, self._alarm = Throttle(line, info.settings.slurm.submits_per_minute), Alarm()
        self._knows_site, self._ask_site_at = False, -math.inf
        self._under_way = 0
        self._users_jobs: int | None = 0  # how many were alive at the last poll; None if that failed

    async def start(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                await self._learn_site()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._submit_all(tasks))
            while True:
                await asyncio.sleep(_SITE_AGE if self._knows_site else 60)
                # While the site is unknown and jobs wait, `_submit_all` asks.
                if self._users_jobs is not None and (self._knows_site or not self._line.jobs):
                    await self._learn_site()

    def wake(self) -> None:
        self._alarm.ring()

    def polled(self, rows: Sequence[Row] | Unreachable) -> None:
        """Try again early when Slurm is back, or when one of the user's jobs has made room."""
        before = self._users_jobs
        self._users_jobs = None if isinstance(rows, Unreachable) else sum(not row.over for row in rows)
        if self._users_jobs is not None and (before is None or self._users_jobs < before):
            self._throttle.reopen(_AWAY if before is None else _FULL)
        self.wake()

    async def _learn_site(self) -> None:
        if site := await self._queue.site():
            self.site, self._knows_site = site, True

    async def _submit_all(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            if cause := self._limit_reached():
                self._throttle.hold(cause)
                await self._alarm.wait()
            elif isinstance(turn := self._throttle.next(now()), float):
                await self._alarm.wait(turn)
            else:
                if not self._knows_site and self._users_jobs is not None and now() >= self._ask_site_at:
                    self._ask_site_at = now() + 60
                    await self._learn_site()
                if (entry := turn.first()) and entry.request:
                    self._under_way += 1
                    share = sizes.share_of(entry.request.flags, *sizes.shape(entry.request.flags))
                    self._ledger.begin(entry, replace(entry.record, node_gpus=share.gpus))
                    # Each reply may close a gate, so the next job waits for it, but not for a folder that hangs.
                    await asyncio.wait(
                        [tasks.create_task(self._submit(entry, entry.request, turn.kind))], timeout=PATIENCE
                    )
                    await self._queue.ready()

    def _limit_reached(self) -> Cause | None:
        settings = self._info.settings.slurm
        if (settings.core_hours or settings.gpu_hours) and not self._watcher.usage:
            return Cause("StateFolderError", "cannot read how many core-hours the cluster has used")
        if cause := self._watcher.exhausted():
            return cause
        if len(self._ledger.live_jobs) + self._under_way < settings.max_jobs:
            return None
        return Cause("JobCap", f"waiting for one of the cluster's jobs to end: slurm.max_jobs is {settings.max_jobs}")

    async def _submit(self, entry: Entry, request: JobRequest, kind: JobKind) -> None:
        in_doubt = replace(entry.record, job=Job("queued"))
        try:
            if cause := self._watcher.exhausted(gpus=entry.record.node_gpus > 0):
                record = self._hold(entry, kind, "request", cause)
            elif await self._ledger.stage(
                entry, in_doubt, lambda: write_job(entry.folder, self._info, request, in_doubt)
            ):
                record = await self._send(entry, request, kind)
            else:
                record = entry.record
        except OSError as error:
            record = self._ledger.postpone(entry, error)
        except HpkError as error:
            record = self._refuse(entry, kind, Cause("InvalidTemplate", str(error)))
        if record.alive and (record.job.id or self._users_jobs is not None):  # While Slurm is away, polls stay slow.
            self._watcher.hurry(1.0)
        self._under_way -= 1
        self._ledger.finish(entry, record)
        self.wake()

    async def _send(self, entry: Entry, request: JobRequest, kind: JobKind) -> JobRecord:
        plain = timed_flags(request, self.site)
        avoided = frozenset() if entry.needs_all_nodes else self._avoided()
        flags = steered(plain, avoided, self.site, request.resources.nodes if request.resources.nodes_are_fixed else 1)
        reply = await self._queue.submit(entry.folder, request.name, flags)
        if flags != plain and reply.kind == "refused":  # It keeps its place, and tries again without the exclusion.
            entry.needs_all_nodes = True
            return entry.record
        return replace(self._answered(entry, kind, reply), steered=flags != plain)

    def _answered(self, entry: Entry, kind: JobKind, reply: Reply) -> JobRecord:
        if reply.kind == "accepted":
            log.info("submitted job %s for %s", reply.text, entry.key)
            self._throttle.accepted(kind)
            return replace(entry.record, job=Job("queued", reply.text, "PENDING"))
        if reply.kind == "refused":
            return self._refuse(entry, kind, Cause(REFUSED, f"Slurm refused the job: {with_advice(reply.text)}"))
        if reply.kind == "doubt":
            record = self._hold(entry, kind, "all", Cause(_AWAY, f"Slurm did not answer: {reply.text}"))
            return replace(record, job=replace(record.job, phase="queued"))
        cause = Cause(_FULL, f"waiting for room in Slurm's queue: {with_advice(reply.text)}")
        return self._hold(entry, kind, "limit", cause)

    def _refuse(self, entry: Entry, kind: JobKind, cause: Cause) -> JobRecord:
        # A request that was made before Slurm had told its partitions is about to be made again.
        premature = entry.request and entry.request.unrouted and self._knows_site
        if entry.record.persist or entry.outdated or premature:
            return self._hold(entry, kind, "request", cause)
        return replace(entry.record, job=Job("refused", cause=cause))

    def _hold(self, entry: Entry, kind: JobKind, scope: Scope, cause: Cause) -> JobRecord:
        self._throttle.block(kind, scope, cause, now())
        return replace(entry.record, job=Job("held", cause=cause))
