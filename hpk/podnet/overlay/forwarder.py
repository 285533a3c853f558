"""The thread that moves a pod's frames between ports, which are devices and tunnels. tracker.py says where each goes.

It never waits for the event loop, which may be stuck on a shared disk.
"""

import asyncio
import collections
import contextlib
import logging
import math
import mmap
import os
import select
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from hpk.base.errors import HpkError
from hpk.base.shortage import start_thread_soon
from hpk.podnet.directory import UnknownError
from hpk.podnet.overlay.packets import ETHERNET, MAX_FRAME, Key
from hpk.podnet.overlay.tracker import POD, Decide, Queues, Tracker
from hpk.podnet.overlay.tunnels import Deliver, Tunnel
from hpk.podnet.router import Router

log = logging.getLogger(__name__)

T = TypeVar("T")

BUFFER = 512 << 10
BURST = 64  # After this many frames from one device, the other ports get their turn.
RETRY_PAUSE = 0.5
QUIET, LINGER = 0.05, 2  # Closing waits for QUIET seconds without traffic, but no longer than LINGER.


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


Port = DevicePort | Tunnel


class Forwarder:
    """`open_port` runs on the event loop. Other threads reach the forwarder's state only through `post`."""

    def __init__(
        self, pod: DevicePort, router: Router, gateway_ip: str, open_port: Callable[[bytes], Awaitable[Port]]
    ) -> None:
        self.tracker = Tracker(router, gateway_ip, self._emit, self._defer)
        self._router, self._open_port = router, open_port
        self._loop = asyncio.get_running_loop()
        self._by_hop: dict[bytes, Port] = {}
        self._by_fd: dict[int, Port] = {}
        self._waiting = Queues[bytes]()  # Frames wait here until their hop's port is open.
        self._last_warning = ""
        self._unflushed: set[Tunnel] = set()
        self._posted: collections.deque[Callable[[], object]] = collections.deque()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll = select.epoll()
        self._poll.register(self._wakeup, select.EPOLLIN)
        self._running = True
        self.tracker.now = self._idle_since = time.monotonic()
        self.attach(POD, pod)
        self._forwarding = threading.Lock()  # held by the thread for as long as it runs
        start_thread_soon(self._run)  # Frames wait in the device meanwhile.

    def post(self, work: Callable[[], object]) -> None:
        self._posted.append(work)
        os.eventfd_write(self._wakeup, 1)

    def attach(self, hop: bytes, port: Port | None) -> None:
        """When two pods dial each other at once, both tunnels are read, and the later one is written to."""
        frames = self._waiting.take(hop)
        if port:
            if port.fd not in self._by_fd:
                self._poll.register(port.fd, select.EPOLLIN)
            self._by_hop[hop] = self._by_fd[port.fd] = port
            for frame, _ in frames:
                self._emit(frame, hop)

    def forget(self, hop: bytes) -> None:
        """Have the hop's port opened again when it is next needed."""
        self._by_hop.pop(hop, None)

    async def close(self) -> None:
        """A program may exit with unsent data in its sockets, so first wait for the traffic to end."""
        deadline = time.monotonic() + LINGER
        while self._busy() and time.monotonic() < deadline:
            await asyncio.sleep(QUIET / 2)
        self._running = False
        self.post(lambda: None)
        with self._forwarding:
            for port in self._by_fd.values():
                if isinstance(port, Tunnel):
                    port.close()
            self._poll.close()

    def _busy(self) -> bool:
        """Looks in the order in which a frame travels: unread in a port, then queued, or being forwarded now."""
        unsent = [
            self._poll.poll(0),
            self._waiting.frames,
            self.tracker.held.frames,
            *(port.backlog for port in list(self._by_fd.values())),
        ]
        return any(unsent) or time.monotonic() - self._idle_since < QUIET

    def _run(self) -> None:
        with self._forwarding:
            self._forward_frames()

    def _forward_frames(self) -> None:
        buffer = memoryview(mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE))  # Only the pages in use take memory.
        while self._running:
            events = self._poll.poll()
            self.tracker.now, self._idle_since = time.monotonic(), math.inf  # It is not idle while it forwards.
            for fd, event in events:
                try:
                    if port := self._by_fd.get(fd):
                        self._serve(port, event, buffer)
                    elif fd == self._wakeup:
                        self._do_posted()
                except Exception:
                    log.exception("forwarding a frame")
                while self._unflushed:
                    self._flush(self._unflushed.pop())
            self._idle_since = time.monotonic()

    def _flush(self, tunnel: Tunnel) -> None:
        stalled = bool(tunnel.backlog)
        tunnel.flush()
        if tunnel.backlog and not stalled:
            self._poll.modify(tunnel.fd, select.EPOLLIN | select.EPOLLOUT)

    def _do_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()
        os.eventfd_read(self._wakeup)
        if self._posted:
            os.eventfd_write(self._wakeup, 1)

    def _serve(self, port: Port, event: int, buffer: memoryview) -> None:
        try:
            if event != select.EPOLLOUT:
                port.receive(buffer, self.tracker.deliver)
            if event & select.EPOLLOUT and isinstance(port, Tunnel):
                port.catch_up()
                if not port.backlog:
                    self._poll.modify(port.fd, select.EPOLLIN)
        except OSError as error:
            log.debug("a port has ended: %s", error)
            self._poll.unregister(port.fd)
            del self._by_fd[port.fd]
            if isinstance(port, Tunnel):
                port.close()
                if self._by_hop.get(port.peer) is port:
                    self.forget(port.peer)

    def _emit(self, frame: memoryview, hop: bytes) -> None:
        if port := self._by_hop.get(hop):
            port.send(frame)
            if isinstance(port, Tunnel):
                self._unflushed.add(port)
        elif self._waiting.put(hop, frame):
            self._on_loop(lambda: self._open_port(hop), lambda port: self.attach(hop, port))

    def _defer(self, key: Key, decide: Decide) -> None:
        self._on_loop(lambda: self._router.settle(decide), lambda verdict: self.tracker.resume(key, verdict))

    def _on_loop(self, work: Callable[[], Awaitable[T]], then: Callable[[T | None], None]) -> None:
        """Run `work` on the event loop, and pass its result, or None if it failed, to `then` on this thread."""

        async def run() -> None:
            result = None
            try:
                with contextlib.suppress(UnknownError):
                    result = await work()
            except (OSError, HpkError) as error:
                if str(error) != self._last_warning:
                    self._last_warning = str(error)
                    log.warning("%s", error)
                await asyncio.sleep(RETRY_PAUSE)  # Without a pause, each frame would try again.
            finally:
                self.post(lambda: then(result))

        asyncio.run_coroutine_threadsafe(run(), self._loop)
