"""A pod in a network namespace of its own, on the cluster's overlay."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.model.network import AgentContact
from hpk.model.plan import Plan
from hpk.podnet import node
from hpk.podnet.device import Device
from hpk.podnet.interface import Send, T
from hpk.podnet.modes.forwarded import ForwardedNetwork
from hpk.state.layout import ClusterFolder

if TYPE_CHECKING:
    from hpk.podnet.fastpath.start import Switch
    from hpk.podnet.modes.wiring import Wiring


class OverlayNetwork(ForwardedNetwork):
    def __init__(
        self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, device: Device, host_ip: str
    ) -> None:
        super().__init__(plan, folder, scratch, send, device.fd, device.mac, host_ip)
        self.namespace, self._inside = device.namespace.path, device.namespace
        if device.no_tap:
            self.warnings += (f"this pod reaches the cluster but not the site or the internet ({device.no_tap})",)
        self._key = folder.key("network").read_bytes()
        self._listener = socket.create_server((host_ip, 0), backlog=1024)
        self._listener.setblocking(False)
        self._wake_on(self._listener.fileno())
        self._switch = None if plan.network.fast_path is False else self._open_switch()
        contact = AgentContact(host_ip, self._listener.getsockname()[1], self._switch.port if self._switch else 0)
        self.contact = records.dumps(contact).decode()

    def update(self, plan: Plan) -> None:
        if plan.network.policy != self._router.policy:
            self._router.policy = plan.network.policy
            if self._wiring:
                self._wiring.on_policy()

    async def connect(self, host: str, port: int) -> socket.socket:
        return await node.connect(host, port, lambda family: self._inside.run(lambda: socket.socket(family)))

    def spawn(self, start: Callable[[], T]) -> T:
        return self._switch.spawn(start) if self._switch else start()

    async def close(self) -> None:
        if self._switch:
            self._switch.close()
        await super().close()
        self._listener.close()

    def _open_switch(self) -> "Switch | None":
        from hpk.podnet.fastpath.start import open_switch

        try:
            return open_switch(self._router, self._inside, self._key, self.host_ip, self._plan.network.fast_path)
        except HpkError as error:
            self.warnings += (f"the overlay carries all of this pod's traffic: {error}",)
            return None

    def _wake(self) -> "Wiring":
        wiring = super()._wake()
        wiring.answer_calls(self._listener, self._key)
        return wiring
