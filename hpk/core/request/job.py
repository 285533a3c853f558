"""What a pod asks of Slurm."""

import functools
import math
from collections.abc import Mapping
from dataclasses import field
from operator import attrgetter

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.units import format_duration
from hpk.config.settings import Settings, SlurmSettings
from hpk.core.podspec import resources as needs
from hpk.core.request import placement, sizes
from hpk.core.request.affinity import Hosts
from hpk.core.request.annotations import PREFIX, Annotations, read_annotations
from hpk.core.request.forms import site_flags
from hpk.core.request.packing import Packing, group_of, packing_for
from hpk.core.request.ranks import RankedPod, with_room_for_helpers
from hpk.core.request.routes import Traits, rule_flags
from hpk.core.request.selectors import (
    HOSTNAME,
    Selection,
    compute_nodes,
    has_both_makers,
    node_terms,
    products,
    select,
    wants_gpu,
)
from hpk.core.request.time_limits import controller_of, most_jobs
from hpk.model.cause import Cause, RefusedError
from hpk.model.flags import FlagError, Flags, asks_for_gpus, merge_flags, parse_flags
from hpk.model.site import MIG, Site, hosts_of

_TASK_FLAGS = {"ntasks", "nodes", "nodelist", "nodefile", "ntasks-per-node", "ntasks-per-socket", "ntasks-per-gpu"}
_PLACES = {"partition", "reservation", "nodelist", "constraint"}
_WARNING_SLACK = 60  # Slurm may send the early warning this much sooner than asked
_WIND_UP = 5  # seconds for the agent to report, after the grace period


@frozen
class Resources:
    """What the pod's limits and all layers of flags come to. Back ends read this, and never parse flags."""

    tasks: int = 1
    nodes: int = 1  # the most that the job may get
    nodes_are_fixed: bool = False  # whether the flags ask for that number, rather than leave it to Slurm
    cpus: int = 1  # for each task of a job of its own
    memory: int = 0  # bytes for each task of a job of its own
    gpus: int = 0  # whether limits or flags ask for them
    gpu_limits: dict[str, int] = field(default_factory=dict)  # the pod's limits by resource name, for each node
    pool_millicores: int = 0  # what a pool books for each task; 0 if the pod requests no CPU
    pool_memory: int = 0  # bytes that a pool books for each task


@frozen
class Predecessor:
    """The allocation that a pod leaves, in order to continue in one that ends later."""

    job_id: str  # Slurm's, without a step
    ends_at: float


@frozen
class Gang:
    """The pods with which a pod shares one job, and its own place among them."""

    title: str  # for messages
    places: tuple[str, ...]  # as in a `Group`
    place: str
    late: dict[str, "JobRequest"] = field(default_factory=dict)  # for the places whose pods come once others run
    apart: bool = False  # The pod repels its own kind.
    together: bool = False  # The pod must be on one node with other members.


@frozen
class JobRequest:
    name: str
    flags: Flags = field(default_factory=dict)  # all but those for time, which `timed_flags` adds
    time: int | None = None  # seconds; None for no limit
    time_is_fixed: bool = False  # a flag asked for it, so the partition's maximum does not cap it
    deadline: int | None = None  # activeDeadlineSeconds
    grace: int = 30
    resources: Resources = field(default_factory=Resources)
    own_flags: Flags = field(default_factory=dict)  # those that the pod chose, which no pool would honour
    annotations: dict[str, str] = field(default_factory=dict)  # by short name
    warnings: tuple[Cause, ...] = ()
    owner: str = ""  # the UID of the pod's controller
    memory_form: str = "mem"
    gpu_form: str = "gres"
    exact_nodes: bool = False
    routed: str = ""  # which partition hpk picked in the place of the default one, and why
    misfit: str = ""  # which limits the pod passes, if no partition can hold it
    unrouted: bool = False  # It was made before Slurm had told its partitions.
    only_hosts: tuple[str, ...] = ()  # the nodes that the pod must keep to, if any; the flags say the same
    avoid_hosts: tuple[str, ...] = ()  # and those that it must keep away from
    group: str = ""  # Pods of one group share pools that hpk owns. The part before the first dot names their owner.
    gang: Gang | None = None
    continues: bool = False  # The pod goes on in another job at a time limit.
    after: Predecessor | None = None
    packing: Packing | None = None
    longest: int | None = None  # the maximum time of its partition

    # A site's own template sees the request as `job`, and may use these names.
    tasks = property(attrgetter("resources.tasks"))
    nodes = property(attrgetter("resources.nodes"))
    gpus = property(attrgetter("resources.gpu_limits"))
    gpu_count = property(attrgetter("resources.gpus"))
    millicores = property(attrgetter("resources.pool_millicores"))
    pool_memory = property(attrgetter("resources.pool_memory"))

    @property
    def own_time(self) -> float:
        """The limit in seconds that a job of its own would get."""
        return min(self.time or math.inf, (not self.time_is_fixed and self.longest) or math.inf)

    def default_limits(self) -> dict[str, int]:
        """What a container without limits may use: its task's part of the job, where a kubelet says the whole node."""
        return {"cpu": self.resources.cpus, "memory": self.resources.memory}


