"""Answers the socket calls of all of a pod's containers. A connect goes to client.py, and an accept to server.py."""

import contextlib
import errno
import struct

from hpk.podnet.fastpath.client import Connector
from hpk.podnet.fastpath.loop import READ, Task
from hpk.podnet.fastpath.server import Acceptor, AgentListener
from hpk.podnet.fastpath.sockaddr import encode_address
from hpk.podnet.fastpath.state import FastPathState
from hpk.traps.calls import TrappedCall, wake_on_same_cpu
from hpk.traps.spawner import Spawner

_SIG_IGN, _SA_RESTART = 1, 0x10000000
_TRACER_TIMEOUT = 10.0


class Dispatcher:
    def __init__(self, state: FastPathState, spawner: Spawner, client: Connector, server: AgentListener | None) -> None:
        """Programs on the node's own network have no `server`."""
        self._state, self._spawner, self._client, self._server = state, spawner, client, server
        self._acceptor = Acceptor(state, server) if server else None

    def run(self, stop: int, first: TrappedCall | None) -> None:
        """`first` is a call that has been received already."""
        loop = self._state.loop
        wake_on_same_cpu(self._spawner.notifier)
        loop.on_readable(self._spawner.notifier, self._receive)
        if self._server:
            loop.start(self._server.serve())
        if first:
            loop.start(self._answer(first))
        try:
            loop.run_until_readable(stop)
        finally:
            self._state.close()
            self._client.close()
            if self._server:
                self._server.close()

    def _receive(self) -> None:
        if call := self._spawner.receive():
            self._state.loop.start(self._answer(call))

    def _answer(self, call: TrappedCall) -> Task[None]:
        try:
            with contextlib.suppress(OSError):
                call.unwrap()
                if call.name == "connect":
                    yield from self._client.connect(call)
                elif call.name in ("accept", "accept4") and self._acceptor:
                    yield from self._acceptor.accept(call)
                elif call.name == "listen" and self._acceptor:
                    self._acceptor.listen(call)
                elif call.name == "sigaction":
                    handler, flags = struct.unpack("QQ", call.read(call.arguments[1], 16))
                    if handler > _SIG_IGN and not flags & _SA_RESTART:
                        with self._spawner.tracer.ask("signals", call.thread) as done:
                            yield done.fileno(), READ, _TRACER_TIMEOUT
                elif call.name in ("getsockname", "getpeername") and self._state.switched:
                    self._answer_name(call)
        finally:
            if not call.answered:
                call.proceed()

    def _answer_name(self, call: TrappedCall) -> None:
        error = 0
        with call.socket() as sock:
            names = self._state.switched.find(sock)
            if names is None:
                return
            try:
                if call.name == "getpeername":
                    sock.getpeername()  # This fails once the connection has gone.
                name = names.peer if call.name == "getpeername" else names.local
                call.write_address(encode_address(names.family, name))
            except OSError as failure:
                error = failure.errno or errno.EFAULT
        call.finish(error)  # Our copy is closed first, so that the program's close is the last.
