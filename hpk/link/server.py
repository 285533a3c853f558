"""The kubelet's end of the link."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from hpk.base.records import Json
from hpk.link.channel import VERSION, Channel
from hpk.link.listener import Listener
from hpk.link.outbox import Outbox
from hpk.link.tls import TlsIdentity, keep_alive
from hpk.link.wire import LinkError, Wire
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

OPEN_SECONDS = 30
_MAX_HELLO = 1024


@dataclass
class _Agent:
    channel: Channel
    outbox: Outbox = field(default_factory=Outbox)
    streams: WeakSet[Wire] = field(default_factory=WeakSet)
    awaited: dict[str, asyncio.Future[Channel]] = field(default_factory=dict)  # streams that it was asked to dial


class LinkServer:
    def __init__(self, folder: ClusterFolder) -> None:
        name = "link-server"
        identity = TlsIdentity(folder.certificate(name), folder.key(name), folder.certificate("link-ca"), server=True)
        self._listener = Listener(lambda: Wire(self._on_connect), identity.context)
        self._agents: dict[str, _Agent] = {}
        self._subscribers: list[Callable[[str, Json], None]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def port(self) -> int:
        return self._listener.port

    async def start(self, port: int) -> None:
        self._listener.start(port)

    def close(self) -> None:
        self._listener.close()
        self._subscribers.clear()
        for task in self._tasks:
            task.cancel()

    def subscribe(self, listener: Callable[[str, Json], None]) -> None:
        """The listener gets a pod's UID and its agent's message, or one of type "connected" or "disconnected"."""
        self._subscribers.append(listener)

    def connected(self, uid: str) -> bool:
        return uid in self._agents

    def send(self, uid: str, message: Json) -> bool:
        """False if the agent is not connected. Never blocks, and promises no delivery."""
        if agent := self._agents.get(uid):
            agent.outbox.put(message)
        return agent is not None

    async def open(self, uid: str, request: Json) -> Channel:
        """Have the agent dial a stream and accept the request. Raises LinkError, with the agent's reason if it refuses.

        The caller must close the channel. After {"kind": "connect", "host", "port"}, hpk.link.relay carries the bytes.
        """
        channel = await self._dialled(uid)
        try:
            await channel.send_message(request)
            if reason := (await channel.receive_message()).get("error"):
                raise LinkError(reason)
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
        agent.outbox.put({"type": "dial", "ticket": ticket}, key=ticket)
        try:
            async with asyncio.timeout(OPEN_SECONDS):
                return await agent.awaited[ticket]
        except TimeoutError:
            raise LinkError(f"the pod's agent did not answer the kubelet within {OPEN_SECONDS} s") from None
        finally:
            del agent.awaited[ticket]

    def _on_connect(self, wire: Wire) -> None:
        task = asyncio.create_task(self._serve(Channel(wire)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, channel: Channel) -> None:
        handed_over = False
        try:
            hello = await channel.receive_message(_MAX_HELLO)
            uid = hello.get("uid")
            if hello.get("version") != VERSION or not isinstance(uid, str):
                raise LinkError(f"unexpected greeting {hello}")
            self._listener.admit(channel.wire.transport)
            if "ticket" in hello:
                handed_over = self._hand_over(uid, str(hello["ticket"]), channel)
            else:
                await self._attend(uid, _Agent(channel))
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
        if stale := self._agents.get(uid):  # the agent noticed the break first
            stale.channel.wire.abort()
        self._agents[uid] = agent
        self._announce(uid, {"type": "connected"})
        try:
            await agent.outbox.exchange(agent.channel, lambda message: self._announce(uid, message))
        finally:
            for awaited in agent.awaited.values():
                if not awaited.done():
                    awaited.set_exception(LinkError("the pod's agent has lost its connection to the kubelet"))
            if wire.timed_out:  # the streams are as dead, but with data in flight TCP takes minutes to say so
                for stream in list(agent.streams):
                    stream.abort()
            if self._agents.get(uid) is agent:
                del self._agents[uid]
                self._announce(uid, {"type": "disconnected"})

    def _announce(self, uid: str, message: Json) -> None:
        for subscriber in self._subscribers:
            try:
                subscriber(uid, message)
            except Exception:
                log.exception("handling a %s message of pod %s", message["type"], uid)