@frozen
class NodeFacts:
    """What the kubelet knows of the Node and of the other pods."""

    labels: Mapping[str, str] | None = None  # needed only for a node affinity with several terms
    hosts: Hosts = field(default_factory=Hosts)


def job_request(
    pod: Json, namespace_annotations: Mapping[str, str], settings: Settings, site: Site, facts: NodeFacts | None = None
) -> JobRequest:
    """Later layers win: the containers' needs, the settings, a route, the annotations. Selectors bind them all.

    Raises RefusedError, or NoNodeError if `facts` leave no node for now.
    """
    try:
        return _job_request(pod, namespace_annotations, settings, site, facts or NodeFacts())
    except FlagError as error:
        raise RefusedError("InvalidFlags", str(error)) from None


def _job_request(
    pod: Json, defaults: Mapping[str, str], settings: Settings, site: Site, facts: NodeFacts
) -> JobRequest:
    about, spec, slurm, hosts = pod["metadata"], pod["spec"], settings.slurm, facts.hosts
    given = read_annotations(about.get("annotations") or {}, defaults)
    deadline, grace = spec.get("activeDeadlineSeconds"), spec.get("terminationGracePeriodSeconds", 30)
    warnings, flavor = list(given.warnings), given.values.get("flavor", "")
    by_rule = _rule_flags(pod, given, settings) if slurm.routes else {}
    if flavor and all(flavor.lower() != rule.flavor.lower() for rule in slurm.routes):
        message = f"annotation {PREFIX}flavor is ignored: no rule of slurm.routes has the flavor {flavor[:60]!r}"
        warnings.append(Cause("IgnoredAnnotation", f"{message}; add one, or put the flags in {PREFIX}flags"))
        flavor = ""
    general = merge_flags(default_flags(slurm), by_rule)
    selection = _selection(spec, merge_flags(general, given.flags), settings, site, facts)
    chosen = merge_flags(placement.yielding(general, selection), given.flags)
    sized = _sized(pod, chosen, slurm, selection)
    flags, found = placement.place(sized, slurm, site, placement.Wishes(selection, deadline, slurm.time))
    if sizes.shape(flags)[0] > 1:
        flags = with_room_for_helpers(flags, chosen, RankedPod.of(pod, slurm.memory), slurm, site)
    if hosts.only and not site.partitions:
        flags = flags | {"nodelist": min(hosts.only)}
    if hosts.avoid:
        flags = placement.keep_away(flags, slurm, site, hosts.avoid)
    site_flags(flags, slurm, Site())  # A bad number must show now, and not at the submission.

    if found.misfit:
        warnings.append(Cause(placement.DOES_NOT_FIT, placement.misfit_message(found)))
    longest = max_time(flags, site)
    if deadline and longest and deadline > longest and "time" not in chosen:
        message = f"activeDeadlineSeconds is longer than the partition's maximum of {format_duration(longest)}"
        warnings.append(Cause("TimeLimitCapped", message))
    own = merge_flags(by_rule if flavor else {}, given.flags)
    selected = hosts_of(kind for kinds in selection.kinds.values() for kind in kinds) if selection else hosts.only
    resources = _resources(pod, flags, own, settings, site)
    packing = packing_for(pod, given, flags, resources.pool_millicores, settings, site)
    group = group_of(flags, packing) if packing else ""
    if packing and hosts != Hosts():  # Affinity picks among a group's pools, so that a pod can join one that it seeks.
        alone = _job_request(pod, defaults, settings, site, NodeFacts(facts.labels))
        group = alone.group if alone.group and alone.flags.get("partition") == flags.get("partition") else group
    return JobRequest(
        name=about["name"],
        flags={name: value for name, value in flags.items() if name != "time"},
        time=sizes.flag_time(chosen) if "time" in chosen else deadline + grace if deadline else slurm.time,
        time_is_fixed="time" in chosen,
        deadline=deadline,
        grace=grace,
        resources=resources,
        own_flags=own | ({"partition": ",".join(selection.kinds)} if selection and selection.by_partition else {}),
        annotations=given.values,
        warnings=tuple(warnings),
        owner=controller_of(pod).get("uid", ""),
        continues=most_jobs(pod, given.values.get("continue", "")) > 1,
        memory_form=slurm.memory_form,
        gpu_form=slurm.gpu_form,
        exact_nodes=slurm.exact_nodes,
        routed=found.partition and f"A job for this pod goes to partition {found.partition}: {found.reason}",
        misfit=placement.misfit_message(found),
        unrouted=not site.partitions,
        only_hosts=_in_order(selected),
        avoid_hosts=tuple(sorted(hosts.avoid)),
        group=group,
        packing=packing,
        longest=longest,
    )


