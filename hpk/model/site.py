"""What is known of the machines that run pods."""

from dataclasses import field

from hpk.base.frozen import frozen


@frozen
class Partition:
    name: str
    default: bool = False
    max_time: int | None = None  # seconds
    node_memory: int = 0  # bytes of its smallest node


@frozen
class Site:
    cpus: int = 1  # this, the memory and the GPUs are sums over all nodes
    memory: int = 1 << 30  # bytes
    gpus: dict[str, int] = field(default_factory=dict)  # by resource name, such as nvidia.com/gpu
    architecture: str = "amd64"  # as Kubernetes spells it
    partitions: tuple[Partition, ...] = ()  # empty until Slurm has answered, and without Slurm

    def chosen(self, names: str | None) -> list[Partition]:
        """The partitions that a job with this --partition may go to."""
        return [each for each in self.partitions if (each.name in names.split(",") if names else each.default)]
