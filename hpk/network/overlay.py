"""A pod in a network namespace of its own, on the cluster's overlay."""

import asyncio
import select
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hpk import records
from hpk.errors import HpkError
from hpk.network import names, node
from hpk.network.base import Send, T
from hpk.network.device import Device, open_device
from hpk.network.directory import Directory
from hpk.network.router import Router
from hpk.network.view import AgentContact
from hpk.plan.model import Plan
from hpk.plan.network import NODE_DNS, NetworkPlan
from hpk.records import Json
from hpk.state.layout import ClusterFolder

if TYPE_CHECKING:
    from hpk.network.switch.start import Switch
    from hpk.network.wiring import Wiring

# A container that runs as another user than root has no capability in this namespace.
_SYSCTLS = {"ipv4/ip_unprivileged_port_start": "0", "ipv4/ping_group_range": "0 0"}


def open_pod_device(network: NetworkPlan) -> Device:
    return open_device(network.ip, network.pod_cidr, network.gateway_ip, _SYSCTLS)


class OverlayNetwork:
    def __init__(
        self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, device: Device, host_ip: str
    ) -> None:
        self.pod_ip, self.host_ip = plan.network.ip, host_ip
        self.namespace: str | None = device.namespace.path
        self.hosts, self.resolv_conf = scratch / "hosts", scratch / "resolv.conf"
        self.env: dict[str, str] = {}
        self.warnings: tuple[str, ...] = ()
        if device.no_tap:
            self.warnings += (f"this pod reaches the cluster but not the site or the internet ({device.no_tap})",)
        self._plan, self._folder, self._device = plan, folder, device
        self._key = folder.key("network").read_bytes()
        self._directory = Directory(folder, send)
        self._router = Router(plan.network, self._directory, node.read_contact(folder))
        self._listener = socket.create_server((host_ip, 0), backlog=1024)
        self._listener.setblocking(False)
        self._wiring: Wiring | None = None
        self._switch = None if plan.network.fast_path is False else self._open_switch()
        contact = AgentContact(host_ip, self._listener.getsockname()[1], self._switch.port if self._switch else 0)
        self.contact = records.dumps(contact).decode()
        self._write_names()
        for fd in (device.fd, self._listener.fileno()):
            asyncio.get_running_loop().add_reader(fd, self._wake)

    def update(self, plan: Plan) -> None:
        if plan.network.policy != self._router.policy:
            self._router.policy = plan.network.policy
            if self._wiring:
                self._wiring.on_policy()

    def receive(self, message: Json) -> None:
        self._directory.receive(message)

    async def connect(self, host: str, port: int) -> socket.socket:
        return await node.connect(host, port, lambda family: self._device.namespace.run(lambda: socket.socket(family)))

    def spawn(self, start: Callable[[], T]) -> T:
        return self._switch.spawn(start) if self._switch else start()

    async def close(self) -> None:
        if self._switch:
            self._switch.close()
        if not self._wiring and select.select([self._device.fd], [], [], 0)[0]:  # its only packets were its last
            self._wake()
        self._stop_waiting()
        if self._wiring:
            await self._wiring.close()
        self._listener.close()

    def _open_switch(self) -> "Switch | None":
        from hpk.network.switch.start import open_switch

        try:
            return open_switch(
                self._router, self._device.namespace, self._key, self.host_ip, self._plan.network.fast_path
            )
        except HpkError as error:
            self.warnings += (f"the overlay carries all of this pod's traffic: {error}",)
            return None

    def _write_names(self) -> None:
        plan, node_conf = self._plan, names.node_file("resolv.conf")
        text = names.resolv_text(plan.network, plan.namespace, node_conf, cluster_dns=True, loopback=NODE_DNS)
        names.rewrite(self.resolv_conf, text)
        names.rewrite(self.hosts, names.hosts_text(plan, self.pod_ip))

    def _wake(self) -> None:
        from hpk.network.wiring import Wiring

        self._stop_waiting()
        self._wiring = Wiring(
            self._plan, self._folder, self._device, self._router, self._directory, self._listener, self._key
        )

    def _stop_waiting(self) -> None:
        if not self._wiring:
            for fd in (self._device.fd, self._listener.fileno()):
                asyncio.get_running_loop().remove_reader(fd)
