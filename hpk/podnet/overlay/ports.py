"""The forwarder's ports: devices, and tunnels to other agents. Like any link, a port drops what it cannot carry."""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable

from hpk.podnet.handshake import Session
from hpk.podnet.overlay.packets import ETHERNET, MAX_FRAME, SOURCE
from hpk.podnet.overlay.seal import TAG

Deliver = Callable[[memoryview, bytes], None]  # a frame, and the hop that it came from

BURST = 64  # frames from one device before the other ports get their turn
BACKLOG = 8 << 20  # more than a TCP connection keeps in flight by default, so that one alone loses nothing
_HEADER = 12  # the frame's length, and a VXLAN header


class DevicePort:
    backlog = b""

    def __init__(self, fd: int, mac: bytes, hop: bytes) -> None:
        self.fd, self._mac, self._hop = fd, mac, hop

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
            if len(buffer := buffer[size:]) < MAX_FRAME:
                return


class Tunnel:
    """VXLAN frames on a TCP stream, each with a length before it and a tag after it."""

    def __init__(self, connection: socket.socket, session: Session) -> None:
        self.fd, self.peer = connection.fileno(), session.peer
        self.backlog = bytearray()
        self._connection = connection
        self._vxlan = b"\x08\0\0\0" + session.network_id + b"\0"
        self._sending, self._receiving = session.sending, session.receiving
        self._batch: list[bytes | memoryview] = []
        self._batch_size = 0
        self._partial = b""

    def send(self, frame: memoryview) -> None:
        """The frame must stay as it is until `flush`."""
        if len(self.backlog) < BACKLOG:
            self._batch += len(frame).to_bytes(4) + self._vxlan, frame, self._sending.tag(frame)
            self._batch_size += _HEADER + len(frame) + TAG

    def flush(self) -> None:
        """Send the frames in one system call, and keep a copy of what does not fit."""
        batch, size = self._batch, self._batch_size
        self._batch, self._batch_size = [], 0
        try:
            sent = 0 if self.backlog else self._connection.sendmsg(batch)
        except OSError:  # it is full, or the batch has too many parts, or it is broken and `receive` will say so
            sent = 0
        if sent < size:
            for part in batch:
                self.backlog += part[sent:]
                sent = max(sent - len(part), 0)

    def catch_up(self) -> None:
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
            if not start < stop <= start + MAX_FRAME or buffer[at + 4 : start] != self._vxlan:
                raise ConnectionError("a frame has a wrong header")
            if stop + TAG > end:
                break
            frame = buffer[start:stop]
            if not hmac.compare_digest(self._receiving.tag(frame), buffer[stop : stop + TAG]):
                raise ConnectionError("a frame is forged or out of order")
            if frame[SOURCE : SOURCE + 4] == self.peer:
                deliver(frame, self.peer)
            at = stop + TAG
        self._partial = bytes(buffer[at:end])

    def close(self) -> None:
        self._connection.close()


Port = DevicePort | Tunnel
