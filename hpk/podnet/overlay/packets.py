"""Reads and rewrites the headers of a frame: a virtio header, Ethernet, IPv4, and TCP, UDP or ICMP."""

import struct

ICMP, TCP, UDP = 1, 6, 17
NAMES = {ICMP: "ICMP", TCP: "TCP", UDP: "UDP"}
FIN, SYN, RST, ACK = 0x1, 0x2, 0x4, 0x10

# These are offsets in a frame.
ETHERNET = 10
IP = ETHERNET + 14
SOURCE = IP + 12
PAYLOAD = IP + 20
TCP_SEQUENCE, TCP_FLAGS = PAYLOAD + 4, PAYLOAD + 13
MAX_FRAME = IP + 65535

MORE_FRAGMENTS, FRAGMENT_OFFSET = 0x2000, 0x1FFF
# This reads the EtherType with the IP version and header length, the fragment field, the protocol, and the ends.
HEAD = struct.Struct(f"!{IP - 2}x3s5xHxB2x12s")
PLAIN_IPV4 = b"\x08\x00\x45"
MIN_LENGTH = {ICMP: PAYLOAD + 8, UDP: PAYLOAD + 8, TCP: PAYLOAD + 20}

Key = tuple[int, bytes]  # the protocol, and the ends: source and destination address, source and destination port

_NEEDS_CHECKSUM = 0x1  # With this virtio flag, the checksum field holds only the sum of the pseudo-header.
_CHECKSUM = {TCP: PAYLOAD + 16, UDP: PAYLOAD + 6}
_ECHO = 0, 8
_ERRORS = 3, 11, 12
_QUOTED = PAYLOAD + 8  # the packet that an ICMP error is about


def mirrored(ends: bytes) -> bytes:
    return ends[4:8] + ends[:4] + ends[10:] + ends[8:10]


def echo_key(frame: memoryview) -> Key | None:
    """Return the key of a ping or its reply, in which the ping's id stands in for both ports."""
    if frame[PAYLOAD] not in _ECHO:
        return None
    return ICMP, bytes(frame[SOURCE:PAYLOAD]) + bytes(frame[PAYLOAD + 4 : PAYLOAD + 6]) * 2


def error_key(frame: memoryview) -> Key | None:
    """An ICMP error travels as an answer to the packet that it quotes, so return the key of such an answer."""
    if frame[PAYLOAD] not in _ERRORS or len(frame) < _QUOTED + 28:
        return None
    quoted = bytes(frame[_QUOTED : _QUOTED + 28])
    return quoted[9], mirrored(quoted[12:20] + quoted[24:26] * 2 if quoted[9] == ICMP else quoted[12:24])


def translate(frame: memoryview, protocol: int, old: bytes, new: bytes) -> None:
    """Give a TCP or UDP packet new ends."""
    change = translate_addresses(frame, new)
    frame[PAYLOAD : PAYLOAD + 4] = new[8:]
    at = _CHECKSUM[protocol]
    if frame[0] & _NEEDS_CHECKSUM:
        _add(frame, at, change)
    elif protocol == TCP or frame[at] or frame[at + 1]:  # In UDP, zero means that there is no checksum.
        _add(frame, at, int.from_bytes(old) - int.from_bytes(new))


def translate_addresses(frame: memoryview, new: bytes) -> int:
    """Set new addresses, and return the change in their sum. Modulo 65535, bytes read as a number equal their sum."""
    change = int.from_bytes(new[:8]) - int.from_bytes(frame[SOURCE:PAYLOAD])
    frame[SOURCE:PAYLOAD] = new[:8]
    _add(frame, IP + 10, -change)
    return change


def translate_error(frame: memoryview, new: bytes) -> None:
    """Rewrite an ICMP error so that it quotes the packet as it was sent, before translation."""
    translate_addresses(frame, new)
    frame[_QUOTED + 12 : _QUOTED + 24] = mirrored(new)
    _sum_anew(frame[_QUOTED : _QUOTED + 20], 10)
    _sum_anew(frame[PAYLOAD:], 2)


def _add(frame: memoryview, at: int, change: int) -> None:
    frame[at : at + 2] = ((int.from_bytes(frame[at : at + 2]) + change) % 0xFFFF or 0xFFFF).to_bytes(2)


def _sum_anew(part: memoryview, at: int) -> None:
    part[at : at + 2] = b"\0\0"
    _add(part, at, -(int.from_bytes(part) << 8 * (len(part) % 2)))