def pool_request(name: str, flags: Flags, settings: SlurmSettings) -> JobRequest:
    """The request for a job that runs no pod itself. Raises FlagError."""
    general = default_flags(settings)
    usual = merge_flags(general, flags)
    time = sizes.flag_time(usual) if "time" in usual else settings.time
    chosen = merge_flags(general, rule_flags(settings.routes, usual, time, Traits()), flags)
    return plain_request(name, chosen, settings)


def plain_request(name: str, flags: Flags, settings: SlurmSettings) -> JobRequest:
    """As `pool_request`, for flags that have those of the settings and of a route already. Raises FlagError."""
    site_flags(flags, settings, Site())  # A bad number must show now, and not at the submission.
    return JobRequest(
        name,
        {name: value for name, value in flags.items() if name != "time"},
        sizes.flag_time(flags) if "time" in flags else settings.time,
        "time" in flags,
        memory_form=settings.memory_form,
        gpu_form=settings.gpu_form,
        exact_nodes=settings.exact_nodes,
    )


def default_flags(settings: SlurmSettings) -> Flags:
    """The flags that the settings give every job."""
    named = {name: getattr(settings, name) for name in ("account", "partition", "qos", "reservation", "constraint")}
    return merge_flags({name: value for name, value in named.items() if value}, parse_flags(settings.flags))


def timed_flags(request: JobRequest, site: Site) -> Flags:
    """The flags to submit. They are settled only now, since the partitions may have been unknown before."""
    time = request.time
    fixed: Flags = {"time": f"{time}s" if time else "UNLIMITED"} if request.time_is_fixed else {}
    flags = site_flags(request.flags | fixed, request, site)
    longest = max_time(flags, site)
    if time and longest and not request.time_is_fixed:
        time = min(time, longest)
    if time is None:
        return flags | {"time": "UNLIMITED"}
    minutes = math.ceil(time / 60)
    flags["time"] = str(minutes)
    lead = warning_lead(request.grace, 60 * minutes)
    # Where the pod's own deadline stops it in time, a warning that came first would give the wrong reason.
    deadline = request.deadline or math.inf
    if not 60 * minutes - lead - _WARNING_SLACK - _WIND_UP < deadline <= 60 * minutes - request.grace:
        flags["signal"] = f"B:USR2@{lead}"
    return flags


