"""Socket addresses as system calls carry them."""

import socket
import struct

from hpk.traps.calls import TrappedCall

MAPPED = "::ffff:"
_MAPPED_BYTES = bytes(10) + b"\xff\xff"
_FAMILY = struct.Struct("H")
_LONGEST_ADDRESS = 128


def target_of(call: TrappedCall) -> tuple[int, tuple[str, int] | None]:
    """Decode the address of a connect."""
    size = call.integer(2)
    return decode_address(call.read(call.arguments[1], size) if 0 < size <= _LONGEST_ADDRESS else b"")


def name_in(family: int, address: tuple[str, int]) -> tuple[str, int]:
    """An IPv4 address as a socket of that family takes it."""
    return address if family == socket.AF_INET else (MAPPED + address[0], address[1])


def encode_address(family: int, address: tuple[str, int]) -> bytes:
    ip, port = address
    head = _FAMILY.pack(family) + port.to_bytes(2)
    if family == socket.AF_INET:
        return head + socket.inet_aton(ip) + bytes(8)
    ip, _, scope = (ip if ":" in ip else MAPPED + ip).partition("%")
    return head + bytes(4) + socket.inet_pton(family, ip) + struct.pack("I", int(scope or 0))


def decode_address(raw: bytes) -> tuple[int, tuple[str, int] | None]:
    """Return a sockaddr's family, and its address if it is an IPv4 one, plain or mapped."""
    family = _FAMILY.unpack_from(raw)[0] if len(raw) >= 2 else -1
    if family == socket.AF_INET and len(raw) >= 16:
        return family, (socket.inet_ntoa(raw[4:8]), int.from_bytes(raw[2:4]))
    if family == socket.AF_INET6 and len(raw) >= 24 and raw[8:20] == _MAPPED_BYTES:
        return family, (socket.inet_ntoa(raw[20:24]), int.from_bytes(raw[2:4]))
    return family, None
