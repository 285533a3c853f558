"""Keeps the journal of what each pod costs and uses, which outlasts the pod (see hpk.core.usage)."""

import asyncio
import logging
import math
import re
import time
from dataclasses import dataclass, replace

from hpk.backends.jobs.usage import read_usage
from hpk.base.records import Json
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.base.times import seconds_of
from hpk.core.podspec import resources
from hpk.core.request.time_limits import controller_of
from hpk.core.usage.journal import DAY, Line, Stay, Total
from hpk.core.usage.summary import SEEN_EVERY
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.model.job import Holding
from hpk.model.messages import Message, UsageMessage, UsageWanted
from hpk.model.report import Report
from hpk.state.journal import JournalWriter

log = logging.getLogger(__name__)

SAMPLE_EVERY = 60
GATHER = 0.5  # seconds for which entries wait for others, so that a burst of pods costs few writes
MOST_UNWRITTEN = 50_000


@dataclass(slots=True)
class _Running:
    known: KnownPod
    stay: Stay  # as it was last entered
    cpu_seconds: float | None = None  # at the last sample
    peak_memory: int = 0


class Accounts:
    def __init__(self, deps: Dependencies) -> None:
        self._deps, self._writer = deps, JournalWriter(deps.folder)
        self._running: dict[str, _Running] = {}  # by UID
        self._closed: dict[str, object] = {}  # for each pod, what told its last stay from the next
        self._unwritten: dict[object, Line] = {}
        self._total = Total(0, -1, -1)
        self._alarm = Alarm()
        deps.on_progress = self._note
        deps.links.subscribe(self._on_message)

    async def run(self) -> None:
        sample_at = now()
        while True:
            if now() >= sample_at:
                sample_at = now() + SAMPLE_EVERY
                await self._sample()
            await asyncio.sleep(GATHER)
            await self.flush()
            await self._alarm.wait(sample_at)

    async def flush(self) -> None:
        lines, self._unwritten = self._unwritten, {}
        try:
            if lines:
                await in_thread(self._writer.append, lines.values(), {each.stay.key for each in self._running.values()})
        except OSError as error:
            log.warning("cannot write the usage journal: %s", error)
            self._unwritten = dict(list((lines | self._unwritten).items())[-MOST_UNWRITTEN:])

    def _note(self, known: KnownPod) -> None:
        uid, report, job = known.pod["metadata"]["uid"], known.report, known.job
        ended = job is not None and job.phase == "ended"
        identity = report.started_at if report else job.id if job and ended else None
        if not identity or self._closed.get(uid) == identity:
            return
        # A pod that moves leaves its job without waiting for Slurm to say that it has ended.
        over, running = ended or job is None or known.moves, self._running.get(uid)
        if running and running.stay.started != identity:  # The end of its last job was not seen.
            self._enter(replace(self._running.pop(uid).stay, over=True))
            running = None
        if running and not over:
            # Until a poll has seen the job run, what it holds is a guess from the pod's requests.
            holding = self._deps.backend.holding(known.key)
            if holding and (holding.cpus, holding.gpus) != (running.stay.cpus, running.stay.gpus):
                self._enter_again(running)
            return
        if stay := self._stay(known, running, over=over):
            self._enter(stay)
        if over:
            self._running.pop(uid, None)
            self._closed[uid] = identity
        elif stay:
            self._running[uid] = _Running(known, stay)

    def _stay(self, known: KnownPod, running: _Running | None, *, over: bool) -> Stay | None:
        """None for a job that never ran."""
        about, spec, report, job = known.pod["metadata"], known.pod["spec"], known.report, known.job
        cpu_request, present = resources.millicores(spec) / 1000, time.time()
        holding = self._deps.backend.holding(known.key)
        if not (report or (holding and holding.elapsed)):
            return None
        if not holding and running:
            holding = Holding(running.stay.cpus, running.stay.gpus, running.stay.pool)
        holding = holding or Holding(max(math.ceil(cpu_request), 1), sum(resources.gpus(spec).values()))
        started = report.started_at if report else present - (holding.elapsed or 0)
        until = present
        if over and report and report.stuck and known.plan:
            # It has held its job after its last run, but no longer than this, however late the kubelet hears of it.
            until = min(max(_last_end(report), started) + known.plan.release_after, present)
        elif over and report and report.finished:
            until = _last_end(report) or present
        elif over and holding.elapsed:
            until = min(started + holding.elapsed, present)
        # The agent sees nothing of what ranks use.
        cpu_seconds, peak_memory = (None, 0) if known.has_ranks else _use(report, running, over=over)
        return Stay(
            *(about["uid"], about["namespace"], about["name"], workload_of(known.pod)),
            *(seconds_of(about["creationTimestamp"]), started, round(max(until, started), 3), over),
            cpus=holding.cpus,
            gpus=holding.gpus,
            job=report.job_id if report else job.id if job else "",
            pool=holding.pool,
            result=_result(known) if over else "",
            cpu_request=cpu_request,
            memory_request=resources.memory(spec, 0) - resources.AGENT_MEMORY,
            cpu_seconds=cpu_seconds,
            peak_memory=peak_memory,
        )

    def _enter(self, stay: Stay) -> None:
        self._unwritten[stay.key] = Line(stay=stay)
        self._alarm.ring()

    async def _sample(self) -> None:
        self._closed = {uid: identity for uid, identity in self._closed.items() if uid in self._deps.known}
        for uid, running in list(self._running.items()):
            if uid not in self._deps.known:
                self._enter(replace(self._running.pop(uid).stay, over=True))
            elif not self._deps.links.send(uid, UsageWanted()):
                self._renew(running)
        usage = await in_thread(read_usage, self._deps.folder)
        if (usage.core_seconds, usage.gpu_seconds) != (self._total.core_seconds, self._total.gpu_seconds):
            self._total = Total(time.time(), usage.core_seconds, usage.gpu_seconds)
            self._unwritten[self._total.at] = Line(total=self._total)

    def _on_message(self, uid: str, message: Message) -> None:
        if isinstance(message, UsageMessage) and (running := self._running.get(uid)):
            report, figures = running.known.report, message.containers.values()
            earlier = sum(each.cpu_seconds for each in report.containers) if report else 0
            running.cpu_seconds = max(running.cpu_seconds or 0, earlier + sum(each[0] for each in figures))
            running.peak_memory = max(running.peak_memory, sum(each[1] for each in figures))
            self._renew(running)

    def _renew(self, running: _Running) -> None:
        """A young pod is entered at each sample, since its figures change most."""
        old = running.stay
        if time.time() - old.until >= min(old.until - old.started, SEEN_EVERY - SAMPLE_EVERY / 2):
            self._enter_again(running)

    def _enter_again(self, running: _Running) -> None:
        running.stay = self._stay(running.known, running, over=False) or running.stay
        self._enter(running.stay)


