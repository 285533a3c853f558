"""Host mode, in which a pod stays in the agent's own network namespace."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.model.network import DirectoryEntry
from hpk.model.plan import Plan
from hpk.podnet.directory import Send
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes import names
from hpk.podnet.protocol import HOSTS
from hpk.state.files import rewrite
from hpk.state.layout import ClusterFolder, PodFolder

if TYPE_CHECKING:
    from hpk.podnet.fastpath.host import HostFastPath


class HostNetwork(PodNetwork):
    """The pod has no cluster DNS, so its names come from an /etc/hosts that is kept up to date."""

    def __init__(self, plan: Plan, folder: PodFolder, scratch: Path, send: Send, *, pod_ip: str, host_ip: str) -> None:
        super().__init__(plan, folder.cluster, scratch, send, pod_ip, host_ip)
        self._fast_path: HostFastPath | None = None
        self._own_hosts = names.hosts_text(plan, pod_ip)
        self._node_hosts = "" if plan.network.host_network else f"\n# The node's entries.\n{names.node_file('hosts')}"

    async def start(self) -> None:
        names.write_resolv_conf(self.resolv_conf, self._plan, cluster_dns=False)
        stored = self._directory.read(HOSTS)  # The first pod that falls back to this mode finds none.
        self._write_hosts(HOSTS, stored if stored and stored.names else await self._directory.fetch(HOSTS))
        self._directory.on_change = self._write_hosts
        self._following = asyncio.create_task(self._directory.follow(HOSTS))

    def reach_overlay(self, folder: ClusterFolder) -> None:
        """Let the containers connect to overlay pods and ClusterIPs, if the plan and the node allow the fast path."""
        plan = self._plan.network
        if plan.fast_path is False:
            return
        from hpk.podnet.fastpath.host import open_for_pod
        from hpk.podnet.fastpath.start import serves_host

        try:
            if serves_host(plan):
                self._fast_path = open_for_pod(plan, folder, self._directory, asyncio.get_running_loop())
                self.spawner = self._fast_path.spawner
        except OSError as error:
            self.warnings += (f"this pod reaches neither ClusterIPs nor pods of the overlay: {error}",)

    async def close(self) -> None:
        if self._fast_path:
            self._fast_path.close()
        self._following.cancel()

    def _write_hosts(self, key: str, entry: DirectoryEntry) -> None:
        if key == HOSTS:  # The fast path looks up other entries.
            cluster = names.cluster_hosts_text(entry.names, self._plan.namespace)
            rewrite(self.hosts, self._own_hosts + cluster + self._node_hosts)
