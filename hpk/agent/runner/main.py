"""The runner's process: takes orders, keeps a `Launch` for each pod, reports, and judges whether the pool is idle."""

import asyncio
import contextlib
import dataclasses
import math
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from hpk.agent.runner.launch import Forkers, Launch
from hpk.agent.runner.processes import find_pods, last_arguments, until_ended
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, TaskSet, now
from hpk.base.threads import in_thread
from hpk.link.channel import Channel
from hpk.link.client import LinkClient
from hpk.model.messages import Connected, Disconnected, Message, OrdersMessage, RunnerMessage
from hpk.model.runner import FORKED, Ending, Order, Orders, RunnerReport, link_name
from hpk.state.files import read_record, read_tail, write_record
from hpk.state.layout import ClusterFolder, RunnerFolder

# templates/runners.sh starts another runner after any exit status but these.
DONE, POOL_IDLE = 0, 70
POLL_UNLINKED, POLL_LINKED = 0.5, 2


def main() -> NoReturn:
    """Takes the state folder, the seconds for which the pool may be idle, a role, and the runner's own folder.

    The role is `first` or `other`, or `last` when the job is ending. A signal ends only the runner itself.
    """
    cluster, patience, role, root = sys.argv[1:]
    folder = RunnerFolder(ClusterFolder(Path(cluster)), Path(root).parent.parent.name, Path(root).name)
    job_id, loop = os.environ["SLURM_JOB_ID"], asyncio.new_event_loop()
    # A signal that is ignored would stay so in the pods' scripts, which could then not pass it on.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if role == "last":
        loop.run_until_complete(_see_pods_out(folder.cluster, job_id))
        os._exit(DONE)
    # This node has a runner already if the script or the srun above that one was lost.
    for pid in [pid for pid, last in last_arguments() if last == root and pid != os.getpid() and _is_runner(pid)]:
        loop.run_until_complete(until_ended(pid))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each pod
    os._exit(loop.run_until_complete(Runner(folder, job_id, float(patience) or math.inf, first=role == "first").run()))


async def _see_pods_out(cluster: ClusterFolder, job_id: str) -> None:
    """Slurm signals each step itself, but of the runner's own step perhaps only the first process."""
    forked = [pid for pid, holder in _pods_at_work(cluster, job_id).values() if FORKED in holder]
    for pid in forked:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    for pid in forked:
        await until_ended(pid)


def _pods_at_work(cluster: ClusterFolder, job_id: str) -> dict[str, tuple[int, str]]:
    """The process and the id of each pod of this job on the node, by its key."""
    found = {key: (pid, read_tail(cluster.pod(key).lock) or "") for key, pid in find_pods(cluster).items()}
    return {key: (pid, holder) for key, (pid, holder) in found.items() if holder.startswith(f"{job_id}.")}


