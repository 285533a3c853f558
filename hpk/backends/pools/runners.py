"""The kubelet's end of the runners: keeps each node's orders, gets them there, and takes in the runners' reports.

The orders follow from the ledger, so a restarted kubelet makes them again. They and the reports travel over the link,
and through the runner's folder while that is down.
"""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from hpk.backends.disk import Reader, Writer
from hpk.backends.ledger import Entry
from hpk.backends.pools.files import is_pool
from hpk.backends.script import write_runners
from hpk.base.records import BadRecordError
from hpk.base.tasks import Alarm, now
from hpk.config.cluster import ClusterInfo
from hpk.model.messages import Connected, Disconnected, Message, OrdersMessage, RunnerMessage
from hpk.model.runner import Ending, Order, Orders, RunnerReport, is_runner, link_name
from hpk.slurm import srun
from hpk.slurm.allocation import Allocation
from hpk.slurm.commands import clean_environment
from hpk.state.files import read_record, read_tail, write_record
from hpk.state.layout import ClusterFolder, PoolFolder, RunnerFolder

ANSWER_WAIT = 90.0  # for a runner to take an order. A new file can take a minute to show on another host.
_POLL = 0.5
_attaching = threading.Lock()


class Links(Protocol):
    def subscribe(self, listener: Callable[[str, Message], None]) -> None: ...

    def connected(self, uid: str) -> bool: ...

    def send(self, uid: str, message: Message) -> bool: ...


@dataclass
class _Node:
    folder: RunnerFolder
    orders: dict[str, Order] = field(default_factory=dict)  # by ticket
    unanswered: dict[str, float] = field(default_factory=dict)  # when each order that is not yet taken was given
    known: frozenset[str] = frozenset()  # the tickets in the newest report
    endings: dict[str, Ending] = field(default_factory=dict)
    sequence: int = 0  # of the newest report
    refusal: str = ""  # why Slurm or the site would not start the runner
    unsent: bool = False
    to_write: Orders | None = None  # Of the writes that wait their turn, only this one's is made.
    silent: bool = False  # It has left an order unanswered, and has not been heard from since.


