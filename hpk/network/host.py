"""A pod in the agent's own network namespace. It has no cluster DNS, so its names come from a live /etc/hosts."""

import asyncio
import socket
from collections.abc import Callable
from pathlib import Path

from hpk.network import names, node
from hpk.network.base import Send, T
from hpk.network.directory import Directory
from hpk.network.view import HOSTS, Entry
from hpk.plan.model import Plan
from hpk.records import Json
from hpk.state.layout import PodFolder


class HostNetwork:
    def __init__(self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, *, pod_ip: str, host_ip: str) -> None:
        self.pod_ip, self.host_ip = pod_ip, host_ip
        self.contact = ""
        self.warnings: tuple[str, ...] = ()
        self.namespace: str | None = None
        self.hosts, self.resolv_conf = scratch / "hosts", scratch / "resolv.conf"
        self.env: dict[str, str] = {}
        self._plan = plan
        self._directory = Directory(folder.cluster, send)
        self._own_hosts = names.hosts_text(plan, pod_ip)
        self._node_hosts = "" if plan.network.host_network else f"\n# The node's entries.\n{names.node_file('hosts')}"

    async def start(self) -> None:
        names.rewrite(
            self.resolv_conf, names.resolv_text(self._plan, names.node_file("resolv.conf"), cluster_dns=False)
        )
        stored = self._directory.read(HOSTS)  # the first pod to fall back to this mode finds none
        self._write_hosts(HOSTS, stored if stored and stored.names else await self._directory.fetch(HOSTS))
        self._directory.on_change = self._write_hosts
        self._following = asyncio.create_task(self._directory.follow(HOSTS))

    def update(self, plan: Plan) -> None:
        """Nothing that this mode uses can change."""

    def receive(self, message: Json) -> None:
        self._directory.receive(message)

    async def connect(self, host: str, port: int) -> socket.socket:
        return await node.connect(host, port)

    def spawn(self, start: Callable[[], T]) -> T:
        return start()

    async def close(self) -> None:
        self._following.cancel()

    def _write_hosts(self, _key: str, entry: Entry) -> None:
        cluster = names.cluster_hosts_text(entry.names, self._plan.namespace)
        names.rewrite(self.hosts, self._own_hosts + cluster + self._node_hosts)
