"""What the two ends of the fast path share."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from hpk.podnet.directory import UnknownError
from hpk.podnet.fastpath import options
from hpk.podnet.fastpath.addresses import Switched
from hpk.podnet.fastpath.start import Switch
from hpk.podnet.fastpath.tasks import Scheduler, Task, result_of

T = TypeVar("T")
PATIENCE = 1.0  # seconds for each step of a handshake; a program's call is held up meanwhile
_REST = 30.0


class Resting:
    """What has just kept a program waiting in vain, and is left to the overlay for a while."""

    def __init__(self) -> None:
        self._until: dict[object, float] = {}

    def __contains__(self, key: object) -> bool:
        return self._until.get(key, 0) > time.monotonic()

    def add(self, key: object) -> None:
        now = time.monotonic()
        self._until = {other: end for other, end in self._until.items() if end > now} | {key: now + _REST}


class Context:
    def __init__(self, setup: Switch) -> None:
        self.setup = setup
        self.ip = setup.router.ip
        self.scheduler = Scheduler()
        self.switched = Switched()
        self.options = options.Options()
        self._missing = Resting()
        with setup.namespace.run(socket.socket) as sample:
            self._namespace = options.namespace_of(sample)

    def is_pod_tcp(self, sock: socket.socket) -> bool:
        """False too in a network namespace that a container has made for itself."""
        return options.is_tcp(sock) and options.namespace_of(sock) == self._namespace

    def ask(self, question: Callable[[], T]) -> Task[T]:
        """Put a question to the router, which may have to fetch a record first. Raises TimeoutError."""
        try:
            return question()
        except UnknownError as error:
            key = error.key
        if key in self._missing:  # or each try to reach a pod that has gone would hold the program up
            raise TimeoutError
        answer = asyncio.run_coroutine_threadsafe(self.setup.router.settle(question), self.setup.loop)
        try:
            return (yield from result_of(answer, PATIENCE / 2))
        except (UnknownError, TimeoutError) as error:
            self._missing.add(key)
            raise TimeoutError from error

    def close(self) -> None:
        self.scheduler.close()
        self.switched.close()
