"""The connecting end. An OSError, or a return without an answer, leaves the call to the kernel and the overlay."""

import errno
import os
import select
import socket
import time

from hpk.podnet import handshake
from hpk.podnet.fastpath import sockets
from hpk.podnet.fastpath.descriptor import Descriptor
from hpk.podnet.fastpath.loop import Task, events_of, receive
from hpk.podnet.fastpath.sockaddr import name_in, target_of
from hpk.podnet.fastpath.sockets import SocketNames
from hpk.podnet.fastpath.state import STEP_TIMEOUT, CoolDown, FastPathState
from hpk.podnet.handshake import Address, FastPathChallenge
from hpk.traps.calls import TrappedCall

_IN_A_ROW = 0.02  # Connections that are fewer seconds apart than this count as a series.


class Connector:
    def __init__(self, state: FastPathState, interface: int) -> None:
        self.state = state
        self._dialler = Dialler(interface)
        self._silent = CoolDown()

    def connect(self, call: TrappedCall) -> Task[None]:
        with call.socket() as original:
            if names := self.state.switched.find(original):
                self._connect_again(call, original, names)
                return
            if not self.state.is_pod_tcp(original):
                return
            family, target = target_of(call)
            if target and not target[0].startswith("127.") and self._is_plain(original, family):
                yield from self._connect_fresh(call, original, family, target)

    def close(self) -> None:
        self._dialler.close()

    def _connect_fresh(self, call: TrappedCall, original: socket.socket, family: int, target: Address) -> Task[None]:
        route = yield from self.state.ask_router(lambda: self.state.router.route("TCP", *target))
        if route.kind != "pod" or route.peer is None or not route.peer.contact.switch_port:
            return
        agent = route.peer.contact.address, route.peer.contact.switch_port
        if agent in self._silent:
            return
        names = SocketNames(family, (self.state.ip, original.getsockname()[1]), target, announced=False)
        try:
            yield from self._switch(call, original, names, agent, (route.ip, route.port))
        except TimeoutError:
            self._silent.add(agent)

    def _is_plain(self, sock: socket.socket, family: int) -> bool:
        return (
            sockets.family_of(sock) == family
            and sockets.is_fresh(sock)
            and not sockets.is_ipv6_only(sock)
            and not sockets.needs_overlay(sock)
            and sockets.plain_address(sock.getsockname())[0] in ("0.0.0.0", "::", self.state.ip)
        )

    def _switch(
        self, call: TrappedCall, original: socket.socket, names: SocketNames, agent: Address, end: Address
    ) -> Task[None]:
        with self._dialler.take(agent, names.family) as sock:
            descriptor = Descriptor(call, original)
            names.local = self.state.ip, names.local[1] or sock.getsockname()[1]
            nonce = yield from self._dialler.greeting(sock, agent, names.family)
            challenge = FastPathChallenge(self.state.key, agent, nonce)
            sock.send(challenge.request(names.local, end))
            # The slow checks are made while the other agent works.
            if descriptor.status & os.O_ASYNC or not descriptor.survey():
                return
            changes = self.state.options.changes(original, names.family)
            if not challenge.is_consent((yield from receive(sock, handshake.PROOF_SIZE, STEP_TIMEOUT))):
                return
            self.state.switched.add(sock, names)
            if not descriptor.replace(sock):
                return
            try:
                sock.send(handshake.COMMIT)
            except OSError:  # The listener has gone. Left to the kernel, the call would connect from the node.
                call.finish(errno.ECONNRESET)
                return
            sockets.apply_options(sock, changes)
        if descriptor.status & os.O_NONBLOCK:
            call.finish(errno.EINPROGRESS)
        else:
            names.announced = call.finish()
        self._dialler.prepare(agent, names.family)

    def _connect_again(self, call: TrappedCall, sock: socket.socket, names: SocketNames) -> None:
        """Answer a connect on a switched socket. Left to the kernel, it could reconnect the socket from the node."""
        try:
            if target_of(call)[0] == socket.AF_UNSPEC:
                self._disconnect(call, sock, names)
            elif names.announced:
                call.finish(errno.EISCONN)
            else:
                names.announced = call.finish()
        except OSError as error:
            call.finish(error.errno or errno.EINVAL)

    def _disconnect(self, call: TrappedCall, sock: socket.socket, names: SocketNames) -> None:
        descriptor = Descriptor(call, sock)
        with self.state.in_pod(lambda: socket.socket(names.family)) as fresh:
            sockets.apply_options(fresh, self.state.options.changes(sock, names.family))
            if not descriptor.survey():
                call.finish(errno.EBUSY)
                return
            sockets.reset_on_close(sock)
            call.finish(0 if descriptor.replace(fresh) else errno.EBUSY)


class Dialler:
    """Connects to other agents. During a series of connections to one pod, it begins the next one in advance."""

    def __init__(self, interface: int) -> None:
        self._interface = interface
        self._last: tuple[Address, int] | None = None
        self._last_at = 0.0
        self._spare: socket.socket | None = None

    def take(self, agent: Address, family: int) -> socket.socket:
        if self._spare and self._continues(agent, family) and not events_of(self._spare.fileno(), select.POLLRDHUP):
            sock, self._spare = self._spare, None
            return sock
        return self._dial(agent, family)

    def greeting(self, sock: socket.socket, agent: Address, family: int) -> Task[bytes]:
        nonce = yield from receive(sock, handshake.NONCE_SIZE, STEP_TIMEOUT)
        # Until connect has reported success, a reset would leave the socket free to connect elsewhere.
        sock.connect(name_in(family, agent))
        return nonce

    def prepare(self, agent: Address, family: int) -> None:
        self.close()
        if self._continues(agent, family):
            self._spare = self._dial(agent, family)
        self._last, self._last_at = (agent, family), time.monotonic()

    def close(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None

    def _continues(self, agent: Address, family: int) -> bool:
        return self._last == (agent, family) and time.monotonic() - self._last_at < _IN_A_ROW

    def _dial(self, agent: Address, family: int) -> socket.socket:
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            sockets.confine(sock, self._interface)
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            if (code := sock.connect_ex(name_in(family, agent))) != errno.EINPROGRESS:
                raise OSError(code, f"cannot reach {agent}")
        except OSError:
            sock.close()
            raise
        return sock
