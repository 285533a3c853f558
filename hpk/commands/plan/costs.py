"""What the jobs of some workloads would hold, and for how long. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpk.base.frozen import frozen
from hpk.commands.plan.workloads import Pods
from hpk.config.settings import SlurmSettings
from hpk.core.request import sizes
from hpk.core.request.job import JobRequest, plain_request, timed_flags
from hpk.core.request.packing import OWNER
from hpk.core.request.partitions import fit
from hpk.core.request.pool_sizes import PlannedPool, Size, deal, sized_flags
from hpk.core.request.time_limits import ANY_NUMBER, most_jobs
from hpk.model.flags import Flags
from hpk.model.site import Site


@dataclass(eq=False)
class Workload:
    kind: str
    namespace: str
    name: str
    pods: Pods
    request: JobRequest
    apart: bool  # Each of its pods needs a node of its own.
    gang: JobRequest | None = None  # the one job of all its pods
    flags: Flags = field(default_factory=dict)  # of each pod's job, or of the first of its pools
    pools: list[str] = field(default_factory=list)
    cpus: float = 0  # this and the GPUs are what it holds while it runs, with its part of each pool
    gpus: float = 0

    @property
    def jobs(self) -> int:
        """The most that each pod may have, one after the other."""
        return most_jobs(self.pods.pod, self.request.annotations.get("continue", ""))

    @property
    def unbounded(self) -> bool:
        """Whether its pods continue until their programs end, which no manifest tells."""
        return self.jobs == ANY_NUMBER and not self.request.deadline

    @property
    def endless(self) -> bool:
        """A controller replaces a pod that does not continue, so that costs the same."""
        always = self.kind == "Pod" and self.pods.pod["spec"].get("restartPolicy", "Always") == "Always"
        return most_jobs(self.pods.pod, "") > 1 or (always and self.unbounded)

    @property
    def daily(self) -> bool:
        """Whether its cost comes back each day. Otherwise it is paid once."""
        return self.endless or self.pods.runs_a_day is not None

    @property
    def hours(self) -> float:
        """For how long it holds its resources at most: on each day, or once."""
        if self.endless:
            return 24
        pods, in_all_jobs = self.pods, self.request.own_time * (1 if self.unbounded else self.jobs)
        run = min(min(in_all_jobs, self.request.deadline or math.inf) * pods.rounds, pods.deadline or math.inf)
        if pods.runs_a_day is None:
            return run / 3600
        return pods.runs_a_day and min(run / 3600 * pods.runs_a_day, math.inf if pods.overlaps else 24)


@frozen
class PackedPool:
    name: str
    flags: Flags
    pods: int
    booked: Size
    cpus: int
    gpus: int


def price(workloads: Sequence[Workload], site: Site, settings: SlurmSettings) -> list[PackedPool]:
    """Fills in each workload's flags and what it holds. Returns the pools that the packed ones would share."""
    together: dict[object, list[Workload]] = {}
    for each in workloads:
        if each.gang:
            each.flags = timed_flags(each.gang, site)
            each.cpus, each.gpus = _held(each.flags, each.gang, site)
        elif each.request.packing and each.pods.count:
            when = each if each.pods.runs_a_day is not None else each.endless  # Only those that surely meet can share.
            together.setdefault((each.request.group, when), []).append(each)
        else:
            each.flags = timed_flags(each.request, site)
            each.cpus, each.gpus = (each.pods.count * amount for amount in _held(each.flags, each.request, site))
    pools: list[PackedPool] = []
    for members in together.values():
        owners = {id(each.request): each for each in members}
        for planned in _dealt(members, site, settings):
            request = plain_request(f"{OWNER}{len(pools) + 1}", sized_flags(planned, site, settings), settings)
            flags, booked = timed_flags(request, site), planned.booked
            pods = sum(count for _, count in planned.pods)
            pools.append(pool := PackedPool(request.name, flags, pods, booked, *_held(flags, request, site)))
            for asked, count in planned.pods:
                each, size = owners[id(asked)], Size().plus(Size.of(asked), count)
                each.flags = each.flags or flags
                each.pools += [] if each.pools[-1:] == [pool.name] else [pool.name]
                each.cpus += pool.cpus * size.millicores / booked.millicores
                each.gpus += pool.gpus * (size.gpus / booked.gpus if booked.gpus else count / pods)
    return pools


def _dealt(members: list[Workload], site: Site, settings: SlurmSettings) -> list[PlannedPool]:
    """As the kubelet deals pods that come at the same time."""
    pools: list[PlannedPool] = []
    for each in sorted(members, key=lambda each: (-each.request.own_time, -each.request.resources.memory)):
        if not each.apart:
            deal(pools, each.request, each.pods.count, site, settings)
            continue
        earlier = list(pools)
        for _ in range(each.pods.count):
            offered = [earlier.pop(0)] if earlier else []
            known = len(offered)
            deal(offered, each.request, 1, site, settings)
            pools += offered[known:]
    return pools


def _held(flags: Flags, request: JobRequest, site: Site) -> tuple[int, int]:
    """The CPUs and the GPUs that Slurm would give such a job."""
    tasks, _ = sizes.shape(flags)
    nodes = min(sizes.node_counts(flags), default=1)
    share, partitions = sizes.share_of(flags, tasks, nodes), site.chosen(flags.get("partition"))
    kinds = [kind for each in partitions for kind in fit(flags, request, site, each).kinds]
    gpus = max(share.gpus, request.resources.gpus if request.gpu_form == "none" else 0)
    if kinds and (flags.get("exclusive", "") is None or all(each.whole_nodes for each in partitions)):
        on_a_node = min(sum(kind.gpus.values()) for kind in kinds) if gpus else 0
        return nodes * min(kind.cpus for kind in kinds), nodes * max(gpus, on_a_node)
    # Slurm adds CPUs to a job that asks for more memory than its CPUs may have.
    rate = min(filter(None, (each.max_memory_per_cpu for each in partitions)), default=0)
    cpus = tasks * max(share.task_cpus, math.ceil(share.task_memory / rate) if rate else 0)
    return max(cpus, nodes * share.min_cpus), nodes * gpus
