"""The overlay, in which a pod has a network namespace of its own and the agent forwards the frames of its device."""

import asyncio
import select
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.model.network import AgentContact
from hpk.model.plan import Plan
from hpk.podnet import node
from hpk.podnet.device import Device
from hpk.podnet.directory import Send
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes import names
from hpk.podnet.router import Router
from hpk.state.files import rewrite
from hpk.state.layout import ClusterFolder

if TYPE_CHECKING:
    from hpk.podnet.fastpath.start import FastPath
    from hpk.podnet.modes.wiring import Wiring


class ForwardedNetwork(PodNetwork):
    """A device whose frames the agent forwards, and cluster DNS. CNI mode uses this too, for Services.

    Many pods never send a packet, so the forwarder is imported and started only with the first one.
    """

    def __init__(
        self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, fd: int, mac: bytes, host_ip: str
    ) -> None:
        super().__init__(plan, folder, scratch, send, plan.network.ip, host_ip)
        self._folder, self._fd, self._mac = folder, fd, mac
        self._router = Router(plan.network, self._directory, node.read_contact(folder), host_ip)
        self._wiring: Wiring | None = None
        self._watched: list[int] = []
        self._wake_on(fd)
        names.write_resolv_conf(self.resolv_conf, plan, cluster_dns=True)
        rewrite(self.hosts, names.hosts_text(plan, self.pod_ip))

    async def close(self) -> None:
        if not self._wiring and select.select([self._fd], [], [], 0)[0]:  # The pod sent its first packets as it ended.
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


class OverlayNetwork(ForwardedNetwork):
    def __init__(
        self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, device: Device, host_ip: str
    ) -> None:
        super().__init__(plan, folder, scratch, send, device.fd, device.mac, host_ip)
        self.namespace, self._inside = device.namespace.path, device.namespace
        self.owners = device.namespace.owners
        if device.no_tap:
            self.warnings += (f"this pod reaches the cluster but not the site or the internet ({device.no_tap})",)
        self._key = folder.key("network").read_bytes()
        self._listener = socket.create_server((host_ip, 0), backlog=1024)
        self._listener.setblocking(False)
        self._wake_on(self._listener.fileno())
        self._fast_path = None if plan.network.fast_path is False else self._open_fast_path()
        self.spawner = self._fast_path.spawner if self._fast_path else None
        contact = AgentContact(host_ip, self._listener.getsockname()[1], self._fast_path.port if self._fast_path else 0)
        self.contact = records.dumps(contact).decode()

    def update(self, plan: Plan) -> None:
        if plan.network.policy != self._router.policy:
            self._router.policy = plan.network.policy
            if self._wiring:
                self._wiring.on_policy()

    async def connect(self, host: str, port: int) -> socket.socket:
        return await node.connect(host, port, lambda family: self._inside.run(lambda: socket.socket(family)))

    async def close(self) -> None:
        if self._fast_path:
            self._fast_path.close()
        await super().close()
        self._listener.close()

    def _open_fast_path(self) -> "FastPath | None":
        from hpk.podnet.fastpath.start import open_fast_path

        try:
            return open_fast_path(self._router, self._inside, self._key, self.host_ip, self._plan.network.fast_path)
        except HpkError as error:
            self.warnings += (f"the overlay carries all of this pod's traffic: {error}",)
            return None

    def _wake(self) -> "Wiring":
        wiring = super()._wake()
        wiring.answer_calls(self._listener, self._key)
        return wiring
