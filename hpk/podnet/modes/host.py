"""Host mode, in which a pod stays in the agent's own network namespace, and the base that the other modes extend."""

import asyncio
import socket
from collections.abc import Callable
from pathlib import Path

from hpk.model.messages import Message
from hpk.model.network import DirectoryEntry
from hpk.model.plan import Plan
from hpk.podnet import node
from hpk.podnet.directory import Directory, Send
from hpk.podnet.interface import T
from hpk.podnet.modes import names
from hpk.podnet.protocol import HOSTS
from hpk.state.layout import ClusterFolder, PodFolder


class CommonNetwork:
    """What every mode starts from: a pod with no namespace of its own, and nothing to filter."""

    def __init__(self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, pod_ip: str, host_ip: str) -> None:
        self.pod_ip, self.host_ip = pod_ip, host_ip
        self.contact = ""
        self.warnings: tuple[str, ...] = ()
        self.namespace: str | None = None
        self.hosts, self.resolv_conf = scratch / "hosts", scratch / "resolv.conf"
        self.env: dict[str, str] = {}
        self._plan = plan
        self._directory = Directory(folder, send)

    def update(self, plan: Plan) -> None:
        """Only the overlay uses anything that can change."""

    def receive(self, message: Message) -> None:
        self._directory.receive(message)

    async def connect(self, host: str, port: int) -> socket.socket:
        return await node.connect(host, port)

    def spawn(self, start: Callable[[], T]) -> T:
        return start()

    def _write_resolv_conf(self, *, cluster_dns: bool) -> None:
        text = names.resolv_text(self._plan, names.node_file("resolv.conf"), cluster_dns=cluster_dns)
        names.rewrite(self.resolv_conf, text)


class HostNetwork(CommonNetwork):
    """The pod has no cluster DNS, so its names come from an /etc/hosts that is kept up to date."""

    def __init__(self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, *, pod_ip: str, host_ip: str) -> None:
        super().__init__(plan, folder.cluster, scratch, send, pod_ip, host_ip)
        self._own_hosts = names.hosts_text(plan, pod_ip)
        self._node_hosts = "" if plan.network.host_network else f"\n# The node's entries.\n{names.node_file('hosts')}"

    async def start(self) -> None:
        self._write_resolv_conf(cluster_dns=False)
        stored = self._directory.read(HOSTS)  # The first pod that falls back to this mode finds none.
        self._write_hosts(HOSTS, stored if stored and stored.names else await self._directory.fetch(HOSTS))
        self._directory.on_change = self._write_hosts
        self._following = asyncio.create_task(self._directory.follow(HOSTS))

    async def close(self) -> None:
        self._following.cancel()

    def _write_hosts(self, _key: str, entry: DirectoryEntry) -> None:
        cluster = names.cluster_hosts_text(entry.names, self._plan.namespace)
        names.rewrite(self.hosts, self._own_hosts + cluster + self._node_hosts)
