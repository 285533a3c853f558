"""Members of the pod network that write no report: the further nodes of a parallel job, and `hpk shell`."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.link.channel import Channel
from hpk.link.client import LinkClient
from hpk.model.messages import Connected, MemberJoin, MemberWelcome, Message
from hpk.model.network import NetworkPlan
from hpk.model.plan import Plan
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes.open import open_network
from hpk.state.files import read_record
from hpk.state.layout import PodFolder

PLAN_SECONDS = 5


class Member:
    """Keeps a link of its own, on which it tells the kubelet where it is."""

    def __init__(self, folder: PodFolder, name: str, introduction: MemberJoin | None = None) -> None:
        self.welcome: asyncio.Future[NetworkPlan] = asyncio.get_running_loop().create_future()  # the answer to a shell
        self._folder, self._introduction = folder, introduction or MemberJoin()
        self._link = LinkClient(folder.cluster, name, self._receive, self._refuse)
        self._network: PodNetwork | None = None
        self._linking = asyncio.create_task(self._link.run())

    async def open(self, plan: Plan, scratch: Path) -> PodNetwork:
        self._network = await open_network(plan, self._folder, scratch, self._link.send)
        self._introduction = dataclasses.replace(
            self._introduction, ip=self._network.pod_ip, contact=self._network.contact
        )
        self._link.send(self._introduction)
        return self._network

    async def aclose(self) -> None:
        if self._network:
            await self._network.close()
        self._linking.cancel()

    def _receive(self, message: Message) -> None:
        if isinstance(message, Connected):
            self._link.send(self._introduction)
        elif isinstance(message, MemberWelcome):
            if not self.welcome.done():
                self.welcome.set_result(message.plan)
        elif self._network:
            self._network.receive(message)

    async def _refuse(self, request: Message | None, channel: Channel) -> None:
        raise HpkError("this address belongs to a shell, which only pods can reach")


@contextlib.asynccontextmanager
async def open_member(plan: Plan, folder: PodFolder, scratch: Path, index: int) -> AsyncIterator[PodNetwork]:
    """Join the pod network as the job's node of this index. The agent is the one with index 0."""
    own = dataclasses.replace(plan.network, ip=plan.network.member_ips[index], may_fall_back=False)
    async with contextlib.aclosing(Member(folder, f"{plan.uid}.{index}")) as member:
        network = await member.open(dataclasses.replace(plan, network=own), scratch)
        following = asyncio.create_task(_follow(folder, network))
        try:
            yield network
        finally:
            following.cancel()


async def _follow(folder: PodFolder, network: PodNetwork) -> None:
    while True:
        await asyncio.sleep(PLAN_SECONDS)
        with contextlib.suppress(OSError, HpkError):
            if plan := await in_thread(read_record, folder.plan, Plan):
                network.update(plan)