def workload_of(pod: Json) -> str:
    """The object that a user would name. Controllers' own objects are told by their names, which saves reading them."""
    about, owner = pod["metadata"], controller_of(pod)
    if not owner:
        return f"Pod/{about['name']}"
    stem, _, suffix = owner["name"].rpartition("-")
    if owner["kind"] == "ReplicaSet" and suffix == about.get("labels", {}).get("pod-template-hash"):
        return f"Deployment/{stem}"
    # A CronJob names each Job after the minute for which it was scheduled.
    scheduled = 60 * int(suffix) if owner["kind"] == "Job" and re.fullmatch(r"\d{8}", suffix) else 0
    if abs(seconds_of(about["creationTimestamp"]) - scheduled) < 30 * DAY:
        return f"CronJob/{stem}"
    return f"{owner['kind']}/{owner['name']}"


def _last_end(report: Report) -> float:
    return max((each.run.finished_at or 0 for each in report.containers if each.run), default=0)


def _use(report: Report | None, running: _Running | None, *, over: bool) -> tuple[float | None, int]:
    """Samples miss the end of a run, and the kernel's figures at its end miss processes that were not waited for."""
    seconds, peak = (running.cpu_seconds, running.peak_memory) if running else (None, 0)
    if report and over and (counted := sum(each.cpu_seconds for each in report.containers)):
        seconds = max(seconds or 0, counted)
    largest = max((each.peak_memory for each in report.containers), default=0) if report else 0
    return seconds and round(seconds, 3), max(peak, largest)


def _result(known: KnownPod) -> str:
    report, job = known.report, known.job
    runs = [each.run for each in report.containers if each.run] if report else []
    if cause := (job and job.cause) or (report and report.failure):
        return cause.reason
    if "deletionTimestamp" in known.pod["metadata"] and all(run.stopped for run in runs[-1:]):
        return "Deleted"
    if not (report and report.finished):
        return "Failed"
    main = [known.container(each["name"]).run for each in known.pod["spec"]["containers"]]
    return "Succeeded" if all(run and run.exit_code == 0 for run in main) else "Failed"
