"""Connects a pod's forwarder to its tunnels, its gateway and slirp4netns, each when a frame first needs it."""

import asyncio
import socket
from pathlib import Path

from hpk.base.addresses import is_ip
from hpk.model.network import DirectoryEntry
from hpk.model.plan import Plan
from hpk.podnet.directory import Directory
from hpk.podnet.gateway.gateway import Gateway
from hpk.podnet.gateway.slirp import Slirp
from hpk.podnet.overlay import tunnels
from hpk.podnet.overlay.forwarder import DevicePort, Forwarder, Port
from hpk.podnet.overlay.packets import ICMP, NAMES
from hpk.podnet.overlay.tracker import GATEWAY, HOME_PORT, OUTSIDE, POD, Way
from hpk.podnet.overlay.tunnels import Tunnel
from hpk.podnet.protocol import FRONTENDS
from hpk.podnet.router import Router
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools


class Wiring:
    def __init__(
        self, plan: Plan, folder: ClusterFolder, fd: int, mac: bytes, router: Router, directory: Directory
    ) -> None:
        self._plan, self._folder, self._router, self._directory = plan, folder, router, directory
        self._gateway: Gateway | None = None
        self._slirp: Slirp | None = None
        self._answering: asyncio.Task[None] | None = None
        self._key = b""
        self._forwarder = Forwarder(DevicePort(fd, mac, POD), router, plan.network.gateway_ip, self._open_port)
        directory.on_change = self._on_entry

    def answer_calls(self, listener: socket.socket, key: bytes) -> None:
        self._key = key
        self._answering = asyncio.create_task(tunnels.answer_calls(listener, key, self._router.ip, self._adopt))

    def on_policy(self) -> None:
        self._forwarder.post(lambda: self._forwarder.tracker.flows.remove_datagrams(lambda way: True))

    async def close(self) -> None:
        await self._forwarder.close()
        if self._answering:
            self._answering.cancel()
            await asyncio.wait([self._answering])
        if self._slirp:
            await self._slirp.close()
        if self._gateway:
            self._gateway.close()

    def _adopt(self, tunnel: Tunnel) -> None:
        self._forwarder.post(lambda: self._forwarder.attach(tunnel.peer, tunnel))

    def _on_entry(self, key: str, entry: DirectoryEntry) -> None:
        """Decide again on the datagram flows that were refused, or that no longer lead where their address does."""
        known = self._directory.last_known

        def stale(way: Way) -> bool:
            if way.key[0] == ICMP or (way.hop is POD and not way.to):  # The second has come in.
                return False
            protocol, ends = NAMES[way.key[0]], way.key[1]
            asked = socket.inet_ntoa(ends[4:8]), int.from_bytes(ends[10:])
            ip, port = self._router.behind(protocol, *asked, known)
            if key not in (ip, FRONTENDS) or way.flow.endpoint[0] == self._plan.network.gateway_ip:
                return False
            service = known(ip).service
            return way.flow.endpoint not in (service.endpoints(protocol, port) if service else ((ip, port),))

        if key == FRONTENDS or (is_ip(key) and not entry.peer):
            self._forwarder.post(lambda: self._forwarder.tracker.flows.remove_datagrams(stale))

    async def _open_port(self, hop: bytes) -> Port:
        if hop not in (GATEWAY, OUTSIDE):
            return await tunnels.dial(self._router, self._key, hop)
        if not self._gateway:
            self._gateway = Gateway(self._plan.network, self._folder, self._directory)
            if self._plan.network.joined:
                self._gateway.relay_home(HOME_PORT, self._forwarder.tracker.home_endpoint)
        device = self._gateway.device
        if hop == OUTSIDE and not device.no_tap:  # Without a tap, the gateway answers that there is no route.
            program = Tools(Path(self._plan.tools)).program("slirp4netns")
            self._slirp = self._slirp or Slirp(program, device.namespace, self._on_slirp_exit)
            await self._slirp.start()
        return DevicePort(device.fd, device.mac, GATEWAY)

    def _on_slirp_exit(self) -> None:
        self._forwarder.post(lambda: self._forwarder.forget(OUTSIDE))
