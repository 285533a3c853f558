"""What an agent needs of its pod's network, whichever mode provides it."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.model.messages import Message
from hpk.model.plan import Plan
from hpk.podnet import node
from hpk.podnet.directory import Directory, Send
from hpk.podnet.protocol import HOSTS
from hpk.state.layout import ClusterFolder

if TYPE_CHECKING:
    from hpk.traps.spawner import Spawner


class PodNetwork:
    """Each mode extends this, which is a pod with no namespace of its own and nothing to filter."""

    def __init__(self, plan: Plan, folder: ClusterFolder, scratch: Path, send: Send, pod_ip: str, host_ip: str) -> None:
        self.pod_ip, self.host_ip = pod_ip, host_ip
        self.contact = ""  # goes into the report, for the kubelet to pass to other pods
        self.warnings: tuple[str, ...] = ()  # what the pod has to do without on this node; each becomes an Event
        self.namespace: str | None = None  # a path for containers to join, or None to stay in the agent's own
        self.hosts, self.resolv_conf = scratch / "hosts", scratch / "resolv.conf"  # for /etc; rewritten in place
        self.env: dict[str, str] = {}  # new values for those of these variables that a container has
        self.spawner: Spawner | None = None  # the fast path's, which must then start every container
        self.owners: dict[tuple[int, int], str] = {}  # the user namespace that owns it, by uid and gid, if not ours
        self._plan = plan
        self._directory = Directory(folder, send)

    def update(self, plan: Plan) -> None:
        """Take a newer plan. Only the overlay uses anything that can change."""

    def receive(self, message: Message) -> None:
        """Take a message from the link. Those that do not concern the directory are ignored."""
        self._directory.receive(message)

    async def cluster_names(self) -> Mapping[str, tuple[str, ...]]:
        """Every name of the cluster, for programs that have no cluster DNS."""
        return (await self._directory.lookup(HOSTS)).names

    async def connect(self, host: str, port: int) -> socket.socket:
        """Open a non-blocking TCP connection from inside the pod, for a probe or a port-forward. Raises OSError."""
        return await node.connect(host, port)

    async def close(self) -> None:
        """End what the mode has started."""
