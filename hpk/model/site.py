"""What is known of the machines that run pods."""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.model.hostlist import expand_hosts

_AMD = re.compile(r"amd|radeon|instinct|gfx|mi\d\d", re.IGNORECASE)
_MIG_PROFILE = re.compile(r"(?<![\d.])(?:\d+c\.)?\d+g\.\d+gb(?:[+.]me)?")
NVIDIA, AMD, MIG = "nvidia.com/gpu", "amd.com/gpu", "nvidia.com/mig-"


@frozen
class NodeKind:
    """Nodes that are alike. The figures are for each of them."""

    hosts: str  # as Slurm lists them, such as n[1-4]
    cpus: int
    memory: int  # bytes
    gpus: dict[str, int] = field(default_factory=dict)  # by Slurm's type, which may be empty
    features: tuple[str, ...] = ()


@frozen
class Partition:
    name: str
    default: bool = False
    max_time: int | None = None  # seconds
    node_memory: int = 0  # bytes of its smallest node
    kinds: tuple[NodeKind, ...] = ()
    whole_nodes: bool = False  # Each job gets its nodes to itself.
    preemptible: bool = False

    # Who may use it. An empty list of those who are allowed means everyone.
    state: str = "up"
    hidden: bool = False
    root_only: bool = False
    needs_reservation: bool = False
    groups: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    denied_accounts: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    denied_qos: tuple[str, ...] = ()

    # Limits and defaults for a job, with memory in bytes. 0 means that there is none.
    min_nodes: int = 0
    max_nodes: int = 0
    max_cpus_per_node: int = 0
    max_memory_per_cpu: int = 0
    max_memory_per_node: int = 0
    default_memory_per_cpu: int = 0
    default_memory_per_node: int = 0


@frozen
class Site:
    cpus: int = 1  # this, the memory and the GPUs are sums over all nodes
    memory: int = 1 << 30  # bytes
    gpus: dict[str, int] = field(default_factory=dict)  # by resource name, such as nvidia.com/gpu
    architecture: str = "amd64"  # as Kubernetes spells it
    partitions: tuple[Partition, ...] = ()  # empty until Slurm has answered, and without Slurm
    groups: tuple[str, ...] = ()  # the user's
    account: str = ""  # the user's default account, if it matters to a partition and Slurm has told it
    picks_partition: bool = False  # it has no default partition, and its filter gives each job one

    def chosen(self, names: str | None) -> list[Partition]:
        """The partitions that a job with this --partition may go to."""
        return [each for each in self.partitions if (each.name in names.split(",") if names else each.default)]


def gpu_resources(gpu_type: str) -> tuple[str, ...]:
    """Slurm does not know a GPU's maker. A GPU whose type does not reveal it counts for both."""
    if profile := mig_profile(gpu_type):
        return NVIDIA, MIG + profile
    return (AMD,) if _AMD.search(gpu_type) else (NVIDIA,) if re.search(r"\d|nvidia|tesla", gpu_type) else (NVIDIA, AMD)


def mig_profile(gpu_type: str) -> str:
    """1g.5gb for a type such as a100_1g.5gb. Empty for a whole GPU."""
    match = _MIG_PROFILE.search(gpu_type.lower())
    return match[0].replace("+", ".") if match else ""


@functools.lru_cache(maxsize=1024)
def host_set(hosts: str) -> frozenset[str]:
    """Raises ValueError."""
    return frozenset(expand_hosts(hosts))


def hosts_of(kinds: Iterable[NodeKind]) -> frozenset[str]:
    return frozenset().union(*(host_set(kind.hosts) for kind in kinds))


def join_hosts(names: Iterable[str]) -> str:
    """The inverse of `expand_hosts`. Ranges keep a list of thousands of nodes short enough for a command line."""
    numbers: dict[tuple[str, int], list[int]] = {}  # by the start of the name, and the number of digits
    parts = []
    for name in sorted(set(names)):
        if match := re.fullmatch(r"(.*?)([0-9]{1,9})", name):
            numbers.setdefault((match[1], len(match[2])), []).append(int(match[2]))
        else:
            parts.append(name)
    for (head, width), values in numbers.items():
        runs = (list(run) for _, run in itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0]))
        spans = ",".join("-".join(f"{end:0{width}}" for end in sorted({run[0][1], run[-1][1]})) for run in runs)
        parts.append(f"{head}[{spans}]" if len(values) > 1 else head + spans)
    return ",".join(parts)
