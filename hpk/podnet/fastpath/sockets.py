"""What makes a switched socket pass for the program's own: its addresses and its options."""

import contextlib
import os
import select
import socket
import struct
from dataclasses import dataclass
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from hpk.podnet.fastpath.kernel import SO_BINDTOIFINDEX, SO_BUF_LOCK
from hpk.podnet.fastpath.loop import READ, events_of
from hpk.podnet.fastpath.sockaddr import MAPPED
from hpk.podnet.handshake import Address
from hpk.traps.numbers import TCP_CLOSE

_FIRST_SWEEP = 1024

_SO_TIMESTAMP, _SO_TIMESTAMPNS, _SO_TIMESTAMPING, _SO_PEEK_OFF, _SO_BUSY_POLL = 29, 35, 37, 42, 46
_SO_MAX_PACING_RATE, _SO_ZEROCOPY, _SO_NETNS_COOKIE, _IP_RECVERR = 47, 60, 71, 11
_TCP_NOTSENT_LOWAT, _TCP_FASTOPEN_CONNECT, _TCP_ULP, _TCP_INQ = 25, 30, 31, 36
_IPPROTO_MPTCP = 262

_CARRIED = (
    *((SOL_SOCKET, name) for name in (socket.SO_KEEPALIVE, socket.SO_LINGER, socket.SO_OOBINLINE, socket.SO_RCVLOWAT)),
    *((SOL_SOCKET, name) for name in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO, socket.SO_REUSEADDR)),
    *((SOL_SOCKET, name) for name in (_SO_TIMESTAMP, _SO_TIMESTAMPNS, _SO_TIMESTAMPING, _SO_PEEK_OFF)),
    *((SOL_SOCKET, name) for name in (_SO_BUSY_POLL, _SO_MAX_PACING_RATE, _SO_ZEROCOPY)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_NODELAY, socket.TCP_CORK, socket.TCP_CONGESTION, _TCP_INQ)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_USER_TIMEOUT, _TCP_NOTSENT_LOWAT, socket.TCP_LINGER2)),
    *((IPPROTO_IP, name) for name in (socket.IP_TOS, _IP_RECVERR)),
    (SOL_SOCKET, socket.SO_PRIORITY),  # This must follow IP_TOS, which changes it.
)
_CARRIED_IPV6 = (*_CARRIED, (IPPROTO_IPV6, socket.IPV6_TCLASS))
_OVERLAY_ONLY = ((SOL_SOCKET, SO_BINDTOIFINDEX), (IPPROTO_TCP, _TCP_FASTOPEN_CONNECT), (IPPROTO_TCP, _TCP_ULP))

Changes = list[tuple[int, int, bytes]]


def plain_address(name: tuple[str, int] | tuple[str, int, int, int]) -> Address:
    if len(name) == 4 and name[3]:  # A link-local address keeps its scope.
        return f"{name[0]}%{name[3]}", name[1]
    return name[0].removeprefix(MAPPED), name[1]


@dataclass(slots=True)
class SocketNames:
    family: int
    local: Address
    peer: Address
    announced: bool = True  # Once connect has returned 0, the next one must fail with EISCONN.


class SwitchedSockets:
    """Remembers the pod addresses that each switched socket must appear to have.

    Nothing tells us when one is closed, and a descriptor of ours would keep it open. An epoll set does not, and
    drops a socket when it goes, so the set says which entries are still needed.
    """

    def __init__(self) -> None:
        self._names: dict[int, SocketNames] = {}
        self._alive = select.epoll()
        self._sweep_at = _FIRST_SWEEP

    def __len__(self) -> int:
        return len(self._names)

    def add(self, sock: socket.socket, names: SocketNames) -> None:
        if len(self._names) >= self._sweep_at:
            self._sweep()
        self._alive.register(sock, select.EPOLLONESHOT)
        self._names[os.fstat(sock.fileno()).st_ino] = names

    def find(self, sock: socket.socket) -> SocketNames | None:
        return self._names.get(os.fstat(sock.fileno()).st_ino)

    def close(self) -> None:
        self._alive.close()

    def _sweep(self) -> None:
        with open(f"/proc/thread-self/fdinfo/{self._alive.fileno()}", "rb") as info:
            alive = {int(line.partition(b" ino:")[2].split()[0], 16) for line in info if line.startswith(b"tfd:")}
        self._names = {inode: names for inode, names in self._names.items() if inode in alive}
        self._sweep_at = _FIRST_SWEEP + 2 * len(self._names)