def warning_lead(grace: int, limit: int) -> int:
    """How many seconds before a time limit the pod is told to stop. A short limit leaves it time to run."""
    return min(grace + _WIND_UP, max(limit // 2 - 15, 15), 65535)


def max_time(flags: Flags, site: Site) -> int | None:
    """The longest time limit, in seconds, that all the partitions of such a job allow."""
    return min((each.max_time for each in site.chosen(flags.get("partition")) if each.max_time), default=None)


@functools.lru_cache(maxsize=64)
def _in_order(hosts: frozenset[str]) -> tuple[str, ...]:
    """Pods that select the same thousands of nodes share one list."""
    return tuple(sorted(hosts))


def _rule_flags(pod: Json, given: Annotations, settings: Settings) -> Flags:
    """The flags of the pod's route. A rule is for many pods, so it gives none of them less than its containers need."""
    spec, slurm, terms = pod["spec"], settings.slurm, node_terms(pod["spec"])
    flags = _sized(pod, merge_flags(default_flags(slurm), given.flags), slurm, None)
    if not sizes.gpu_count(flags) and wants_gpu(terms):
        flags = merge_flags(flags, {"gres": "gpu:1"})
    if products(terms) and sizes.gpu_count(flags):  # The product displaces slurm.gpu_type.
        flags = placement.with_gpu_type(flags, "")
    time = sizes.flag_time(flags) if "time" in flags else spec.get("activeDeadlineSeconds") or slurm.time
    labels, priority_class = pod["metadata"].get("labels", {}), spec.get("priorityClassName", "")
    traits = Traits(tuple(products(terms)), labels, priority_class, given.values.get("flavor", ""))
    found = rule_flags(slurm.routes, flags, time, traits)

    cpus, gpus = math.ceil(needs.millicores(spec) / 1000), sum(needs.gpus(spec).values())
    if 0 < sizes.count(found, "cpus-per-task") < cpus:
        del found["cpus-per-task"]
    if gpus and (found.get("gres") or "").lower() == "none":
        del found["gres"]
    if asks_for_gpus(found) and sizes.share_of(found, *sizes.shape(found)).gpus < gpus:
        found = placement.with_gpu_type(found, min(sizes.gpus_by_type(found), default=""), gpus)
    sized = _sized(pod, found, slurm, None)
    if 0 < sizes.share_of(sized, *sizes.shape(sized)).task_memory < needs.memory(spec, 0):
        found = {name: value for name, value in found.items() if name not in sizes.MEMORY_FLAGS}
    return found


def _selection(spec: Json, chosen: Flags, settings: Settings, site: Site, facts: NodeFacts) -> Selection | None:
    """The nodes that the pod's selectors, its affinity to other pods and its kind of GPU leave."""
    terms, more = node_terms(spec), []
    if facts.hosts.only:
        more.append({"key": HOSTNAME, "operator": "In", "values": facts.hosts.only})
    limits = needs.gpus(spec)
    if limits and not any(sizes.gpus_by_type(chosen)):
        if profile := min(needs.mig_profiles(spec), default=""):
            more.append({"key": MIG + profile, "operator": "Exists"})
        # Only a site that has both makers' GPUs can give the wrong one, and flags that name a place are trusted.
        elif len(limits) == 1 and has_both_makers(site) and not settings.slurm.gpu_type and _PLACES.isdisjoint(chosen):
            more.append({"key": f"{min(limits)}.present", "operator": "Exists"})
    if not site.partitions or not (more or any(terms)):
        return None
    return select([term + more for term in terms], compute_nodes(site, settings), settings.node.name, facts.labels)


def _sized(pod: Json, chosen: Flags, settings: SlurmSettings, selection: Selection | None) -> Flags:
    """The flags for what the pod's containers need, below those that settings and annotations have `chosen`."""
    spec = pod["spec"]
    # A pod that selects a node for its GPU has no use for that node without one.
    gpus = sum(needs.gpus(spec).values()) or int(bool(selection and selection.wants_gpu))
    tasks, nodes = sizes.shape(chosen, gpus)
    millicores, memory = needs.millicores(spec), needs.memory(spec, settings.memory)
    if tasks > 1:
        ranked = RankedPod.of(pod, settings.memory)
        millicores, memory = ranked.millicores.rank, ranked.memory_for_each(chosen, tasks, nodes)
    cpus = sizes.count(chosen, "cpus-per-task") or max(math.ceil(millicores / 1000), 1)
    megabytes = math.ceil(memory / (1 << 20))
    derived: Flags = {"ntasks": "1"} if _TASK_FLAGS.isdisjoint(chosen) else {}
    derived["cpus-per-task"] = str(cpus)
    derived |= {"mem-per-cpu": f"{math.ceil(megabytes / cpus)}M"} if tasks > 1 else {"mem": f"{megabytes}M"}
    if gpus:
        usual_type = min(needs.mig_profiles(spec), default=settings.gpu_type)
        gpu_type = "" if selection and selection.wants_type else usual_type
        amount = f"{gpu_type}:{gpus}" if gpu_type else str(gpus)
        name = "gres" if settings.gpu_form != "gpus" else "gpus-per-node" if tasks > 1 else "gpus"
        derived[name] = f"gpu:{amount}" if name == "gres" else amount
    return merge_flags(derived, chosen)


def _resources(pod: Json, flags: Flags, own: Flags, settings: Settings, site: Site) -> Resources:
    """What the job's flags come to. `own` are those that the pod itself chose."""
    spec, (tasks, nodes) = pod["spec"], sizes.shape(flags)
    share = sizes.share_of(flags, tasks, nodes)
    millicores, memory = needs.millicores(spec), needs.memory(spec, settings.pools.memory)
    if tasks > 1:
        ranked = RankedPod.of(pod, settings.pools.memory)
        millicores, memory = math.ceil(ranked.millicores.of(tasks) / tasks), ranked.memory_for_each(own, tasks, nodes)
    # Only --mem=0, which asks for all of each node's memory, leaves the amount open.
    whole_node = min((each.node_memory for each in site.chosen(flags.get("partition"))), default=0)
    needed = math.ceil(needs.memory(spec, settings.slurm.memory) / (1 << 20)) << 20
    return Resources(
        tasks=tasks,
        nodes=nodes,
        nodes_are_fixed=nodes > 1 or "nodes" in flags,
        cpus=share.task_cpus,
        memory=share.task_memory or whole_node // share.tasks or needed,
        gpus=sizes.gpu_count(flags),
        gpu_limits=needs.gpus(spec),
        # The settings' flags size jobs, so they do not change what a pod books in a pool.
        pool_millicores=1000 * share.task_cpus if "cpus-per-task" in own else millicores,
        pool_memory=sizes.task_memory(own, share.tasks, share.task_cpus) or memory,
    )
