"""The kubelet's end of the link, and the TLS listener that it shares with the kubelet's own port."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from hpk.base.errors import HpkError
from hpk.base.tasks import TaskSet
from hpk.link.channel import Channel, LinkError, Outbox, Wire
from hpk.link.tls import CLOSE_SECONDS, TlsIdentity, keep_alive, link_identity
from hpk.model.messages import VERSION, Connected, Dial, Disconnected, Failed, Greeting, Message
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

OPEN_SECONDS = 30
STRANGER_SECONDS = 20
MAX_STRANGERS = 256  # One more drops the oldest.
_MAX_GREETING = 1024


@dataclass
class _Agent:
    channel: Channel
    outbox: Outbox = field(default_factory=Outbox)
    streams: WeakSet[Wire] = field(default_factory=WeakSet)
    awaited: dict[str, asyncio.Future[Channel]] = field(default_factory=dict)  # streams that it was asked to dial


class LinkServer:
    def __init__(self, folder: ClusterFolder) -> None:
        self._tasks = TaskSet()
        self._listener = TlsListener(lambda: Wire(self._on_connect), link_identity(folder, server=True))
        self._agents: dict[str, _Agent] = {}
        self._subscribers: list[Callable[[str, Message], None]] = []

    @property
    def port(self) -> int:
        return self._listener.port

    async def start(self, port: int) -> None:
        await self._listener.start(port)

    def close(self) -> None:
        self._listener.close()
        self._subscribers.clear()
        self._tasks.cancel()

    def subscribe(self, listener: Callable[[str, Message], None]) -> None:
        """The listener gets a pod's UID and its agent's message, or Connected or Disconnected."""
        self._subscribers.append(listener)

    def connected(self, uid: str) -> bool:
        return uid in self._agents

    def send(self, uid: str, message: Message) -> bool:
        """Returns False if the agent is not connected. Never blocks, and promises no delivery."""
        if agent := self._agents.get(uid):
            agent.outbox.put(message)
        return agent is not None

    async def open(self, uid: str, request: Message) -> Channel:
        """Have the agent dial a stream and accept the request. Raises LinkError, with the agent's reason if it refuses.

        The caller must close the channel. After a ConnectRequest, its `relay` carries the bytes.
        """
        channel = await self._dialled(uid)
        try:
            await channel.send_message(request)
            if isinstance(answer := await channel.receive_message(), Failed):
                raise LinkError(answer.error)
        except BaseException:
            channel.wire.abort()
            raise
        return channel

    async def _dialled(self, uid: str) -> Channel:
        agent = self._agents.get(uid)
        if agent is None:
            raise LinkError("the pod's agent is not connected to the kubelet")
        ticket = os.urandom(12).hex()
        agent.awaited[ticket] = asyncio.get_running_loop().create_future()
        agent.outbox.put(Dial(ticket))
        try:
            async with asyncio.timeout(OPEN_SECONDS):
                return await agent.awaited[ticket]
        except TimeoutError:
            raise LinkError(f"the pod's agent did not answer the kubelet within {OPEN_SECONDS} s") from None
        finally:
            del agent.awaited[ticket]

    def _on_connect(self, wire: Wire) -> None:
        self._tasks.spawn(self._serve(Channel(wire)))

    async def _serve(self, channel: Channel) -> None:
        handed_over = False
        try:
            greeting = await channel.receive_message(_MAX_GREETING)
            if not isinstance(greeting, Greeting) or greeting.version != VERSION:
                raise LinkError(f"unexpected greeting {greeting}")
            self._listener.admit(channel.wire.transport)
            if greeting.ticket is None:
                await self._attend(greeting.uid, _Agent(channel))
            else:
                handed_over = self._hand_over(greeting.uid, greeting.ticket, channel)
        except OSError as error:
            log.debug("a link ended: %s", error)
        finally:
            if not handed_over:
                channel.wire.abort()

    def _hand_over(self, uid: str, ticket: str, channel: Channel) -> bool:
        agent = self._agents.get(uid)
        if agent is None or ticket not in agent.awaited or agent.awaited[ticket].done():
            return False
        agent.streams.add(channel.wire)
        agent.awaited[ticket].set_result(channel)
        return True

    async def _attend(self, uid: str, agent: _Agent) -> None:
        wire = agent.channel.wire
        if connection := wire.transport.get_extra_info("socket"):
            keep_alive(connection, always_read=True)
        if stale := self._agents.get(uid):  # The agent noticed the break before the kubelet did.
            stale.channel.wire.abort()
        self._agents[uid] = agent
        self._announce(uid, Connected())
        try:
            await agent.outbox.exchange(agent.channel, lambda message: self._announce(uid, message))
        finally:
            for awaited in agent.awaited.values():
                if not awaited.done():
                    awaited.set_exception(LinkError("the pod's agent has lost its connection to the kubelet"))
            if wire.timed_out:  # Its streams are dead too, but with data in flight TCP takes minutes to say so.
                for stream in list(agent.streams):
                    stream.abort()
            if self._agents.get(uid) is agent:
                del self._agents[uid]
                self._announce(uid, Disconnected())

    def _announce(self, uid: str, message: Message) -> None:
        for subscriber in self._subscribers:
            try:
                subscriber(uid, message)
            except Exception:
                log.exception("handling %s of pod %s", type(message).__name__, uid)


class TlsListener:
    """A TLS port that anyone may dial. Until a caller is admitted, it gets little time and little memory."""

    def __init__(self, protocol: Callable[[], asyncio.Protocol], identity: TlsIdentity) -> None:
        self.port = 0
        self._protocol, self._identity = protocol, identity
        self._strangers: dict[int, tuple[socket.socket, asyncio.TimerHandle]] = {}  # by descriptor, oldest first
        self._tasks = TaskSet()

    async def start(self, port: int, host: str = "") -> None:
        """Listen on that IPv4 address, or else on every address of this host."""
        # asyncio gives each TLS connection a buffer of this size, and its default comes to 256 MB for 1,000 pods.
        asyncio.sslproto.SSLProtocol.max_size = 64 << 10
        try:
            await self._identity.current()
            both = not host and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            server = socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=1024)
        except OSError as error:
            raise HpkError(f"cannot serve TLS on port {port}: {error}") from error
        server.setblocking(False)
        self.port = server.getsockname()[1]
        self._tasks.spawn(self._accept(server)).add_done_callback(lambda _: server.close())

    def admit(self, transport: asyncio.BaseTransport) -> None:
        """The caller has shown who it is."""
        if connection := transport.get_extra_info("socket"):
            self._forget(connection.fileno())

    def close(self) -> None:
        self._tasks.cancel()
        for descriptor in list(self._strangers):
            self._drop(descriptor)

    async def _accept(self, server: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(server)
            except OSError as error:  # As a rule, the process is out of descriptors.
                log.warning("cannot accept a connection on port %d: %s", self.port, error)
                await asyncio.sleep(1)
                continue
            descriptor = connection.fileno()
            self._forget(descriptor)  # A stranger that has left may have had this number.
            if len(self._strangers) >= MAX_STRANGERS:
                self._drop(next(iter(self._strangers)))
            self._strangers[descriptor] = connection, loop.call_later(STRANGER_SECONDS, self._drop, descriptor)
            self._tasks.spawn(self._shake_hands(connection))
            await asyncio.sleep(0)  # sock_accept does not yield to the loop while callers are waiting.

    async def _shake_hands(self, connection: socket.socket) -> None:
        try:
            keep_alive(connection)
            await asyncio.get_running_loop().connect_accepted_socket(
                self._protocol, connection, ssl=await self._identity.current(), ssl_shutdown_timeout=CLOSE_SECONDS
            )
        except OSError as error:
            log.debug("a handshake on port %d failed: %s", self.port, error)

    def _forget(self, descriptor: int) -> None:
        if stranger := self._strangers.pop(descriptor, None):
            stranger[1].cancel()

    def _drop(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            self._strangers[descriptor][0].shutdown(socket.SHUT_RDWR)  # Its transport then closes it.
        self._forget(descriptor)