class CarriedOptions:
    def __init__(self) -> None:
        """Compare with the node's defaults, not the pod's, so that the effect of a pod's sysctls is carried over."""
        self._defaults: dict[tuple[int, int], bytes] = {(IPPROTO_IPV6, socket.IPV6_TCLASS): bytes(4)}
        with socket.socket() as fresh:
            for option in _CARRIED:
                with contextlib.suppress(OSError):
                    self._defaults[option] = fresh.getsockopt(*option, 16)
        self._ipv4 = [(*option, self._defaults[option]) for option in _CARRIED if option in self._defaults]
        self._ipv6 = [(*option, self._defaults[option]) for option in _CARRIED_IPV6 if option in self._defaults]

    def changes(self, sock: socket.socket, family: int) -> Changes:
        get = sock.getsockopt
        known = self._ipv6 if family == socket.AF_INET6 else self._ipv4
        found = [(level, name, value) for level, name, usual in known if (value := get(level, name, 16)) != usual]
        fixed = get(SOL_SOCKET, SO_BUF_LOCK)  # Buffer sizes that the program did not set are the kernel's to tune.
        for bit, name in ((1, socket.SO_SNDBUF), (2, socket.SO_RCVBUF)):
            if fixed & bit:
                found.append((SOL_SOCKET, name, struct.pack("i", get(SOL_SOCKET, name) // 2)))  # Setting doubles it.
        return found


def apply_options(sock: socket.socket, changes: Changes) -> None:
    for change in changes:
        with contextlib.suppress(OSError):  # The node may reserve a value, such as a congestion control, for root.
            sock.setsockopt(*change)


def namespace_of(sock: socket.socket) -> bytes:
    return sock.getsockopt(SOL_SOCKET, _SO_NETNS_COOKIE, 8)


def is_tcp(sock: socket.socket) -> bool:
    """Multipath TCP counts too, because it accepts plain connections and Go listens with it."""
    return (
        sock.getsockopt(SOL_SOCKET, socket.SO_PROTOCOL) in (IPPROTO_TCP, _IPPROTO_MPTCP)
        and sock.getsockopt(SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        and family_of(sock) in (socket.AF_INET, socket.AF_INET6)
    )


def family_of(sock: socket.socket) -> int:
    return sock.getsockopt(SOL_SOCKET, socket.SO_DOMAIN)


def is_fresh(sock: socket.socket) -> bool:
    """A fresh socket is not connected, and has no earlier connection or failure that the next connect must report."""
    idle = sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 1)[0] == TCP_CLOSE
    return idle and events_of(sock.fileno(), READ) == select.POLLHUP


def needs_overlay(sock: socket.socket) -> bool:
    multipath = sock.getsockopt(SOL_SOCKET, socket.SO_PROTOCOL) == _IPPROTO_MPTCP
    return multipath or any(any(sock.getsockopt(level, name, 4)) for level, name in _OVERLAY_ONLY)


def is_ipv6_only(sock: socket.socket) -> bool:
    try:
        return family_of(sock) == socket.AF_INET6 and bool(sock.getsockopt(IPPROTO_IPV6, socket.IPV6_V6ONLY))
    except OSError:  # Multipath sockets of older kernels lack the option.
        return False


def receive_timeout(sock: socket.socket) -> float | None:
    seconds, microseconds = struct.unpack("ll", sock.getsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, 16))
    return seconds + microseconds / 1e6 or None


def lingers(sock: socket.socket) -> bool:
    return all(struct.unpack("ii", sock.getsockopt(SOL_SOCKET, socket.SO_LINGER, 8)))


def reset_on_close(sock: socket.socket) -> None:
    sock.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def confine(sock: socket.socket, interface: int) -> None:
    """Tie a socket of the node to one interface. Without privilege on the node, that cannot be undone.

    Trapping connect cannot keep a program from using the socket to reach the node's loopback: another thread can
    change the call's descriptor once we have let it proceed.
    """
    sock.setsockopt(SOL_SOCKET, SO_BINDTOIFINDEX, interface)
