"""A pod in the agent's own network namespace. It has no cluster DNS, so its names come from a live /etc/hosts."""

import asyncio
from pathlib import Path

from hpk.model.network import DirectoryEntry
from hpk.model.plan import Plan
from hpk.podnet import names
from hpk.podnet.interface import Send
from hpk.podnet.modes.common import CommonNetwork
from hpk.podnet.protocol import HOSTS
from hpk.state.layout import PodFolder


class HostNetwork(CommonNetwork):
    def __init__(self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, *, pod_ip: str, host_ip: str) -> None:
        super().__init__(plan, folder.cluster, scratch, send, pod_ip, host_ip)
        self._own_hosts = names.hosts_text(plan, pod_ip)
        self._node_hosts = "" if plan.network.host_network else f"\n# The node's entries.\n{names.node_file('hosts')}"

    async def start(self) -> None:
        self._write_resolv_conf(cluster_dns=False)
        stored = self._directory.read(HOSTS)  # the first pod to fall back to this mode finds none
        self._write_hosts(HOSTS, stored if stored and stored.names else await self._directory.fetch(HOSTS))
        self._directory.on_change = self._write_hosts
        self._following = asyncio.create_task(self._directory.follow(HOSTS))

    async def close(self) -> None:
        self._following.cancel()

    def _write_hosts(self, _key: str, entry: DirectoryEntry) -> None:
        cluster = names.cluster_hosts_text(entry.names, self._plan.namespace)
        names.rewrite(self.hosts, self._own_hosts + cluster + self._node_hosts)
