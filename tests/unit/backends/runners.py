"""Stands in for the link and for the runners behind it."""

from collections.abc import Callable
from dataclasses import dataclass

from hpk.model.messages import Connected, Message, OrdersMessage, RunnerMessage
from hpk.model.runner import Ending, RunnerReport
from hpk.state.files import read_tail
from hpk.state.layout import ClusterFolder


@dataclass
class Srun:
    argv: list[str]
    env: dict[str, str]
    exit: Callable[[int], None]
    signal: int = 0


class FakeRunners:
    """The runners outlive a kubelet. Those on the nodes in `dead` are not connected."""

    def __init__(self, folder: ClusterFolder) -> None:
        self.started: dict[str, Srun] = {}  # by the pod's key
        self.dead: set[str] = set()
        self._folder, self._sequence = folder, 0
        self._launches: dict[str, dict[str, Ending | None]] = {}  # by runner and ticket

    def subscribe(self, listener: Callable[[str, Message], None]) -> None:
        self._listener = listener

    def reconnect(self) -> None:
        for name in self._launches:
            self._listener(name, Connected())
            self._report(name)

    def connected(self, uid: str) -> bool:
        return uid.rpartition("/")[2] not in self.dead

    def send(self, uid: str, message: Message) -> bool:
        assert isinstance(message, OrdersMessage)
        if not self.connected(uid):
            return False
        launches = self._launches.setdefault(uid, {})
        for order in message.orders.orders:
            if order.ticket in launches:
                if order.signal:
                    self.started[order.key].signal = order.signal
            elif order.command:
                launches[order.ticket] = None
                exit_ = self._exiter(uid, order.key, order.ticket)
                self.started[order.key] = Srun(list(order.command), order.variables, exit_)
            else:
                launches[order.ticket] = Ending(order.ticket, setback="hpk was restarted")
        self._report(uid)
        return True

    def _exiter(self, name: str, key: str, ticket: str) -> Callable[[int], None]:
        def exit_(code: int) -> None:
            holder = output = ""
            if code:  # A test that fails a launch first writes the files that it would leave.
                folder = self._folder.pod(key)
                holder, output = (read_tail(path) or "" for path in (folder.lock, folder.output))
            self._launches[name][ticket] = Ending(ticket, holder, not code, output)
            self._report(name)

        return exit_

    def _report(self, name: str) -> None:
        self._sequence += 1
        launches = self._launches[name]
        taken = tuple(ticket for ticket, ending in launches.items() if not ending)
        self._listener(name, RunnerMessage(RunnerReport(self._sequence, taken, tuple(filter(None, launches.values())))))
