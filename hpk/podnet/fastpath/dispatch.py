"""Answers the trapped calls of all of a pod's containers. A connect goes to client.py, and an accept to server.py."""

import contextlib
import errno
import socket
import struct
import subprocess

from hpk.base.python import python_command
from hpk.podnet.fastpath import calls, sockets
from hpk.podnet.fastpath.calls import TrappedCall
from hpk.podnet.fastpath.client import Connector
from hpk.podnet.fastpath.loop import READ, Task
from hpk.podnet.fastpath.server import Acceptor, AgentListener
from hpk.podnet.fastpath.state import FastPathState
from hpk.podnet.handshake import Address

_SIG_IGN, _SA_RESTART = 1, 0x10000000
_TRACER_TIMEOUT = 10.0


class Dispatcher:
    def __init__(
        self, state: FastPathState, notifier: int, listener: socket.socket, address: Address, interface: int
    ) -> None:
        self._state, self._notifier = state, notifier
        self._client = Connector(state, interface)
        self._server = AgentListener(state, listener, address)
        self._acceptor = Acceptor(self._state, self._server)
        self._tracer = TracerClient()

    def run(self, stop: int) -> None:
        loop = self._state.loop
        calls.wake_on_same_cpu(self._notifier)
        loop.on_readable(self._notifier, self._receive)
        loop.start(self._server.serve())
        try:
            loop.run_until_readable(stop)
        finally:
            self._state.close()
            self._client.close()
            self._server.close()
            self._tracer.close()

    def _receive(self) -> None:
        try:
            call = TrappedCall(self._notifier)
        except OSError:
            return
        self._state.loop.start(self._answer(call))

    def _answer(self, call: TrappedCall) -> Task[None]:
        try:
            with contextlib.suppress(OSError):
                call.unwrap()
                if call.name == "connect":
                    yield from self._client.connect(call)
                elif call.name in ("accept", "accept4"):
                    yield from self._acceptor.accept(call)
                elif call.name == "listen":
                    self._acceptor.listen(call)
                elif call.name == "sigaction":
                    handler, flags = struct.unpack("QQ", call.read(call.arguments[1], 16))
                    if handler > _SIG_IGN and not flags & _SA_RESTART:
                        yield from self._tracer.trace(call.thread)
                elif self._state.switched:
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
                call.write_address(sockets.encode_address(names.family, name))
            except OSError as failure:
                error = failure.errno or errno.EFAULT
        call.finish(error)  # Our copy is closed first, so that the program's close is the last.


class TracerClient:
    """Starts tracer.py when first needed. The agent cannot trace, since its reaping would swallow the events."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None

    def trace(self, thread: int) -> Task[None]:
        """Return once all threads of that thread's process are traced, or cannot be."""
        if self._requests is None:
            self._requests = self._start()
        answer, theirs = socket.socketpair()
        with answer:
            with theirs:
                socket.send_fds(self._requests, [b"%d" % thread], [theirs.fileno()])
            yield answer.fileno(), READ, _TRACER_TIMEOUT

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # It inherits this thread's mask, so the signals that Slurm sends to a whole job pass it by.
            self._process = subprocess.Popen(python_command("hpk.podnet.fastpath.tracer"), stdin=theirs.fileno())
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        if self._requests is not None and self._process is not None:
            self._requests.close()
            self._process.wait()
