"""The state that the connecting and the listening end of the fast path share."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from hpk.podnet.directory import UnknownError
from hpk.podnet.fastpath import sockets
from hpk.podnet.fastpath.loop import GeneratorLoop, Task, result_of
from hpk.podnet.fastpath.sockets import SwitchedSockets
from hpk.podnet.namespace import Namespace
from hpk.podnet.router import Router

T = TypeVar("T")
STEP_TIMEOUT = 1.0  # A step of a handshake gets only this long, since a program's call is held up meanwhile.
_COOL_DOWN_SECONDS = 30.0


class CoolDown:
    """Remembers the peers that have just kept a program waiting in vain, to leave them to the overlay for a while."""

    def __init__(self) -> None:
        self._until: dict[object, float] = {}

    def __contains__(self, key: object) -> bool:
        return self._until.get(key, 0) > time.monotonic()

    def add(self, key: object) -> None:
        now = time.monotonic()
        self._until = {other: end for other, end in self._until.items() if end > now} | {key: now + _COOL_DOWN_SECONDS}


class FastPathState:
    def __init__(
        self, router: Router, namespace: Namespace | None, key: bytes, agent_loop: asyncio.AbstractEventLoop
    ) -> None:
        """`namespace` is None for programs on the node's own network."""
        self.router, self._namespace, self.key, self.ip = router, namespace, key, router.ip
        self._agent_loop = agent_loop
        self.loop = GeneratorLoop()
        self.switched = SwitchedSockets()
        self.options = sockets.CarriedOptions()
        self._missing = CoolDown()
        with self.in_pod(socket.socket) as sample:
            self._namespace_cookie = sockets.namespace_of(sample)

    def in_pod(self, work: Callable[[], T]) -> T:
        return self._namespace.run(work) if self._namespace else work()

    def is_pod_tcp(self, sock: socket.socket) -> bool:
        """A socket in a network namespace that a container has made for itself does not count."""
        return sockets.is_tcp(sock) and sockets.namespace_of(sock) == self._namespace_cookie

    def ask_router(self, decide: Callable[[], T]) -> Task[T]:
        """Get a decision from the router, which may have to fetch an entry first. Raises TimeoutError."""
        try:
            return decide()
        except UnknownError as error:
            key = error.key
        if key in self._missing:  # Otherwise each try to reach a pod that has gone would hold the program up.
            raise TimeoutError
        try:
            return (yield from self.wait_for_router(decide, STEP_TIMEOUT / 2))
        except (UnknownError, TimeoutError) as error:
            self._missing.add(key)
            raise TimeoutError from error

    def wait_for_router(self, decide: Callable[[], T], seconds: float) -> Task[T]:
        """Raises TimeoutError, or UnknownError if the directory lacks an entry."""
        with contextlib.suppress(UnknownError):
            return decide()
        answer = asyncio.run_coroutine_threadsafe(self.router.settle(decide), self._agent_loop)
        return (yield from result_of(answer, seconds))

    def close(self) -> None:
        self.loop.close()
        self.switched.close()