class Runners:
    def __init__(
        self,
        folder: ClusterFolder,
        writer: Writer,
        links: Links,
        on_news: Callable[[], None],
        on_lost: Callable[[str], None],
    ) -> None:
        """`on_lost` gets the key of a pool whose runner has hung up, which may mean that its job is ending."""
        self._folder, self._writer, self._links = folder, writer, links
        self._on_news, self._on_lost = on_news, on_lost
        self._nodes: dict[str, _Node] = {}  # by the runner's name on the link
        self._revision = 0
        self._alarm, self._files = Alarm(), Reader(_read_runner)
        links.subscribe(self._receive)

    async def run(self) -> None:
        while True:
            for name, node in self._nodes.items():
                if node.unsent:
                    self._send(name, node)
            busy = {name: node for name, node in self._nodes.items() if node.orders or node.silent}
            unlinked = {name: node.folder for name, node in busy.items() if not self._links.connected(name)}
            for name, (report, refusal) in (await self._files.read(unlinked)).items():
                busy[name].refusal = refusal
                if report:
                    self._take(busy[name], report)
                elif refusal:
                    self._on_news()
            await self._alarm.wait(now() + (_POLL if unlinked else 5))

    def order(self, entry: Entry, order: Order) -> None:
        name, node = self._node(entry)
        node.orders[order.ticket], node.unanswered[order.ticket] = order, now()
        self._send(name, node)

    def adopt(self, entry: Entry) -> None:
        """Ask after a launch of an earlier kubelet, unless it is known."""
        node, ticket = self._node(entry)[1], entry.record.ticket
        if ticket not in node.orders:
            node.orders[ticket], node.unsent = Order(entry.key, ticket, not entry.record.forked), True
            if ticket not in node.known:
                node.unanswered[ticket] = now()
            self._alarm.ring()

    def signal(self, entry: Entry, number: int) -> None:
        self.adopt(entry)
        name, node = self._node(entry)
        node.orders[entry.record.ticket] = replace(node.orders[entry.record.ticket], signal=number)
        self._send(name, node)

    def withdraw(self, entry: Entry) -> None:
        node, ticket = self._node(entry)[1], entry.record.ticket
        node.orders.pop(ticket, None)
        node.unsent = True  # The next order takes this along.
        if node.unanswered.pop(ticket, None) is not None:
            self._alarm.ring()

    def ending(self, entry: Entry) -> Ending | None:
        return self._node(entry)[1].endings.get(entry.record.ticket)

    def silence(self, entry: Entry) -> str:
        """Why the entry's order will not be taken, once that is plain."""
        node = self._node(entry)[1]
        since = node.unanswered.get(entry.record.ticket)
        if since is None or not (node.refusal or now() > since + ANSWER_WAIT):
            return ""
        node.silent = True
        return node.refusal or f"the runner on {node.folder.node} does not answer; see {node.folder.output}"

    def is_linked(self, entry: Entry) -> bool:
        return self._links.connected(self._node(entry)[0])

    def silent_nodes(self) -> frozenset[str]:
        return frozenset(node.folder.node for node in self._nodes.values() if node.silent)

    def keep_to(self, is_wanted: Callable[[str], bool]) -> None:
        """Forget the runners of the other pools, by key, once they have no orders."""
        self._nodes = {
            name: each for name, each in self._nodes.items() if each.orders or is_wanted(each.folder.pool.uid)
        }

    def _node(self, entry: Entry) -> tuple[str, _Node]:
        name = link_name(entry.record.pool, entry.record.bookings[0].node)
        return name, self._named(name)

    def _named(self, name: str) -> _Node:
        if name not in self._nodes:
            self._nodes[name] = _Node(RunnerFolder(self._folder, *name.split("/")[1:]))
        return self._nodes[name]

    def _send(self, name: str, node: _Node) -> None:
        node.unsent, self._revision = False, max(self._revision + 1, time.time_ns() // 1000)
        orders = Orders(self._revision, tuple(node.orders.values()))
        if not self._links.send(name, OrdersMessage(orders)):
            node.to_write = orders

            def write() -> None:
                if node.to_write is orders:
                    node.folder.root.mkdir(mode=0o700, exist_ok=True)
                    write_record(node.folder.orders, orders)

            self._writer.write_soon(name, write)
            self._alarm.ring()

    def _receive(self, name: str, message: Message) -> None:
        if not is_runner(name):
            return
        node = self._named(name)
        if isinstance(message, RunnerMessage):
            self._take(node, message.report)
        elif isinstance(message, Connected | Disconnected) and node.orders:
            self._send(name, node)
        if isinstance(message, Disconnected):
            self._on_lost(node.folder.pool.uid)
            self._on_news()

    def _take(self, node: _Node, report: RunnerReport) -> None:
        if report.sequence <= node.sequence:
            return
        node.sequence, node.silent, node.refusal = report.sequence, False, ""
        node.endings = {ending.ticket: ending for ending in report.ended}
        node.known = frozenset((*report.taken, *node.endings))
        for ticket in node.unanswered.keys() & node.known:
            del node.unanswered[ticket]
            node.orders[ticket] = replace(node.orders[ticket], command=(), variables={}, forker="")
        if node.endings.keys() & node.orders.keys():
            self._on_news()


def _read_runner(folder: RunnerFolder) -> tuple[RunnerReport | None, str]:
    """The runner's report, or else why it could not be started."""
    with contextlib.suppress(BadRecordError):
        if report := read_record(folder.report, RunnerReport):
            return report, ""
    said = read_tail(folder.refusal) or ""
    return None, srun.slurms_refusal(said) or srun.sites_refusal(said)


def start_runners(folder: PoolFolder, info: ClusterInfo, allocation: Allocation, cluster_flags: list[str]) -> None:
    """Give runners to a job whose own script starts none, unless that has been done. Blocks, and raises OSError.

    Such a job is the one that the cluster runs in, or a pool of an earlier release. The runners end with the folder.
    """
    with _attaching:
        if folder.nodes.exists():
            return
        folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_runners(folder, info, allocation, cluster_flags, ends_idle=is_pool(folder.uid))
        inside = {name: os.environ[name] for name in ("SLURM_JOB_ID",) if os.environ.get(name) == allocation.job_id}
        quiet, command = subprocess.DEVNULL, ["bash", str(folder.runners), "guest"]
        if subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", env=clean_environment() | inside):
            folder.nodes.rmdir()
            raise OSError(0, "its runners could not be started")
