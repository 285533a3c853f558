"""Socket addresses as programs see them, and the ones that switched sockets must appear to have."""

import os
import select
import socket
import struct
from dataclasses import dataclass

from hpk.podnet.fastpath.handshake import Address

MAPPED = "::ffff:"
_MAPPED_BYTES = bytes(10) + b"\xff\xff"
_FAMILY = struct.Struct("H")
_FIRST_SWEEP = 1024


def encode(family: int, address: Address) -> bytes:
    ip, port = address
    head = _FAMILY.pack(family) + port.to_bytes(2)
    if family == socket.AF_INET:
        return head + socket.inet_aton(ip) + bytes(8)
    ip, _, scope = (ip if ":" in ip else MAPPED + ip).partition("%")
    return head + bytes(4) + socket.inet_pton(family, ip) + struct.pack("I", int(scope or 0))


def decode(raw: bytes) -> tuple[int, Address | None]:
    """The family, and the address if it is an IPv4 one, plain or mapped."""
    family = _FAMILY.unpack_from(raw)[0] if len(raw) >= 2 else -1
    if family == socket.AF_INET and len(raw) >= 16:
        return family, (socket.inet_ntoa(raw[4:8]), int.from_bytes(raw[2:4]))
    if family == socket.AF_INET6 and len(raw) >= 24 and raw[8:20] == _MAPPED_BYTES:
        return family, (socket.inet_ntoa(raw[20:24]), int.from_bytes(raw[2:4]))
    return family, None


def plain(name: tuple[str, int] | tuple[str, int, int, int]) -> Address:
    if len(name) == 4 and name[3]:  # link-local
        return f"{name[0]}%{name[3]}", name[1]
    return name[0].removeprefix(MAPPED), name[1]


@dataclass(slots=True)
class Names:
    family: int
    local: Address
    peer: Address
    announced: bool = True  # connect has returned 0, so the next one fails with EISCONN


class Switched:
    """The names of the sockets that we gave to programs.

    Nothing tells us when one is closed, and a descriptor of ours would keep it open. An epoll set does not, and
    drops a socket when it goes, so the set says which entries are still needed.
    """

    def __init__(self) -> None:
        self._names: dict[int, Names] = {}
        self._alive = select.epoll()
        self._sweep_at = _FIRST_SWEEP

    def __len__(self) -> int:
        return len(self._names)

    def add(self, sock: socket.socket, names: Names) -> None:
        if len(self._names) >= self._sweep_at:
            self._sweep()
        self._alive.register(sock, select.EPOLLONESHOT)
        self._names[os.fstat(sock.fileno()).st_ino] = names

    def find(self, sock: socket.socket) -> Names | None:
        return self._names.get(os.fstat(sock.fileno()).st_ino)

    def close(self) -> None:
        self._alive.close()

    def _sweep(self) -> None:
        with open(f"/proc/thread-self/fdinfo/{self._alive.fileno()}", "rb") as info:
            alive = {int(line.partition(b" ino:")[2].split()[0], 16) for line in info if line.startswith(b"tfd:")}
        self._names = {inode: names for inode, names in self._names.items() if inode in alive}
        self._sweep_at = _FIRST_SWEEP + 2 * len(self._names)