def _is_runner(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return __name__.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


class Runner:
    def __init__(self, folder: RunnerFolder, job_id: str, patience: float, *, first: bool) -> None:
        """The `first` runner ends the pool once all have been idle for `patience`."""
        self._folder, self._job_id, self._patience, self._first = folder, job_id, patience, first
        self._link = LinkClient(folder.cluster, link_name(folder.pool.uid, folder.node), self._receive, _no_streams)
        self._forkers, self._tasks, self._alarm = Forkers(folder), TaskSet(), Alarm()
        self._launches: dict[str, Launch] = {}  # by the pod's key
        self._orders: dict[str, Order] = {}  # by the pod's key
        self._endings: dict[str, Ending] = {}  # by ticket
        self._revision = 0
        self._report, self._stored = RunnerReport(0), RunnerReport(0)
        self._linked = False
        self._busy_at = self._used_at = 0.0
        self._used: str | None = None

    async def run(self) -> int:
        self._busy_at = self._used_at = now()
        for key, (pid, holder) in _pods_at_work(self._folder.cluster, self._job_id).items():
            self._begin(Launch(self._folder.cluster.pod(key), self._forkers, step=FORKED not in holder, pid=pid), None)
        with contextlib.suppress(OSError, HpkError):
            # The file may be far older than what an earlier runner has heard over the link, so it starts nothing.
            if self._folder.report.exists() and (old := read_record(self._folder.orders, Orders)):
                self._take(Orders(old.revision, tuple(dataclasses.replace(each, command=()) for each in old.orders)))
        self._tasks.spawn(self._link.run())
        while (status := await self._tend()) is None:
            await self._alarm.wait(now() + (POLL_LINKED if self._linked else POLL_UNLINKED))
        await self._forkers.close()
        return status

    async def _tend(self) -> int | None:
        """Returns the exit status once the runner's work is over."""
        try:
            if not self._linked:
                # The folder is being removed. On NFS it would itself stay for as long as this file is open.
                if not self._launches and not await in_thread(self._folder.output.exists):
                    return DONE
                if orders := await in_thread(read_record, self._folder.orders, Orders):
                    self._take(orders)
            report = self._publish()
            if report != self._stored and (not self._linked or report.idle != self._stored.idle):
                await in_thread(write_record, self._folder.report, report)
                self._stored = report
            if self._first and report.idle and await self._others_are_idle() and not self._launches:
                return POOL_IDLE
        except (OSError, HpkError) as error:
            print(f"hpk: the runner cannot use {self._folder.root}: {error}", file=sys.stderr)
            await asyncio.sleep(POLL_LINKED)
        return None

    async def _others_are_idle(self) -> bool:
        """The kubelet ends an idle pool itself. While it wants the pool, it keeps rewriting the file `used`."""

        def read() -> tuple[bool, str | None]:
            pool, nodes = self._folder.pool.uid, os.listdir(self._folder.root.parent)
            paths = (RunnerFolder(self._folder.cluster, pool, node).report for node in nodes)
            idle = all(report.idle for path in paths if (report := read_record(path, RunnerReport)))
            return idle, read_tail(self._folder.pool.used)

        idle, used = await in_thread(read)
        if used != self._used:
            self._used, self._used_at = used, now()
        return idle and now() > self._used_at + self._patience

    def _receive(self, message: Message) -> None:
        if isinstance(message, OrdersMessage):
            self._take(message.orders)
        elif isinstance(message, Connected | Disconnected):
            self._linked = isinstance(message, Connected)
            self._link.send(RunnerMessage(self._publish()))
            self._alarm.ring()

    def _take(self, orders: Orders) -> None:
        """An order that has gone ends nothing: the kubelet may just be unable to read that pod's record."""
        if orders.revision <= self._revision:
            return
        self._revision, self._orders = orders.revision, {order.key: order for order in orders.orders}
        tickets = {order.ticket for order in orders.orders}
        self._endings = {ticket: ending for ticket, ending in self._endings.items() if ticket in tickets}
        for order in orders.orders:
            if launch := self._launches.get(order.key):
                launch.signal(order.signal)
            elif order.ticket not in self._endings:
                launch = Launch(self._folder.cluster.pod(order.key), self._forkers, step=order.step)
                launch.signal(order.signal)
                self._begin(launch, order)

    def _begin(self, launch: Launch, order: Order | None) -> None:
        async def follow() -> None:
            ending = await launch.run(order)
            del self._launches[key]
            if newest := self._orders.get(key):
                self._endings[newest.ticket] = dataclasses.replace(ending, ticket=newest.ticket)
            self._busy_at = now()
            self._publish()
            if not self._linked:
                self._alarm.ring()

        key = launch.folder.uid
        self._launches[key] = launch
        self._tasks.spawn(follow())

    def _publish(self) -> RunnerReport:
        taken = tuple(self._orders[key].ticket for key in self._launches if key in self._orders)
        idle = not self._launches and now() > self._busy_at + self._patience
        report = RunnerReport(self._report.sequence, taken, tuple(self._endings.values()), idle)
        if report != self._report or not report.sequence:
            self._report = dataclasses.replace(report, sequence=max(report.sequence + 1, time.time_ns() // 1000))
            self._link.send(RunnerMessage(self._report))
        return self._report


async def _no_streams(request: Message | None, channel: Channel) -> None:
    raise HpkError("a runner serves no streams")
