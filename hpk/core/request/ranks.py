"""The size of a pod whose main container runs once for each rank. Its agent and its other containers run only once.

Slurm gives every node of a job the same, so what runs once is paid for once on each node, and not once for each rank.
"""

import itertools
import math

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.podspec import resources as needs
from hpk.core.podspec.sources import main_container
from hpk.core.request import sizes
from hpk.core.request.partitions import Forms, fit
from hpk.model.flags import Flags, merge_flags
from hpk.model.site import Site

RANK_MEMORY = 32 << 20  # for the processes that start a rank and mount its image, which take 20 to 26 MB
_MEGABYTE = 1 << 20
_TRIES = 16  # numbers of nodes, from the fewest that hold the ranks alone


@frozen
class Amount:
    """Of CPU or of memory."""

    rank: int
    running: int  # with one rank, once the init containers have ended
    peak: int

    def of(self, ranks: int) -> int:
        """On the node that has the pod's other containers, and that many ranks."""
        return max(self.peak, self.running + (ranks - 1) * self.rank)


@frozen
class RankedPod:
    millicores: Amount
    memory: Amount
    has_helpers: bool

    @classmethod
    def of(cls, pod: Json, default_memory: int) -> "RankedPod":
        """Resources that are given for the whole pod cannot be told apart, so they count for each rank."""
        spec, name = pod["spec"], main_container(pod)
        main = {"containers": [each for each in spec["containers"] if each["name"] == name]}
        main |= {"resources": spec.get("resources")}
        sidecars = [each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
        parts = main, spec | {"initContainers": sidecars}, spec
        rank, running, peak = (needs.memory(part, default_memory) for part in parts)
        memory = Amount(rank - needs.AGENT_MEMORY + RANK_MEMORY, running + RANK_MEMORY, peak)
        millicores = Amount(*map(needs.millicores, parts))
        return cls(millicores, memory, has_helpers=peak > rank or millicores.peak > millicores.rank)

    def memory_for_each(self, flags: Flags, tasks: int, nodes: int) -> int:
        """A rank's own, and its part of what runs once."""
        ranks = max(min(tasks // nodes, sizes.count(flags, "ntasks-per-node") or tasks), 1)
        return math.ceil(self.memory.of(ranks) / ranks)


def with_room_for_helpers(flags: Flags, chosen: Flags, pod: RankedPod, forms: Forms, site: Site) -> Flags:
    """Settle how many ranks a node gets, since helpers would lack room on a first node that Slurm gave only a few.

    `chosen` are the flags from settings and annotations, which stay as they are.
    """
    tasks, nodes = sizes.shape(flags)
    if tasks < 2 or not pod.has_helpers:
        return flags
    if per_node := sizes.count(flags, "ntasks-per-node"):
        return _on_nodes(flags, chosen, pod, min(per_node, tasks), even=True)
    if len(set(sizes.node_counts(flags))) > 1 or {"nodefile", "spread-job"} & flags.keys():
        return flags

    def on(count: int) -> Flags:
        # srun complains of a number for each node that does not add up to the job's.
        even = tasks % count == 0
        layout: Flags = {"nodes": str(count)}
        if even and count > 1:
            layout["ntasks-per-node"] = str(tasks // count)
        return _on_nodes(flags | layout, chosen, pod, math.ceil(tasks / count), even=even)

    if "nodes" in flags or nodes > 1:
        return on(nodes)
    partitions = site.chosen(flags.get("partition"))
    fewest = min((fit(flags, forms, site, each).nodes for each in partitions), default=1)
    options = map(on, itertools.islice(range(fewest, tasks + 1), _TRIES))
    return next((each for each in options if any(not fit(each, forms, site, one).problem for one in partitions)), flags)


def _on_nodes(flags: Flags, chosen: Flags, pod: RankedPod, ranks: int, *, even: bool) -> Flags:
    """`ranks` is the most that a node gets."""
    more: Flags = {}
    if chosen.keys().isdisjoint(sizes.MEMORY_FLAGS):
        cpus = sizes.count(flags, "cpus-per-task") or 1
        each = pod.memory_for_each(flags, *sizes.shape(flags)) / cpus
        amount = pod.memory.of(ranks) if even else each
        more["mem" if even else "mem-per-cpu"] = f"{math.ceil(amount / _MEGABYTE)}M"
    if chosen.keys().isdisjoint(("cpus-per-task", "cpus-per-gpu", "mincpus")) and "cpus-per-task" in flags:
        cpus = sizes.count(flags, "cpus-per-task")
        tasks = math.ceil(pod.millicores.of(ranks) / 1000 / cpus)  # Slurm rounds --mincpus down to whole tasks.
        if tasks > ranks:
            more["mincpus"] = str(tasks * cpus)
    return merge_flags(flags, more)
