"""The agent's end of the link."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.link.channel import VERSION, Channel
from hpk.link.outbox import Outbox
from hpk.link.tls import CLOSE_SECONDS, SERVER_NAME, TlsIdentity, keep_alive
from hpk.link.wire import LinkError, Wire
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, Contact, PodFolder

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3
HANDSHAKE_SECONDS = 20
FIRST_DELAY, LAST_DELAY = 0.1, 5.0
FLUSH_SECONDS = 2
STREAM_FLUSH_SECONDS = 10


class LinkClient:
    def __init__(
        self,
        folder: ClusterFolder | PodFolder,
        uid: str,
        on_message: Callable[[Json], None],
        on_stream: Callable[[Json, Channel], Awaitable[None]],
    ) -> None:
        """`on_message` also hears messages of type "connected" and "disconnected".

        `on_stream` gets a request. It calls `channel.accept()` and serves it, or raises HpkError to refuse.
        """
        cluster = folder.cluster if isinstance(folder, PodFolder) else folder
        name = "link-agent"
        self._identity = TlsIdentity(
            cluster.certificate(name), cluster.key(name), cluster.certificate("link-ca"), server=False
        )
        self._contact, self._uid = cluster.contact, uid
        self._on_message, self._on_stream = on_message, on_stream
        self._outbox = Outbox()
        self._address = "", 0  # the one that worked last
        self._problem = ""  # why the newest dial failed
        self._streams: set[asyncio.Task[None]] = set()

    def send(self, message: Json) -> None:
        """Never blocks. What is in flight when the link breaks is lost, so repeat what matters on "connected"."""
        self._outbox.put(message)

    async def flush(self) -> None:
        """Give unsent messages and open streams a little time to arrive, before the agent exits."""
        if not self._problem:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await self._outbox.emptied.wait()
        if self._streams:
            await asyncio.wait(self._streams, timeout=STREAM_FLUSH_SECONDS)

    async def run(self) -> None:
        clock, delay = asyncio.get_running_loop().time, FIRST_DELAY
        while True:
            try:
                channel = await self._find_kubelet()
            except (OSError, HpkError) as error:
                if str(error) != self._problem:
                    log.warning("no link to the kubelet, so only the state folder carries news: %s", error)
                self._problem = str(error)
            else:
                self._problem, began = "", clock()
                await self._attend(channel)
                if clock() - began > LAST_DELAY:
                    delay = FIRST_DELAY
            await asyncio.sleep(delay * (0.5 + os.urandom(1)[0] / 512))  # so that agents do not redial as one
            delay = min(delay * 2, LAST_DELAY)

    async def _find_kubelet(self) -> Channel:
        contact = read_record(self._contact, Contact)
        if contact is None:
            raise LinkError(f"{self._contact} does not exist")
        problems = []
        for host in sorted(contact.addresses, key=lambda host: host != self._address[0]):
            try:
                channel = await self._dial((host, contact.link_port), {})
            except OSError as error:
                problems.append(f"{host} port {contact.link_port}: {str(error) or 'no answer'}")
            else:
                self._address = host, contact.link_port
                return channel
        raise LinkError("; ".join(problems) or f"{self._contact} names no address")

    async def _dial(self, address: tuple[str, int], hello: Json) -> Channel:
        connection = await _connect(*address)
        try:
            keep_alive(connection, always_read="ticket" not in hello)
            context = self._identity.context()
        except OSError:
            connection.close()
            raise
        _, wire = await asyncio.get_running_loop().create_connection(
            Wire,
            sock=connection,
            ssl=context,
            server_hostname=SERVER_NAME,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
            ssl_shutdown_timeout=CLOSE_SECONDS,
        )
        channel = Channel(wire)
        await channel.send_message({"version": VERSION, "uid": self._uid, **hello})
        return channel

    async def _attend(self, channel: Channel) -> None:
        try:
            self._receive({"type": "connected"})
            await self._outbox.exchange(channel, self._receive)
        except LinkError as error:
            log.info("the link to the kubelet ended: %s", error)
            self._receive({"type": "disconnected"})
        finally:
            channel.close()

    def _receive(self, message: Json) -> None:
        if message["type"] == "dial":
            task = asyncio.create_task(self._serve_stream(str(message.get("ticket"))))
            self._streams.add(task)
            task.add_done_callback(self._streams.discard)
            return
        try:
            self._on_message(message)
        except Exception:
            log.exception("handling a %s message", message["type"])

    async def _serve_stream(self, ticket: str) -> None:
        try:
            channel = await self._dial(self._address, {"ticket": ticket})
        except OSError as error:
            log.warning("cannot open a stream to the kubelet: %s", error)
            return
        try:
            try:
                await self._on_stream(await channel.receive_message(), channel)
            except HpkError as error:
                await channel.send_message({"error": str(error)})
            # To close with input unread would reset the connection, and lose output that is still on its way.
            while await channel.wire.read():
                pass
        except LinkError:
            pass
        except Exception:
            log.exception("serving a stream")
        finally:
            channel.close()


async def _connect(host: str, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        connection.setblocking(False)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
    except BaseException:
        connection.close()
        raise
    return connection
