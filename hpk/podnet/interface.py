"""What an agent needs of its pod's network, whichever mode provides it."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from hpk.model.messages import Message
from hpk.model.plan import Plan

T = TypeVar("T")


class PodNetwork(Protocol):
    pod_ip: str
    host_ip: str
    contact: str  # goes into the report, for the kubelet to pass to other pods
    warnings: tuple[str, ...]  # what the pod has to do without on this node; each becomes an Event
    namespace: str | None  # a path for containers to join, or None to stay in the agent's own
    hosts: Path  # for /etc/hosts; rewritten in place
    resolv_conf: Path
    env: dict[str, str]  # new values for those of these variables that a container has

    def update(self, plan: Plan) -> None:
        """Take a newer plan."""

    def receive(self, message: Message) -> None:
        """Take a message from the link. Those that do not concern the directory are ignored."""

    async def connect(self, host: str, port: int) -> socket.socket:
        """Open a non-blocking TCP connection from inside the pod, for a probe or a port-forward. Raises OSError."""

    def spawn(self, start: Callable[[], T]) -> T:
        """Call `start`, which forks a container's runtime, on a thread that carries the fast path's filter, if any."""

    async def close(self) -> None: ...
