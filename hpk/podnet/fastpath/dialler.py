"""Node-to-node connections to other agents."""

import errno
import select
import socket
import time

from hpk.podnet.fastpath import handshake, options
from hpk.podnet.fastpath.addresses import MAPPED
from hpk.podnet.fastpath.context import PATIENCE
from hpk.podnet.fastpath.handshake import Address
from hpk.podnet.fastpath.tasks import Task, events_of

_IN_A_ROW = 0.02  # seconds


class Dialler:
    """When a program connects to one pod many times in a row, the next connection is begun before it asks."""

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
        nonce = yield from handshake.receive(sock, handshake.NONCE_SIZE, PATIENCE)
        # Until connect has reported success, a reset would leave the socket free to connect elsewhere.
        sock.connect(_name(agent, family))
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
            options.confine(sock, self._interface)
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            if (code := sock.connect_ex(_name(agent, family))) != errno.EINPROGRESS:
                raise OSError(code, f"cannot reach {agent}")
        except OSError:
            sock.close()
            raise
        return sock


def _name(agent: Address, family: int) -> Address:
    return agent if family == socket.AF_INET else (MAPPED + agent[0], agent[1])
