"""The connecting end. Any OSError, or a return without an answer, leaves the call to the kernel and the overlay."""

import errno
import os
import socket

from hpk.podnet.fastpath import addresses, handshake, options
from hpk.podnet.fastpath.addresses import Names
from hpk.podnet.fastpath.calls import Call
from hpk.podnet.fastpath.context import PATIENCE, Context, Resting
from hpk.podnet.fastpath.descriptors import Slot
from hpk.podnet.fastpath.dialler import Dialler
from hpk.podnet.fastpath.handshake import Address, Handshake
from hpk.podnet.fastpath.tasks import Task

_LONGEST_ADDRESS = 128


class Client:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._dialler = Dialler(context.setup.interface)
        self._silent = Resting()

    def connect(self, call: Call) -> Task[None]:
        with call.socket() as original:
            if names := self._context.switched.find(original):
                self._connect_again(call, original, names)
                return
            if not self._context.is_pod_tcp(original):
                return
            family, target = _target(call)
            if target is None or target[0].startswith("127.") or not self._is_plain(original, family):
                return
            route = yield from self._context.ask(lambda: self._context.setup.router.route("TCP", *target))
            if route.kind != "pod" or route.peer is None or not route.peer.contact.switch_port:
                return
            agent = route.peer.contact.address, route.peer.contact.switch_port
            if agent in self._silent:
                return
            names = Names(family, (self._context.ip, original.getsockname()[1]), target, announced=False)
            try:
                yield from self._switch(call, original, names, agent, (route.ip, route.port))
            except TimeoutError:
                self._silent.add(agent)

    def close(self) -> None:
        self._dialler.close()

    def _is_plain(self, sock: socket.socket, family: int) -> bool:
        return (
            options.family_of(sock) == family
            and options.is_fresh(sock)
            and not options.is_ipv6_only(sock)
            and not options.is_unusual(sock)
            and addresses.plain(sock.getsockname())[0] in ("0.0.0.0", "::", self._context.ip)
        )

    def _switch(self, call: Call, original: socket.socket, names: Names, agent: Address, end: Address) -> Task[None]:
        context = self._context
        with self._dialler.take(agent, names.family) as sock:
            slot = Slot(call, original)
            names.local = context.ip, names.local[1] or sock.getsockname()[1]
            nonce = yield from self._dialler.greeting(sock, agent, names.family)
            exchange = Handshake(context.setup.key, agent, nonce)
            sock.send(exchange.request(names.local, end))
            # The slow checks are made while the other agent works.
            if slot.status & os.O_ASYNC or not slot.survey():
                return
            changes = context.options.changes(original, names.family)
            if not exchange.is_consent((yield from handshake.receive(sock, handshake.TAG_SIZE, PATIENCE))):
                return
            context.switched.add(sock, names)
            if not slot.replace(sock):
                return
            try:
                sock.send(handshake.COMMIT)
            except OSError:  # the listener has just gone; the program must not get to connect a socket of the node
                call.finish(errno.ECONNRESET)
                return
            options.apply(sock, changes)
        if slot.status & os.O_NONBLOCK:
            call.finish(errno.EINPROGRESS)
        else:
            names.announced = call.finish()
        self._dialler.prepare(agent, names.family)

    def _connect_again(self, call: Call, sock: socket.socket, names: Names) -> None:
        """Never left to the kernel, which would undo the connection and make the next one from the node."""
        try:
            if _target(call)[0] == socket.AF_UNSPEC:
                self._disconnect(call, sock, names)
            elif names.announced:
                call.finish(errno.EISCONN)
            else:
                names.announced = call.finish()
        except OSError as error:
            call.finish(error.errno or errno.EINVAL)

    def _disconnect(self, call: Call, sock: socket.socket, names: Names) -> None:
        slot = Slot(call, sock)
        with self._context.setup.namespace.run(lambda: socket.socket(names.family)) as fresh:
            options.apply(fresh, self._context.options.changes(sock, names.family))
            if not slot.survey():
                call.finish(errno.EBUSY)
                return
            options.reset_on_close(sock)
            call.finish(0 if slot.replace(fresh) else errno.EBUSY)


def _target(call: Call) -> tuple[int, Address | None]:
    size = call.integer(2)
    return addresses.decode(call.read(call.arguments[1], size) if 0 < size <= _LONGEST_ADDRESS else b"")
