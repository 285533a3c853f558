"""What the two ends of the fast path share."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeVar

from hpk.network.directory import UnknownError
from hpk.network.switch import options
from hpk.network.switch.addresses import Switched
from hpk.network.switch.start import Switch
from hpk.network.switch.tasks import Scheduler, Task, result_of

T = TypeVar("T")
PATIENCE = 1.0  # seconds for each step of a handshake; a program's call is held up meanwhile


class Context:
    def __init__(self, setup: Switch) -> None:
        self.setup = setup
        self.ip = setup.router.ip
        self.scheduler = Scheduler()
        self.switched = Switched()
        self.options = options.Options()
        with setup.namespace.run(socket.socket) as sample:
            self._namespace = options.namespace_of(sample)

    def is_pod_tcp(self, sock: socket.socket) -> bool:
        """False too in a network namespace that a container has made for itself."""
        return options.is_tcp(sock) and options.namespace_of(sock) == self._namespace

    def ask(self, question: Callable[[], T]) -> Task[T]:
        """Put a question to the router, which may have to fetch a record first. Raises TimeoutError."""
        try:
            return question()
        except UnknownError:
            answer = asyncio.run_coroutine_threadsafe(self.setup.router.settle(question), self.setup.loop)
        try:
            return (yield from result_of(answer, PATIENCE))
        except UnknownError as error:
            raise TimeoutError from error

    def close(self) -> None:
        self.scheduler.close()
        self.switched.close()
