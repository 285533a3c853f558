"""Deals packed pods out to pools, and gives each new pool its flags. The kubelet and `hpk plan` both use it.

On a shared partition a pool is as large as its pods need, with some memory to spare for the next ones. It stays small,
because Slurm cannot take CPUs back from a job: what a group holds shrinks as its pools empty and end.
"""

import math
from dataclasses import dataclass, field

from hpk.base.frozen import frozen
from hpk.config.settings import SlurmSettings
from hpk.core.podspec.resources import AGENT_MEMORY
from hpk.core.request import sizes
from hpk.core.request.forms import excluding
from hpk.core.request.job import JobRequest
from hpk.core.request.packing import SIZE_FLAGS
from hpk.core.request.partitions import fit
from hpk.core.request.placement import with_gpu_type
from hpk.model.flags import Flags
from hpk.model.site import NodeKind, Site, hosts_of

MOST_CPUS = 2  # of a pool on a shared partition
_ROOM_FOR = 6  # A pool has the memory for this many pods that state none, where that costs no further CPU.
_MARGIN = 300  # seconds beyond a pod's deadline, so that others with the same deadline can follow it into the pool
_MEGABYTE, _UNKNOWN = 1 << 20, 1 << 60


@frozen
class Size:
    millicores: int = 0
    memory: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, request: JobRequest) -> "Size":
        """What a packed pod books."""
        assert request.packing
        return cls(request.packing.millicores, request.resources.memory, request.resources.gpus)

    def plus(self, other: "Size", times: int = 1) -> "Size":
        return Size(
            self.millicores + times * other.millicores,
            self.memory + times * other.memory,
            self.gpus + times * other.gpus,
        )

    def holds(self, other: "Size") -> int:
        """How many times."""
        pairs = ((self.millicores, other.millicores), (self.memory, other.memory), (self.gpus, other.gpus))
        return max(min(have // need for have, need in pairs if need), 0)


_NOTHING = Size()


@dataclass(eq=False)
class PlannedPool:
    """A pool that does not run yet. It may be in Slurm's queue already, or be yet to ask for."""

    flags: Flags  # For one that is yet to ask for on a shared partition, `sized_flags` adds the size.
    room: Size  # what is left of the most that it can have
    time: float  # its limit in seconds
    pods: list[tuple[JobRequest, int]] = field(default_factory=list)  # each request with its number of pods

    def take(self, request: JobRequest, count: int) -> int:
        """Returns how many of the pods it has taken."""
        size = Size.of(request)
        taken = min(count, self.room.holds(size)) if self._suits(request) else 0
        if taken:
            self.room = self.room.plus(size, -taken)
            self.pods.append((request, taken))
        return taken

    @property
    def booked(self) -> Size:
        total = Size()
        for request, count in self.pods:
            total = total.plus(Size.of(request), count)
        return total

    def _suits(self, request: JobRequest) -> bool:
        """Pod affinity is no part of a group's name, so the pods of a group can differ in their nodes."""
        wanted, unwanted = (sizes.named_hosts(request.flags, name) for name in ("nodelist", "exclude"))
        named, excluded = (sizes.named_hosts(self.flags, name) for name in ("nodelist", "exclude"))
        has_nodes = named.isdisjoint(unwanted) if named else unwanted <= excluded
        return has_nodes and (not wanted or wanted == named) and self.time >= request.own_time


def deal(
    pools: list[PlannedPool], request: JobRequest, count: int, site: Site, settings: SlurmSettings, most: int = 0
) -> None:
    """Put the pods into the first pools with room, and append pools for the rest, until there are `most`."""
    for pool in pools:
        count -= pool.take(request, count) if count else 0
    while count and (not most or len(pools) < most):
        pools.append(_new_pool(request, site, settings))
        count -= pools[-1].take(request, count)


def queued_pool(flags: Flags, site: Site, settings: SlurmSettings) -> PlannedPool:
    """The pool that `sized_flags` has asked for."""
    share = sizes.share_of(flags, 1, 1)
    room = Size(1000 * share.cpus, share.memory) if share.memory else _smallest(_kinds(flags, site, settings), flags)
    return PlannedPool(flags, room, sizes.flag_time(flags) or math.inf)


def sized_flags(pool: PlannedPool, site: Site, settings: SlurmSettings, at_least: Size = _NOTHING) -> Flags:
    if "mem" in pool.flags:
        return pool.flags
    booked = Size(max(pool.booked.millicores, at_least.millicores), max(pool.booked.memory, at_least.memory))
    cpus = max(math.ceil(booked.millicores / 1000), *(request.resources.cpus for request, _ in pool.pods))
    memory = max(booked.memory, _spare_memory(pool.flags, cpus, site, settings))
    return pool.flags | {"cpus-per-task": str(cpus), "mem": f"{math.ceil(memory / _MEGABYTE)}M"}


def _new_pool(request: JobRequest, site: Site, settings: SlurmSettings) -> PlannedPool:
    assert request.packing
    size, time = Size.of(request), request.own_time
    if not request.time_is_fixed:
        time = min(max(time + _MARGIN if request.deadline else 0, settings.time), request.longest or math.inf)
    flags = {name: value for name, value in request.flags.items() if name not in SIZE_FLAGS} | {"ntasks": "1"}
    flags["time"] = "UNLIMITED" if time == math.inf else str(math.ceil(time / 60))
    kinds = _kinds(request.flags, site, settings)
    node = _smallest(kinds, flags)
    if request.packing.whole_nodes:
        if kinds and not flags.get("nodelist"):  # --mem=0 does not tell Slurm which nodes are too small for the pod.
            flags = excluding(flags, hosts_of(_kinds(flags, site, settings)) - hosts_of(kinds))
        if size.gpus:
            flags = with_gpu_type(flags, min(sizes.gpus_by_type(request.flags)), node.gpus)
        flags |= {"cpus-per-task": str(request.resources.cpus), "mem": "0"}
        room = node
    else:
        room = Size(min(1000 * MOST_CPUS, node.millicores), node.memory // 2)
    room = Size(max(room.millicores, size.millicores), max(room.memory, size.memory), max(room.gpus, size.gpus))
    return PlannedPool(flags, room, time)


def _kinds(flags: Flags, site: Site, settings: SlurmSettings) -> list[NodeKind]:
    """The nodes that such a job may get."""
    excluded = sizes.named_hosts(flags, "exclude")
    kinds = (kind for each in site.chosen(flags.get("partition")) for kind in fit(flags, settings, site, each).kinds)
    return [kind for kind in kinds if not excluded or hosts_of([kind]) - excluded]


def _smallest(kinds: list[NodeKind], flags: Flags) -> Size:
    """What any of those nodes has. With RealMemory=1, Slurm knows nothing of their memory."""
    wanted = {name.lower() for name in sizes.gpus_by_type(flags)}
    gpus = (sum(count for name, count in kind.gpus.items() if wanted & {"", name.lower()}) for kind in kinds)
    return Size(
        1000 * min((kind.cpus for kind in kinds), default=1),
        min((kind.memory for kind in kinds if kind.memory > _MEGABYTE), default=_UNKNOWN),
        min(gpus, default=0),
    )


def _spare_memory(flags: Flags, cpus: int, site: Site, settings: SlurmSettings) -> int:
    limits = [_ROOM_FOR * (settings.memory + AGENT_MEMORY)]
    for each in site.chosen(flags.get("partition")):
        limits += [cpus * each.max_memory_per_cpu, each.max_memory_per_node]
        limits += [each.node_memory // 4 if each.node_memory > _MEGABYTE else 0]
        limits += [cpus * each.default_memory_per_cpu if settings.memory_form == "none" else 0]
    return min(filter(None, limits))
