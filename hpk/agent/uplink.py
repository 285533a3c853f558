"""What reaches the agent from the kubelet: over the link, or else through the state folder."""

import asyncio
import sys
from collections.abc import Callable

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.link.channel import Channel
from hpk.link.client import LinkClient, Serve
from hpk.model.messages import Connected, Disconnected, Message, PlanMessage
from hpk.model.plan import Plan
from hpk.state.layout import PodFolder

POLL_LINKED = 60
POLL_UNLINKED = 3


class Uplink:
    def __init__(self, folder: PodFolder, plan: Plan) -> None:
        self.plan = plan
        self.on_plan: Callable[[], None] = lambda: None
        self.link = LinkClient(folder.cluster, plan.uid, self._receive, self._serve)
        self._folder = folder
        self._linked = False
        self._seen = b""
        self._alarm = Alarm()
        self._listeners: list[Callable[[Message], None]] = []
        self._early: dict[object, Message] = {}
        self._server: asyncio.Future[Serve] = asyncio.get_running_loop().create_future()

    def listen(self, listener: Callable[[Message], None]) -> None:
        """Pass on the messages that are not plans, beginning with the newest of each subject that came before."""
        self._listeners.append(listener)
        for message in self._early.values():
            listener(message)

    def serve_with(self, server: Serve) -> None:
        self._server.set_result(server)

    def poll_soon(self) -> None:
        self._alarm.ring()

    async def run(self) -> None:
        await asyncio.gather(self.link.run(), self._poll())

    async def _serve(self, request: Message | None, channel: Channel) -> None:
        server = await asyncio.shield(self._server)
        await server(request, channel)

    def _receive(self, message: Message) -> None:
        if isinstance(message, PlanMessage):
            self._offer(message.plan)
            return
        if isinstance(message, Connected | Disconnected):
            self._linked = isinstance(message, Connected)
            if not self._linked:
                self.poll_soon()
        self._early[message.subject] = message
        for listener in self._listeners:
            listener(message)

    def _offer(self, plan: Plan) -> None:
        if plan.revision > self.plan.revision:
            self.plan = plan
            self.on_plan()

    async def _poll(self) -> None:
        path, problem = self._folder.plan, ""
        while True:
            await self._alarm.wait(now() + (POLL_LINKED if self._linked else POLL_UNLINKED))
            try:
                text = await in_thread(path.read_bytes)
                if text != self._seen:
                    self._seen = text
                    self._offer(records.loads(Plan, text))
            except (OSError, HpkError) as error:
                if str(error) != problem:
                    problem = str(error)
                    print(f"hpk: keeping the last plan, since {path} is unusable: {error}", file=sys.stderr)
