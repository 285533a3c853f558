"""Messages that wait for the link. A newer one replaces an older one of its type, so the queue stays short."""

import asyncio
import contextlib
from collections.abc import Callable

from hpk.base.records import Json
from hpk.link.channel import MAX_MESSAGE, Channel, Kind, encode
from hpk.link.wire import LinkError


class Outbox:
    def __init__(self) -> None:
        self.emptied = asyncio.Event()
        self.emptied.set()
        self._filled = asyncio.Event()
        self._waiting: dict[str, Json] = {}

    def put(self, message: Json, key: str = "") -> None:
        self._waiting[key or message["type"]] = message
        self._filled.set()
        self.emptied.clear()

    async def exchange(self, channel: Channel, on_message: Callable[[Json], None]) -> None:
        """Send and receive until the connection ends, which raises LinkError."""
        sender = asyncio.create_task(self._send(channel))
        try:
            while True:
                message = await channel.receive_message(MAX_MESSAGE)
                if not isinstance(message.get("type"), str):
                    raise LinkError("a message has no type")
                on_message(message)
        finally:
            sender.cancel()

    async def _send(self, channel: Channel) -> None:
        with contextlib.suppress(LinkError):  # the receiving half notices too
            while True:
                await self._filled.wait()
                while self._waiting:
                    payload = encode(self._waiting.pop(next(iter(self._waiting))))
                    if len(payload) <= MAX_MESSAGE:  # else the state folder carries it alone
                        await channel.send(Kind.MESSAGE, payload)
                self._filled.clear()
                self.emptied.set()
