"""The cluster as agents see it: small entries under keys, which the kubelet publishes and agents look up.

An agent asks for a key with a link message of the type "network/KEY". The kubelet answers with the same type, then
and on each change. It also keeps each entry in the file network/KEY of the state folder. An agent asks only for
what its pod uses, so its cost does not grow with the cluster.
"""

from dataclasses import field

from hpk.base.frozen import frozen
from hpk.model.policy import Identity

HELLO = "network"  # the kubelet's first message on a link; it has forgotten what the agent asked for
PREFIX = "network/"
JOIN = "network-join"  # from a member of the pod network that writes no report, and the kubelet's answer
SHELL = "shell-"  # begins the link id of `hpk shell`; that of a further node of a job is UID.INDEX

# The keys that are not IP addresses.
HOSTS = "hosts"  # every name, for pods that have no cluster DNS
SHARES = "shares"  # the names of the nodes' shares of parallel jobs
NODE_PORTS = "node-ports"  # one Service that has every NodePort
NODES = "nodes"  # under this name too, the address of each node that has run a pod


@frozen
class AgentContact:
    """An agent's listeners. This is the `network` of its report."""

    address: str = ""
    port: int = 0
    switch_port: int = 0  # 0 without the fast path
    no_overlay: str = ""  # why the agent fell back to host mode


@frozen
class Peer:
    contact: AgentContact
    identity: Identity


@frozen
class ServicePort:
    protocol: str
    port: int
    endpoints: tuple[tuple[str, int], ...]


@frozen
class Service:
    ports: tuple[ServicePort, ...]
    affinity: int = 0  # for how many seconds a client stays with its endpoint

    def endpoints(self, protocol: str, port: int) -> tuple[tuple[str, int], ...]:
        return next((entry.endpoints for entry in self.ports if (entry.protocol, entry.port) == (protocol, port)), ())


@frozen
class Entry:
    """What a key stands for. The empty entry means nothing, or nothing yet."""

    peer: Peer | None = None
    service: Service | None = None
    home: bool = False  # an address in the cluster that the Node has joined
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # addresses by name, less the cluster's domain
