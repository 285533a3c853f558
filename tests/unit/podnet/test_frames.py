"""Checksums, the flow table, and a tunnel's framing."""

import contextlib
import os
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.podnet.handshake import Session
from hpk.podnet.overlay import packets, tracker
from hpk.podnet.overlay.tunnels import GmacSeal, HmacSeal, Tunnel

ENDS = st.binary(min_size=12, max_size=12)
PEER = bytes([10, 244, 0, 2])
Seal = type[GmacSeal] | type[HmacSeal]


def total(data: bytes) -> int:
    """RFC 1071's sum."""
    value = sum(word for (word,) in struct.iter_unpack("!H", data + bytes(len(data) % 2)))
    while value >> 16:
        value = (value & 0xFFFF) + (value >> 16)
    return value


def datagram(ends: bytes, data: bytes, offloaded: bool) -> bytearray:
    length = (8 + len(data)).to_bytes(2)
    start = b"\x45\0" + (28 + len(data)).to_bytes(2) + b"\0\1\0\0\x40\x11"
    header = start + (0xFFFF - total(start + ends[:8]) or 0xFFFF).to_bytes(2) + ends[:8]
    pseudo = ends[:8] + b"\0\x11" + length
    checksum = total(pseudo) if offloaded else 0xFFFF - total(pseudo + ends[8:] + length + data) or 0xFFFF
    return bytearray(
        bytes([offloaded]) + bytes(21) + b"\x08\0" + header + ends[8:] + length + checksum.to_bytes(2) + data
    )


@given(ENDS, ENDS, st.binary(max_size=9), st.booleans())
def test_a_translated_packet_is_as_if_built_so(old: bytes, new: bytes, data: bytes, offloaded: bool) -> None:
    frame = datagram(old, data, offloaded)
    packets.translate(memoryview(frame), packets.UDP, old, new)
    assert frame == datagram(new, data, offloaded)


def test_a_full_table_drops_closed_and_idle_flows_before_open_ones() -> None:
    table = tracker.Flows()

    def add(number: int) -> tracker.Way:
        ends = PEER + number.to_bytes(4) + b"\0\1\0\2"
        return table.add((packets.TCP, ends), ends, tracker.OUTSIDE, tracker.POD, number / 1000)

    lasting, closed = add(0), add(1)
    for way in (lasting, closed):
        way.flow.note(way.flow.back, packets.SYN | packets.ACK)
        way.flow.note(way, packets.FIN)
    closed.flow.note(closed.flow.back, packets.FIN)
    for number in range(2, 2 * tracker.CAPACITY):
        add(number)
        assert len(table.ways) <= 2 * tracker.CAPACITY
    assert (lasting.key in table.ways, closed.key in table.ways) == (True, False)


def tunnel(connection: socket.socket, seal: Seal) -> Tunnel:
    connection.setblocking(False)
    return Tunnel(connection, Session(PEER, b"vni", bytes(16), bytes(16), seal is GmacSeal))


def on_the_wire(frames: list[bytearray], seal: Seal) -> bytes:
    near, far = socket.socketpair()
    with near, far:
        sender, wire = tunnel(near, seal), b""
        for frame in frames:
            sender.send(memoryview(frame))
        sender.flush()
        wire = far.recv(1 << 20)
        while sender.backlog:
            sender.catch_up()
            wire += far.recv(1 << 20)
        return wire


def received(wire: bytes, seal: Seal, step: int) -> list[bytes]:
    near, far = socket.socketpair()
    frames: list[bytes] = []
    with near, far, contextlib.suppress(ConnectionError):
        receiver, buffer = tunnel(far, seal), memoryview(bytearray(1 << 18))
        for at in range(0, len(wire), step):
            near.sendall(wire[at : at + step])
            receiver.receive(buffer, lambda frame, _: frames.append(bytes(frame)))
    return frames


@pytest.mark.parametrize("seal", [GmacSeal, HmacSeal])
def test_frames_survive_any_split_and_a_full_socket(seal: Seal) -> None:
    small = [datagram(PEER + bytes(8), os.urandom(size), False) for size in (0, 5, 50)]
    assert received(on_the_wire(small, seal), seal, 1) == small
    large = [datagram(PEER + bytes(8), os.urandom(65507), False) for _ in range(20)]
    assert received(on_the_wire(large, seal), seal, 50_000) == large


@pytest.mark.parametrize("seal", [GmacSeal, HmacSeal])
def test_no_changed_repeated_or_borrowed_frame_gets_through(seal: Seal) -> None:
    wire = on_the_wire([datagram(PEER + bytes(8), b"x", False)], seal)
    assert len(received(wire * 2, seal, 1000)) == 1
    for at in range(len(wire)):
        assert not received(wire[:at] + bytes([wire[at] ^ 1]) + wire[at + 1 :], seal, 1000)
    assert not received(on_the_wire([datagram(bytes(12), b"from another address", False)], seal), seal, 1000)
