"""The agent's end of the link."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.tasks import TaskSet, now
from hpk.link.channel import Channel, LinkError, Outbox, Wire
from hpk.link.tls import CLOSE_SECONDS, SERVER_NAME, keep_alive, link_identity
from hpk.model.messages import VERSION, Connected, Dial, Disconnected, Failed, Greeting, Message
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, Contact

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3
HANDSHAKE_SECONDS = 20
FIRST_DELAY, LAST_DELAY = 0.1, 5.0
FLUSH_SECONDS = 2
STREAM_FLUSH_SECONDS = 10

Serve = Callable[[Message | None, Channel], Awaitable[None]]


class LinkClient:
    def __init__(
        self, folder: ClusterFolder, uid: str, on_message: Callable[[Message], None], on_stream: Serve
    ) -> None:
        """`on_message` also hears Connected and Disconnected.

        `on_stream` gets a request, or None for an unknown one. It sends Accepted and serves it, or raises HpkError.
        """
        self._identity = link_identity(folder, server=False)
        self._contact, self._uid = folder.contact, uid
        self._on_message, self._on_stream = on_message, on_stream
        self._outbox = Outbox()
        self._address = "", 0  # the one that worked last
        self._problem = ""  # why the newest dial failed
        self._streams = TaskSet()

    def send(self, message: Message) -> None:
        """Never blocks. What is in flight when the link breaks is lost, so repeat what matters on Connected."""
        self._outbox.put(message)

    async def flush(self) -> None:
        """Give unsent messages and open streams a little time to arrive, before the agent exits."""
        if not self._problem:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await self._outbox.emptied.wait()
        await self._streams.wait(STREAM_FLUSH_SECONDS)

    async def run(self) -> None:
        backoff = Backoff(FIRST_DELAY, LAST_DELAY)
        while True:
            try:
                channel = await self._find_kubelet()
            except (OSError, HpkError) as error:
                if str(error) != self._problem:
                    log.warning("no link to the kubelet, so only the state folder carries news: %s", error)
                self._problem = str(error)
            else:
                self._problem, began = "", now()
                await self._attend(channel)
                if now() - began > LAST_DELAY:
                    backoff.reset()
            await asyncio.sleep(backoff.next() * (0.5 + os.urandom(1)[0] / 512))  # Agents must not all redial at once.

    async def _find_kubelet(self) -> Channel:
        contact = read_record(self._contact, Contact)
        if contact is None:
            raise LinkError(f"{self._contact} does not exist")
        problems = []
        for host in sorted(contact.addresses, key=lambda host: host != self._address[0]):
            try:
                channel = await self._dial((host, contact.link_port))
            except OSError as error:
                problems.append(f"{host} port {contact.link_port}: {str(error) or 'no answer'}")
            else:
                self._address = host, contact.link_port
                return channel
        raise LinkError("; ".join(problems) or f"{self._contact} names no address")

    async def _dial(self, address: tuple[str, int], ticket: str | None = None) -> Channel:
        connection = await _connect(*address)
        try:
            keep_alive(connection, always_read=ticket is None)
            context = await self._identity.current()
        except BaseException:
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
        await channel.send_message(Greeting(VERSION, self._uid, ticket))
        return channel

    async def _attend(self, channel: Channel) -> None:
        try:
            self._receive(Connected())
            await self._outbox.exchange(channel, self._receive)
        except LinkError as error:
            log.info("the link to the kubelet ended: %s", error)
            self._receive(Disconnected())
        finally:
            channel.close()

    def _receive(self, message: Message) -> None:
        if isinstance(message, Dial):
            self._streams.spawn(self._serve_stream(message.ticket))
            return
        try:
            self._on_message(message)
        except Exception:
            log.exception("handling %s", type(message).__name__)

    async def _serve_stream(self, ticket: str) -> None:
        try:
            channel = await self._dial(self._address, ticket)
        except OSError as error:
            log.warning("cannot open a stream to the kubelet: %s", error)
            return
        try:
            try:
                await self._on_stream(await channel.receive_message(), channel)
            except HpkError as error:
                await channel.send_message(Failed(str(error)))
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
