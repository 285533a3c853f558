"""The listening end: AgentListener takes other agents' connections, and Acceptor hands them to programs.

A connection from the node cannot be put in a program's listener. So a decoy from inside the pod takes its place in
the queue, and is exchanged for it when the program accepts. The kernel thus still decides on the backlog, on the
choice among SO_REUSEPORT listeners, and on whom to wake.
"""

import contextlib
import errno
import os
import select
import socket
import time
from dataclasses import dataclass

from hpk.base.shortage import start_thread
from hpk.podnet import handshake
from hpk.podnet.fastpath import kernel, sockets
from hpk.podnet.fastpath.loop import READ, WRITE, Task, events_of, receive
from hpk.podnet.fastpath.sockaddr import encode_address
from hpk.podnet.fastpath.sockets import SocketNames
from hpk.podnet.fastpath.state import STEP_TIMEOUT, FastPathState
from hpk.podnet.handshake import Address, FastPathChallenge
from hpk.traps.calls import TrappedCall
from hpk.traps.numbers import ERESTARTSYS

# Each waiting connection holds descriptors of the agent's. Those beyond these limits take the overlay.
_MOST_UNPROVEN, _MOST_QUEUED = 64, 256
_SPARE_DECOYS = 8
_DECOY_WAIT = 0.005  # A decoy connects at once, unless the backlog is full.
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.5  # A blocked accept polls for signals, since nothing reports them.


@dataclass(slots=True)
class Arrival:
    """The connection that a decoy stands for."""

    sock: socket.socket | None  # None once the program has it
    peer: Address
    committed: bool = False
    switched: bool = True  # If not, it is a socket of the pod that is queued again after a failed hand-over.


