"""The forwarder's ports: devices, and tunnels to other agents. Like any link, a port drops what it cannot carry."""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable

from hpk.network.device import Device
from hpk.network.handshake import Session
from hpk.network.packets import ETHERNET, MAX_FRAME, SOURCE
from hpk.network.seal import TAG, Seal

Deliver = Callable[[memoryview, bytes], None]  # a frame, and the hop that it came from

BURST = 16  # frames from one device before the other ports get their turn
BACKLOG = 8 << 20  # more than a TCP connection keeps in flight by default, so that one alone loses nothing
_HEADER = 12  # the frame's length, and a VXLAN header


class DevicePort:
    backlog = b""

    def __init__(self, device: Device, hop: bytes) -> None:
        self.fd, self._mac, self._hop = device.fd, device.mac, hop

    def send(self, frame: memoryview) -> None:
        frame[ETHERNET : ETHERNET + 6] = self._mac
        try:  # noqa: SIM105 - suppress() would cost a microsecond for each frame
            os.write(self.fd, frame)
        except OSError:
            pass

    def receive(self, buffer: memoryview, deliver: Deliver) -> None:
        for _ in range(BURST):
            try:
                size = os.readv(self.fd, (buffer,))
            except BlockingIOError:
                return
            deliver(buffer[:size], self._hop)


class Tunnel:
    """VXLAN frames on a TCP stream, each with a length before it and a tag after it."""

    def __init__(self, connection: socket.socket, session: Session) -> None:
        self.fd, self.peer = connection.fileno(), session.peer
        self.backlog = bytearray()
        self._connection = connection
        self._vxlan = b"\x08\0\0\0" + session.network_id + b"\0"
        self._sealing, self._checking = Seal(session.send_key), Seal(session.receive_key)
        self._partial = b""

    def send(self, frame: memoryview) -> None:
        if len(self.backlog) > BACKLOG:
            return
        header = len(frame).to_bytes(4) + self._vxlan
        parts = header, frame, self._sealing.tag(header, frame)
        try:
            sent = 0 if self.backlog else self._connection.sendmsg(parts)
        except OSError:  # if it is broken, `receive` hears of it
            sent = 0
        if sent < _HEADER + len(frame) + TAG:
            self.backlog += b"".join(parts)[sent:]

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self.backlog[: self._connection.send(self.backlog)]

    def receive(self, buffer: memoryview, deliver: Deliver) -> None:
        """Raises OSError if the tunnel has ended or has been tampered with."""
        kept = len(self._partial)
        buffer[:kept] = self._partial
        try:
            end = kept + self._connection.recv_into(buffer[kept:])
        except BlockingIOError:
            return
        if end == kept:
            raise ConnectionError("the other agent hung up")
        at = 0
        while (start := at + _HEADER) <= end:
            stop = start + int.from_bytes(buffer[at : at + 4])
            if stop - start > MAX_FRAME:
                raise ConnectionError("a frame is too long")
            if stop + TAG > end:
                break
            frame = buffer[start:stop]
            if not hmac.compare_digest(self._checking.tag(buffer[at:start], frame), buffer[stop : stop + TAG]):
                raise ConnectionError("a frame is forged or out of order")
            if frame[SOURCE : SOURCE + 4] == self.peer:
                deliver(frame, self.peer)
            at = stop + TAG
        self._partial = bytes(buffer[at:end])

    def close(self) -> None:
        self._connection.close()


Port = DevicePort | Tunnel
