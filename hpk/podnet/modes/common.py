"""What every mode starts from: a pod in the agent's own network namespace, with nothing to filter."""

import socket
from collections.abc import Callable
from pathlib import Path

from hpk.model.messages import Message
from hpk.model.plan import Plan
from hpk.podnet import names, node
from hpk.podnet.directory import Directory
from hpk.podnet.interface import Send, T
from hpk.state.layout import ClusterFolder


class CommonNetwork:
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