class AgentListener:
    def __init__(self, state: FastPathState, listener: socket.socket, address: Address) -> None:
        self._state, self._listener, self._address = state, listener, address
        self._unproven: dict[socket.socket, None] = {}  # oldest first
        self._decoys: list[socket.socket] = []
        self.arrivals: dict[tuple[int, int], Arrival] = {}  # by the decoy's port and the listener's
        self.ports: set[int] = set()  # Programs under the filter have listened on these.

    def serve(self) -> Task[None]:
        while True:
            yield self._listener.fileno(), READ, None
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError:  # The agent is out of descriptors, and would spin without a pause.
                yield self._listener.fileno(), 0, STEP_TIMEOUT
                continue
            self._state.loop.start(self._receive(sock))

    def _receive(self, sock: socket.socket) -> Task[None]:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            cleanup.enter_context(sock)
            nonce = os.urandom(handshake.NONCE_SIZE)
            sock.send(nonce, socket.MSG_DONTWAIT)
            challenge = FastPathChallenge(self._state.key, self._address, nonce)
            request = challenge.read_request((yield from self._await_request(sock)))
            if request is None:
                return
            source, (ip, port) = request
            if ip != self._state.ip or port not in self.ports or len(self.arrivals) >= _MOST_QUEUED:
                return
            if (yield from self._state.ask_router(lambda: self._state.router.admits("TCP", source[0], port))):
                cleanup.pop_all()
                yield from self.enqueue(Arrival(sock, source), (ip, port), challenge.consent())

    def _await_request(self, sock: socket.socket) -> Task[bytes]:
        if len(self._unproven) >= _MOST_UNPROVEN:  # Drop the oldest, so that idle strangers cannot keep others out.
            oldest = next(iter(self._unproven))
            del self._unproven[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._unproven[sock] = None
        try:
            return (yield from receive(sock, handshake.REQUEST_SIZE, 2 * STEP_TIMEOUT))
        finally:
            self._unproven.pop(sock, None)

    def enqueue(self, arrival: Arrival, target: Address, consent: bytes = b"") -> Task[None]:
        """Queue a decoy for the arrival, and own its socket until the program accepts it or closes its listener."""
        try:
            with contextlib.suppress(OSError):
                decoy = self._take_decoy()
                try:
                    yield from self._stand_in(decoy, arrival, target, consent)
                finally:
                    self._put_back(decoy)
        finally:
            if arrival.sock is not None:
                sockets.reset_on_close(arrival.sock)
                arrival.sock.close()

    def _stand_in(self, decoy: socket.socket, arrival: Arrival, target: Address, consent: bytes) -> Task[None]:
        decoy.connect_ex(target)
        key = decoy.getsockname()[1], target[1]
        if not key[0] or key in self.arrivals:
            return
        self.arrivals[key] = arrival
        try:
            try:
                decoy.send(b"\0")  # This satisfies TCP_DEFER_ACCEPT, and makes a close of the other end a reset.
            except BlockingIOError:
                yield decoy.fileno(), WRITE, _DECOY_WAIT
                decoy.send(b"\0")
            if consent and arrival.sock is not None:
                _agree(arrival.sock, consent)
            yield decoy.fileno(), READ, None
        finally:
            if self.arrivals.get(key) is arrival:
                del self.arrivals[key]

    def _take_decoy(self) -> socket.socket:
        if not self._decoys:
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            self._decoys = self._state.in_pod(
                lambda: [socket.socket(socket.AF_INET, kind) for _ in range(_SPARE_DECOYS)]
            )
        return self._decoys.pop()

    def _put_back(self, decoy: socket.socket) -> None:
        if len(self._decoys) < _SPARE_DECOYS:
            kernel.disconnect(decoy)
            self._decoys.append(decoy)
        else:
            sockets.reset_on_close(decoy)
            decoy.close()

    def close(self) -> None:
        for decoy in self._decoys:
            decoy.close()


def _agree(sock: socket.socket, consent: bytes) -> None:
    with contextlib.suppress(OSError):  # Even if the client has gone, the decoy must be known when it is accepted.
        sock.send(consent, socket.MSG_DONTWAIT)
        # Nagle's rule holds the program's first write until the client's last byte has been acknowledged.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


class Acceptor:
    """Makes every accept on a listener that a decoy could reach, since the kernel might return the decoy itself."""

    def __init__(self, state: FastPathState, server: AgentListener) -> None:
        self._state, self._server = state, server

    def listen(self, call: TrappedCall) -> None:
        failure = 0
        with call.socket() as sock:
            if self._state.switched.find(sock):
                failure = errno.EINVAL
            elif not self._is_reachable(sock):
                return
            else:
                try:
                    kernel.listen(sock, call.integer(1))  # An unbound socket has no port before this.
                    self._server.ports.add(sock.getsockname()[1])
                except OSError as error:
                    failure = error.errno or errno.EINVAL
        call.finish(failure)

    def accept(self, call: TrappedCall) -> Task[None]:
        flags = call.integer(3) if call.name == "accept4" else 0
        if flags & ~(os.O_NONBLOCK | os.O_CLOEXEC):
            return
        try:
            listener = call.socket()
        except OSError as error:
            call.check_waiting()
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._server.arrivals:
                call.finish(errno.ENFILE)
            elif error.errno not in (errno.EBADF, errno.ENOTSOCK):
                self._server.ports.clear()  # This program's listeners are hidden from us, so it must get no decoys.
            return
        began, known = time.monotonic(), None
        try:
            while (inode := os.fstat(listener.fileno()).st_ino) == known or self._is_reachable(listener):
                known = inode
                if events_of(listener.fileno(), READ):
                    with listener:
                        accepted, peer = listener.accept()
                    yield from self._take(call, accepted, sockets.plain_address(peer), flags)
                else:
                    yield from _wait(call, listener, began)
                if call.answered:
                    return
                listener = call.socket()
        except OSError as error:
            listener.close()
            call.finish(error.errno or errno.ECONNABORTED)
        finally:
            listener.close()

    def _is_reachable(self, sock: socket.socket) -> bool:
        return (
            self._state.is_pod_tcp(sock)
            and sockets.plain_address(sock.getsockname())[0] in ("0.0.0.0", "::", self._state.ip)
            and not sockets.is_ipv6_only(sock)
        )

    def _take(self, call: TrappedCall, accepted: socket.socket, peer: Address, flags: int) -> Task[None]:
        family, local = sockets.family_of(accepted), sockets.plain_address(accepted.getsockname())
        arrival = self._server.arrivals.pop((peer[1], local[1]), None) if peer[0] == self._state.ip else None
        if arrival is None:
            self._hand_over(call, accepted, SocketNames(family, local, peer), flags, switched=False)
            return
        with accepted:
            sock, arrival.sock = arrival.sock, None
            changes = self._state.options.changes(accepted, family)
        if sock is None:
            return
        if not arrival.committed and not (yield from _has_committed(sock)):
            sock.close()  # The client took the overlay after all.
            return
        sockets.apply_options(sock, changes)
        names = SocketNames(family, local, arrival.peer)
        if not arrival.committed:  # A committed one was recorded before its first hand-over.
            self._state.switched.add(sock, names)
        self._hand_over(call, sock, names, flags, switched=arrival.switched)

    def _hand_over(
        self, call: TrappedCall, sock: socket.socket, names: SocketNames, flags: int, *, switched: bool
    ) -> None:
        try:
            os.set_blocking(sock.fileno(), not flags & os.O_NONBLOCK)
            if call.arguments[1]:
                call.write_address(encode_address(names.family, names.peer))
            call.return_descriptor(sock.fileno(), flags & os.O_CLOEXEC)
        except OSError:  # The program is out of descriptors or was killed, so keep the connection for the next accept.
            arrival = Arrival(sock, names.peer, committed=True, switched=switched)
            self._state.loop.start(self._server.enqueue(arrival, (self._state.ip, names.local[1])))
            raise
        if sockets.lingers(sock):  # Ours may be the last descriptor by now, and closing that one blocks.
            with contextlib.suppress(BlockingIOError):
                start_thread(sock.close)
                return
        sock.close()


def _wait(call: TrappedCall, listener: socket.socket, began: float) -> Task[None]:
    """Wait until the listener is readable, or raise the error that the program's call should end with.

    It closes our copy first, which would otherwise keep the port in use after the program has been killed.
    """
    if not os.get_blocking(listener.fileno()):
        raise OSError(errno.EAGAIN, "no connection")
    limit = sockets.receive_timeout(listener)
    with select.epoll() as watch:
        with listener:
            watch.register(listener, READ)
        while True:
            waited = time.monotonic() - began
            if limit is not None and waited >= limit:
                raise OSError(errno.EAGAIN, "no connection in time")
            pause = min(max(waited / 4, _SHORTEST_POLL), _LONGEST_POLL)
            woken = yield watch.fileno(), READ, pause if limit is None else min(pause, limit - waited)
            if woken and watch.poll(0, 1):  # Another waiting call may have taken the connection.
                return
            call.check_waiting()
            if call.has_signal():
                raise OSError(ERESTARTSYS if limit is None else errno.EINTR, "interrupted")


def _has_committed(sock: socket.socket) -> Task[bool]:
    try:
        return (yield from receive(sock, 1, 5 * STEP_TIMEOUT)) == handshake.COMMIT
    except OSError:
        return False
