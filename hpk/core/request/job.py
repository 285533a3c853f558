"""What a pod asks of Slurm."""

import math
from collections.abc import Mapping
from dataclasses import field
from operator import attrgetter

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.units import format_duration
from hpk.config.settings import Settings, SlurmSettings
from hpk.core.podspec import resources as needs
from hpk.core.request import sizes
from hpk.core.request.annotations import read_annotations
from hpk.core.request.forms import site_flags
from hpk.model.cause import Cause, RefusedError
from hpk.model.flags import FlagError, Flags, merge_flags, parse_flags
from hpk.model.site import Site

_TASK_FLAGS = {"ntasks", "nodes", "nodelist", "nodefile", "ntasks-per-node", "ntasks-per-socket", "ntasks-per-gpu"}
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
class JobRequest:
    name: str
    flags: Flags = field(default_factory=dict)  # all but those for time, which `timed_flags` adds
    time: int | None = None  # seconds; None for no limit
    time_is_fixed: bool = False  # a flag asked for it, so the partition's maximum does not cap it
    deadline: int | None = None  # activeDeadlineSeconds
    grace: int = 30
    resources: Resources = field(default_factory=Resources)
    own_flags: Flags = field(default_factory=dict)  # those from annotations
    annotations: dict[str, str] = field(default_factory=dict)  # by short name
    warnings: tuple[Cause, ...] = ()
    owner: str = ""  # the UID of the pod's controller
    memory_form: str = "mem"
    gpu_form: str = "gres"
    routed: str = ""  # which partition hpk picked in the place of the default one, and why
    misfit: str = ""  # which limits the pod passes, if no partition can hold it
    unrouted: bool = False  # It was made before Slurm had told its partitions.
    only_hosts: tuple[str, ...] = ()  # the nodes that the pod must keep to, if any; the flags say the same
    avoid_hosts: tuple[str, ...] = ()  # and those that it must keep away from

    # A site's own template sees the request as `job`, and may use these names.
    tasks = property(attrgetter("resources.tasks"))
    nodes = property(attrgetter("resources.nodes"))
    gpus = property(attrgetter("resources.gpu_limits"))
    gpu_count = property(attrgetter("resources.gpus"))
    millicores = property(attrgetter("resources.pool_millicores"))
    pool_memory = property(attrgetter("resources.pool_memory"))

    def default_limits(self) -> dict[str, int]:
        """What a container without limits may use: its task's part of the job, where a kubelet says the whole node."""
        return {"cpu": self.resources.cpus, "memory": self.resources.memory}


def job_request(pod: Json, namespace_annotations: Mapping[str, str], settings: Settings, site: Site) -> JobRequest:
    """Annotations win over the settings, and both over what the pod's containers ask for. Raises RefusedError."""
    spec = pod["spec"]
    given = read_annotations(pod["metadata"].get("annotations") or {}, namespace_annotations)
    chosen = merge_flags(default_flags(settings.slurm), given.flags)
    deadline, grace = spec.get("activeDeadlineSeconds"), spec.get("terminationGracePeriodSeconds", 30)
    try:
        flags, resources = _size(spec, chosen, given.flags, settings, site)
        time = sizes.flag_time(chosen) if "time" in chosen else deadline + grace if deadline else settings.slurm.time
    except FlagError as error:
        raise RefusedError("InvalidFlags", str(error)) from None
    warnings = list(given.warnings)
    longest = max_time(flags, site)
    if deadline and longest and deadline > longest and "time" not in chosen:
        message = f"activeDeadlineSeconds is longer than the partition's maximum of {format_duration(longest)}"
        warnings.append(Cause("TimeLimitCapped", message))
    return JobRequest(
        name=pod["metadata"]["name"],
        flags={name: value for name, value in flags.items() if name != "time"},
        time=time,
        time_is_fixed="time" in chosen,
        deadline=deadline,
        grace=grace,
        resources=resources,
        own_flags=given.flags,
        annotations=given.values,
        warnings=tuple(warnings),
        owner=next((each["uid"] for each in pod["metadata"].get("ownerReferences", ()) if each.get("controller")), ""),
        memory_form=settings.slurm.memory_form,
        gpu_form=settings.slurm.gpu_form,
    )


def pool_request(name: str, flags: Flags, settings: SlurmSettings) -> JobRequest:
    """The request for a job that runs no pod itself. Raises FlagError."""
    chosen = merge_flags(default_flags(settings), flags)
    time = sizes.flag_time(chosen) if "time" in chosen else settings.time
    rest = {name: value for name, value in chosen.items() if name != "time"}
    request = JobRequest(
        name, rest, time, "time" in chosen, memory_form=settings.memory_form, gpu_form=settings.gpu_form
    )
    timed_flags(request, Site())  # A bad number must show now, and not at the submission.
    return request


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


def _size(spec: Json, chosen: Flags, own: Flags, settings: Settings, site: Site) -> tuple[Flags, Resources]:
    """The job's flags, and what they come to. `chosen` is from settings and annotations, `own` from the latter."""
    gpu_limits, millicores = needs.gpus(spec), needs.millicores(spec)
    tasks, nodes = sizes.shape(chosen, sum(gpu_limits.values()))
    cpus = sizes.count(chosen, "cpus-per-task") or max(math.ceil(millicores / 1000), 1)
    megabytes = math.ceil(needs.memory(spec, settings.slurm.memory) / (1 << 20))
    derived: Flags = {"ntasks": "1"} if _TASK_FLAGS.isdisjoint(chosen) else {}
    derived["cpus-per-task"] = str(cpus)
    derived |= {"mem-per-cpu": f"{math.ceil(megabytes / cpus)}M"} if tasks > 1 else {"mem": f"{megabytes}M"}
    derived |= _gpu_flags(sum(gpu_limits.values()), settings.slurm, spread=tasks > 1)
    flags = merge_flags(derived, chosen)

    site_flags(flags, settings.slurm, Site())  # A bad number must show now, and not at the submission.
    share = sizes.share_of(flags, tasks, nodes)
    # Only --mem=0, which asks for all of each node's memory, leaves the amount open.
    whole_node = min((each.node_memory for each in site.chosen(flags.get("partition"))), default=0)
    return flags, Resources(
        tasks=tasks,
        nodes=nodes,
        nodes_are_fixed=nodes > 1 or "nodes" in flags,
        cpus=share.task_cpus,
        memory=share.task_memory or whole_node // share.tasks or megabytes << 20,
        gpus=sizes.gpu_count(flags),
        gpu_limits=gpu_limits,
        # The settings' flags size jobs, so they do not change what a pod books in a pool.
        pool_millicores=1000 * cpus if "cpus-per-task" in own else millicores,
        pool_memory=sizes.task_memory(own, share.tasks, cpus) or needs.memory(spec, settings.pools.memory),
    )


def _gpu_flags(count: int, settings: SlurmSettings, *, spread: bool) -> Flags:
    if not count:
        return {}
    amount = f"{settings.gpu_type}:{count}" if settings.gpu_type else str(count)
    if settings.gpu_form != "gpus":
        return {"gres": f"gpu:{amount}"}
    return {"gpus-per-node" if spread else "gpus": amount}
