"""Socket options: those that a switched socket takes over, and those that keep a socket on the overlay."""

import contextlib
import select
import socket
import struct
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from hpk.podnet.fastpath.abi import SO_BINDTOIFINDEX, SO_BUF_LOCK
from hpk.podnet.fastpath.tasks import READ, events_of

_SO_TIMESTAMP, _SO_TIMESTAMPNS, _SO_TIMESTAMPING, _SO_PEEK_OFF, _SO_BUSY_POLL = 29, 35, 37, 42, 46
_SO_MAX_PACING_RATE, _SO_ZEROCOPY, _SO_NETNS_COOKIE, _IP_RECVERR = 47, 60, 71, 11
_TCP_NOTSENT_LOWAT, _TCP_FASTOPEN_CONNECT, _TCP_ULP, _TCP_INQ = 25, 30, 31, 36
_TCP_CLOSE, _IPPROTO_MPTCP = 7, 262

_CARRIED = (
    *((SOL_SOCKET, name) for name in (socket.SO_KEEPALIVE, socket.SO_LINGER, socket.SO_OOBINLINE, socket.SO_RCVLOWAT)),
    *((SOL_SOCKET, name) for name in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO, socket.SO_REUSEADDR)),
    *((SOL_SOCKET, name) for name in (_SO_TIMESTAMP, _SO_TIMESTAMPNS, _SO_TIMESTAMPING, _SO_PEEK_OFF)),
    *((SOL_SOCKET, name) for name in (_SO_BUSY_POLL, _SO_MAX_PACING_RATE, _SO_ZEROCOPY)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_NODELAY, socket.TCP_CORK, socket.TCP_CONGESTION, _TCP_INQ)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)),
    *((IPPROTO_TCP, name) for name in (socket.TCP_USER_TIMEOUT, _TCP_NOTSENT_LOWAT, socket.TCP_LINGER2)),
    *((IPPROTO_IP, name) for name in (socket.IP_TOS, _IP_RECVERR)),
    (SOL_SOCKET, socket.SO_PRIORITY),  # after IP_TOS, which changes it
)
_CARRIED_IPV6 = (*_CARRIED, (IPPROTO_IPV6, socket.IPV6_TCLASS))
_UNUSUAL = ((SOL_SOCKET, SO_BINDTOIFINDEX), (IPPROTO_TCP, _TCP_FASTOPEN_CONNECT), (IPPROTO_TCP, _TCP_ULP))

Changes = list[tuple[int, int, bytes]]


class Options:
    def __init__(self) -> None:
        """Learn the node's defaults. What a pod's sysctls change is then carried over too."""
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
        fixed = get(SOL_SOCKET, SO_BUF_LOCK)  # the other sizes are the kernel's to tune
        for bit, name in ((1, socket.SO_SNDBUF), (2, socket.SO_RCVBUF)):
            if fixed & bit:
                found.append((SOL_SOCKET, name, struct.pack("i", get(SOL_SOCKET, name) // 2)))  # set doubles it
        return found


def apply(sock: socket.socket, changes: Changes) -> None:
    for change in changes:
        with contextlib.suppress(OSError):  # such as a congestion control that the node keeps for root
            sock.setsockopt(*change)


def namespace_of(sock: socket.socket) -> bytes:
    return sock.getsockopt(SOL_SOCKET, _SO_NETNS_COOKIE, 8)


def is_tcp(sock: socket.socket) -> bool:
    """Multipath TCP too: it takes plain connections, and Go listens with it."""
    return (
        sock.getsockopt(SOL_SOCKET, socket.SO_PROTOCOL) in (IPPROTO_TCP, _IPPROTO_MPTCP)
        and sock.getsockopt(SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        and family_of(sock) in (socket.AF_INET, socket.AF_INET6)
    )


def family_of(sock: socket.socket) -> int:
    return sock.getsockopt(SOL_SOCKET, socket.SO_DOMAIN)


def is_fresh(sock: socket.socket) -> bool:
    """Not connected, and with no earlier connection or failure that the next connect must report."""
    idle = sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE
    return idle and events_of(sock.fileno(), READ) == select.POLLHUP


def is_unusual(sock: socket.socket) -> bool:
    multipath = sock.getsockopt(SOL_SOCKET, socket.SO_PROTOCOL) == _IPPROTO_MPTCP
    return multipath or any(any(sock.getsockopt(level, name, 4)) for level, name in _UNUSUAL)


def is_ipv6_only(sock: socket.socket) -> bool:
    try:
        return family_of(sock) == socket.AF_INET6 and bool(sock.getsockopt(IPPROTO_IPV6, socket.IPV6_V6ONLY))
    except OSError:  # multipath sockets of older kernels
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
