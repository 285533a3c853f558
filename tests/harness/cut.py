"""Cuts compute nodes off from a cluster's control plane."""

import contextlib
import json
from collections.abc import Iterator

from tests.harness.cluster import Cluster


def ports(cluster: Cluster) -> dict[str, int]:
    return dict(json.loads(cluster.lab.outside(cluster.state / "cluster.json").read_text())["ports"])


@contextlib.contextmanager
def unreachable(cluster: Cluster) -> Iterator[None]:
    """Drops what this cluster's ports send to compute nodes. Slurm and other clusters in the lab go on working."""
    nodes = [cluster.lab.address(node) for node in ("n1", "n2")]
    rules = [f"to {node} ipproto tcp sport {port} blackhole" for node in nodes for port in ports(cluster).values()]
    cluster.lab.sh("\n".join(f"ip rule add {rule}" for rule in rules), user="root")
    try:
        yield
    finally:
        cluster.lab.sh("\n".join(f"ip rule delete {rule}" for rule in rules), user="root")
