"""The listening end, as other agents meet it.

A connection from the node cannot be put in a program's listener. So a decoy from inside the pod takes its place in
the queue, and is exchanged for it when the program accepts. The kernel thus keeps its say in the backlog, in the
choice among SO_REUSEPORT listeners, and in waking whoever waits.
"""

import contextlib
import os
import socket
from dataclasses import dataclass

from hpk.podnet.fastpath import handshake, kernel, options
from hpk.podnet.fastpath.context import PATIENCE, Context
from hpk.podnet.fastpath.handshake import Address, Handshake
from hpk.podnet.fastpath.tasks import READ, WRITE, Task

# Each of these holds descriptors of the agent's. Further connections take the overlay.
_MOST_UNPROVEN, _MOST_QUEUED = 64, 256
_SPARE_DECOYS = 8
_DECOY_WAIT = 0.005  # a decoy connects at once, unless the backlog is full


@dataclass(slots=True)
class Arrival:
    """What a decoy stands for."""

    sock: socket.socket | None  # None once the program has it
    peer: Address
    committed: bool = False
    switched: bool = True  # else it is the pod's own, and is back in the queue because it could not be handed over


class Server:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._address = context.setup.host_ip, context.setup.port
        self._unproven: dict[socket.socket, None] = {}  # oldest first
        self._decoys: list[socket.socket] = []
        self.arrivals: dict[tuple[int, int], Arrival] = {}  # by the decoy's port and the listener's
        self.ports: set[int] = set()  # on which programs under our filter have listened

    def serve(self) -> Task[None]:
        listener = self._context.setup.listener
        while True:
            yield listener.fileno(), READ, None
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError:  # out of descriptors: wait, or we would spin
                yield listener.fileno(), 0, PATIENCE
                continue
            self._context.scheduler.start(self._receive(sock))

    def _receive(self, sock: socket.socket) -> Task[None]:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            cleanup.enter_context(sock)
            nonce = os.urandom(handshake.NONCE_SIZE)
            sock.send(nonce, socket.MSG_DONTWAIT)
            exchange = Handshake(self._context.setup.key, self._address, nonce)
            request = exchange.read_request((yield from self._await_request(sock)))
            if request is None:
                return
            source, (ip, port) = request
            if ip != self._context.ip or port not in self.ports or len(self.arrivals) >= _MOST_QUEUED:
                return
            if (yield from self._context.ask(lambda: self._context.setup.router.admits("TCP", source[0], port))):
                cleanup.pop_all()
                yield from self.enqueue(Arrival(sock, source), (ip, port), exchange.consent())

    def _await_request(self, sock: socket.socket) -> Task[bytes]:
        if len(self._unproven) >= _MOST_UNPROVEN:  # idle strangers make room for whoever comes next
            oldest = next(iter(self._unproven))
            del self._unproven[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._unproven[sock] = None
        try:
            return (yield from handshake.receive(sock, handshake.REQUEST_SIZE, 2 * PATIENCE))
        finally:
            self._unproven.pop(sock, None)

    def enqueue(self, arrival: Arrival, target: Address, consent: bytes = b"") -> Task[None]:
        """Takes over the arrival's socket, until the program accepts it or closes its listener."""
        try:
            with contextlib.suppress(OSError):
                decoy = self._take_decoy()
                try:
                    yield from self._stand_in(decoy, arrival, target, consent)
                finally:
                    self._put_back(decoy)
        finally:
            if arrival.sock is not None:
                options.reset_on_close(arrival.sock)
                arrival.sock.close()

    def _stand_in(self, decoy: socket.socket, arrival: Arrival, target: Address, consent: bytes) -> Task[None]:
        decoy.connect_ex(target)
        key = decoy.getsockname()[1], target[1]
        if not key[0] or key in self.arrivals:
            return
        self.arrivals[key] = arrival
        try:
            try:
                decoy.send(b"\0")  # for TCP_DEFER_ACCEPT, and so that closing the other end resets this one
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
            self._decoys = self._context.setup.namespace.run(
                lambda: [socket.socket(socket.AF_INET, kind) for _ in range(_SPARE_DECOYS)]
            )
        return self._decoys.pop()

    def _put_back(self, decoy: socket.socket) -> None:
        if len(self._decoys) < _SPARE_DECOYS:
            kernel.disconnect(decoy)
            self._decoys.append(decoy)
        else:
            options.reset_on_close(decoy)
            decoy.close()

    def close(self) -> None:
        for decoy in self._decoys:
            decoy.close()


def _agree(sock: socket.socket, consent: bytes) -> None:
    with contextlib.suppress(OSError):  # if the client has gone, the decoy must still be known when it is accepted
        sock.send(consent, socket.MSG_DONTWAIT)
        # Nagle's rule holds the program's first write until the client's last byte has been acknowledged.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
