"""What the overlay and CNI's Services share: a device whose frames the agent forwards, and cluster DNS."""

import asyncio
import dataclasses
import select
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.model.network import CNI_GATEWAY
from hpk.model.plan import Plan
from hpk.model.policy import Policy
from hpk.podnet import names, node
from hpk.podnet.interface import Send
from hpk.podnet.modes.common import CommonNetwork
from hpk.podnet.router import Router
from hpk.state.layout import ClusterFolder, PodFolder

if TYPE_CHECKING:
    from hpk.podnet.modes.wiring import Wiring


class ForwardedNetwork(CommonNetwork):
    """Many pods never send a packet, so the moving parts are imported and started with the first."""

    def __init__(
        self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, fd: int, mac: bytes, host_ip: str
    ) -> None:
        super().__init__(plan, folder, scratch, send, plan.network.ip, host_ip)
        self._folder, self._fd, self._mac = folder, fd, mac
        self._router = Router(plan.network, self._directory, node.read_contact(folder), host_ip)
        self._wiring: Wiring | None = None
        self._watched: list[int] = []
        self._wake_on(fd)
        self._write_resolv_conf(cluster_dns=True)
        names.rewrite(self.hosts, names.hosts_text(plan, self.pod_ip))

    async def close(self) -> None:
        if not self._wiring and select.select([self._fd], [], [], 0)[0]:  # its first packets were its last
            self._wake()
        self._stop_watching()
        if self._wiring:
            await self._wiring.close()

    def _wake_on(self, fd: int) -> None:
        self._watched.append(fd)
        asyncio.get_running_loop().add_reader(fd, self._wake)

    def _stop_watching(self) -> None:
        while self._watched:
            asyncio.get_running_loop().remove_reader(self._watched.pop())

    def _wake(self) -> "Wiring":
        from hpk.podnet.modes.wiring import Wiring

        self._stop_watching()
        self._wiring = Wiring(self._plan, self._folder, self._fd, self._mac, self._router, self._directory)
        return self._wiring


class CniServices(ForwardedNetwork):
    """The site routes the Service range to a TAP. Endpoints count as outside, and see the pod's own address."""

    def __init__(
        self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, tap: int, mac: bytes, pod_ip: str, host_ip: str
    ) -> None:
        network = dataclasses.replace(plan.network, ip=pod_ip, pod_cidr=CNI_GATEWAY, policy=Policy())
        super().__init__(dataclasses.replace(plan, network=network), folder.cluster, scratch, send, tap, mac, host_ip)
