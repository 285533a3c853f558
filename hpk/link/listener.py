"""A TLS port that anyone may dial. Until a caller is admitted, it gets little time and little memory."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.link.tls import CLOSE_SECONDS, keep_alive

log = logging.getLogger(__name__)

STRANGER_SECONDS = 20
MAX_STRANGERS = 256  # one more drops the oldest


class Listener:
    def __init__(self, protocol: Callable[[], asyncio.Protocol], context: Callable[[], ssl.SSLContext]) -> None:
        self.port = 0
        self._protocol, self._context = protocol, context
        self._strangers: dict[int, tuple[socket.socket, asyncio.TimerHandle]] = {}  # by descriptor, oldest first
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, port: int, host: str = "") -> None:
        """Listen on that IPv4 address, or else on every address of this host."""
        # asyncio gives each TLS connection a buffer of this size, and its default comes to 256 MB for 1,000 pods.
        asyncio.sslproto.SSLProtocol.max_size = 64 << 10
        try:
            self._context()
            both = not host and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            server = socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=1024)
        except OSError as error:
            raise HpkError(f"cannot serve TLS on port {port}: {error}") from error
        server.setblocking(False)
        self.port = server.getsockname()[1]
        self._keep(asyncio.create_task(self._accept(server))).add_done_callback(lambda _: server.close())

    def admit(self, transport: asyncio.BaseTransport) -> None:
        """The caller has shown who it is."""
        if connection := transport.get_extra_info("socket"):
            self._forget(connection.fileno())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for descriptor in list(self._strangers):
            self._drop(descriptor)

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, server: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(server)
            except OSError as error:  # out of descriptors, as a rule
                log.warning("cannot accept a connection on port %d: %s", self.port, error)
                await asyncio.sleep(1)
                continue
            descriptor = connection.fileno()
            self._forget(descriptor)  # a stranger that has left had this number
            if len(self._strangers) >= MAX_STRANGERS:
                self._drop(next(iter(self._strangers)))
            self._strangers[descriptor] = connection, loop.call_later(STRANGER_SECONDS, self._drop, descriptor)
            self._keep(asyncio.create_task(self._shake_hands(connection)))
            await asyncio.sleep(0)  # sock_accept does not yield while callers wait

    async def _shake_hands(self, connection: socket.socket) -> None:
        try:
            keep_alive(connection)
            await asyncio.get_running_loop().connect_accepted_socket(
                self._protocol, connection, ssl=self._context(), ssl_shutdown_timeout=CLOSE_SECONDS
            )
        except OSError as error:
            log.debug("a handshake on port %d failed: %s", self.port, error)

    def _forget(self, descriptor: int) -> None:
        if stranger := self._strangers.pop(descriptor, None):
            stranger[1].cancel()

    def _drop(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            self._strangers[descriptor][0].shutdown(socket.SHUT_RDWR)  # its transport then closes it
        self._forget(descriptor)
