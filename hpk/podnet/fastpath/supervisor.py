"""Answers the trapped calls of all of a pod's containers."""

import contextlib
import errno
import struct

from hpk.podnet.fastpath import addresses, calls
from hpk.podnet.fastpath.accept import Acceptor
from hpk.podnet.fastpath.calls import Call
from hpk.podnet.fastpath.client import Client
from hpk.podnet.fastpath.context import Context
from hpk.podnet.fastpath.guard_client import Guard
from hpk.podnet.fastpath.server import Server
from hpk.podnet.fastpath.start import Switch
from hpk.podnet.fastpath.tasks import Task

_SIG_IGN, _SA_RESTART = 1, 0x10000000


class Supervisor:
    def __init__(self, setup: Switch) -> None:
        self._notifier = setup.notifier
        self._context = Context(setup)
        self._client = Client(self._context)
        self._server = Server(self._context)
        self._acceptor = Acceptor(self._context, self._server)
        self._guard = Guard()

    def run(self, stop: int) -> None:
        scheduler = self._context.scheduler
        calls.wake_on_same_cpu(self._notifier)
        scheduler.on_readable(self._notifier, self._receive)
        scheduler.start(self._server.serve())
        try:
            scheduler.run_until_readable(stop)
        finally:
            self._context.close()
            self._client.close()
            self._server.close()
            self._guard.close()

    def _receive(self) -> None:
        try:
            call = Call(self._notifier)
        except OSError:
            return
        self._context.scheduler.start(self._answer(call))

    def _answer(self, call: Call) -> Task[None]:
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
                        yield from self._guard.protect(call.thread)
                elif self._context.switched:
                    self._tell_name(call)
        finally:
            if not call.answered:
                call.proceed()

    def _tell_name(self, call: Call) -> None:
        error = 0
        with call.socket() as sock:
            names = self._context.switched.find(sock)
            if names is None:
                return
            try:
                if call.name == "getpeername":
                    sock.getpeername()  # fails once the connection has gone
                name = names.peer if call.name == "getpeername" else names.local
                call.write_address(addresses.encode(names.family, name))
            except OSError as failure:
                error = failure.errno or errno.EFAULT
        call.finish(error)  # only now, or the program's close might not be the last
