"""What a pod asks of Slurm."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import field
from fractions import Fraction
from operator import attrgetter

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.units import format_duration, parse_size, parse_time
from hpk.config.settings import Settings, SlurmSettings
from hpk.core.podspec import resources as needs
from hpk.core.request.annotations import read_annotations
from hpk.model.cause import Cause, RefusedError
from hpk.model.flags import FlagError, Flags, asks_for_gpus, merge_flags, parse_flags
from hpk.model.hostlist import expand_hosts
from hpk.model.site import Site

_TASK_FLAGS = {"ntasks", "nodes", "nodelist", "nodefile", "ntasks-per-node", "ntasks-per-socket", "ntasks-per-gpu"}
_GPU_COUNTS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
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
        time = _flag_time(chosen) if "time" in chosen else deadline + grace if deadline else settings.slurm.time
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
    )


def pool_request(name: str, flags: Flags, settings: SlurmSettings) -> JobRequest:
    """The request for a job that runs no pod itself. Raises FlagError."""
    chosen = merge_flags(default_flags(settings), flags)
    time = _flag_time(chosen) if "time" in chosen else settings.time
    rest = {name: value for name, value in chosen.items() if name != "time"}
    return JobRequest(name, rest, time, time_is_fixed="time" in chosen)


def default_flags(settings: SlurmSettings) -> Flags:
    """The flags that the settings give every job."""
    named = {"account": settings.account, "partition": settings.partition, "qos": settings.qos}
    return merge_flags({name: value for name, value in named.items() if value}, parse_flags(settings.flags))


def timed_flags(request: JobRequest, site: Site) -> Flags:
    """All the request's flags. The time is capped only now, since the partitions may have been unknown before."""
    longest = max_time(request.flags, site)
    time = request.time
    if time and longest and not request.time_is_fixed:
        time = min(time, longest)
    if time is None:
        return request.flags | {"time": "UNLIMITED"}
    minutes = math.ceil(time / 60)
    flags = request.flags | {"time": str(minutes)}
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


def _flag_time(flags: Flags) -> int | None:
    try:
        return parse_time(flags["time"] or "")
    except ValueError:
        raise FlagError(f"--time={flags['time']} is not a time; write minutes, HH:MM:SS or D-HH:MM:SS") from None


def _size(spec: Json, chosen: Flags, own: Flags, settings: Settings, site: Site) -> tuple[Flags, Resources]:
    """The job's flags, and what they come to. `chosen` is from settings and annotations, `own` from the latter."""
    gpu_limits, millicores = needs.gpus(spec), needs.millicores(spec)
    tasks, nodes = _shape(chosen, sum(gpu_limits.values()))
    cpus = _count(chosen, "cpus-per-task") or max(math.ceil(millicores / 1000), 1)
    megabytes = math.ceil(needs.memory(spec, settings.slurm.memory) / (1 << 20))
    derived: Flags = {"ntasks": "1"} if _TASK_FLAGS.isdisjoint(chosen) else {}
    derived["cpus-per-task"] = str(cpus)
    derived |= {"mem-per-cpu": f"{math.ceil(megabytes / cpus)}M"} if tasks > 1 else {"mem": f"{megabytes}M"}
    derived |= _gpu_flags(sum(gpu_limits.values()), settings.slurm, spread=tasks > 1)
    flags = merge_flags(derived, chosen)

    gpus, on_a_node = _gpu_count(flags), math.ceil(tasks / nodes)
    task_gpus = Fraction(gpus, 1 if "gpus-per-task" in flags else tasks if "gpus" in flags else on_a_node)
    task_cpus = _task_cpus(flags, task_gpus)
    # Only --mem=0, which asks for all of each node's memory, leaves the amount open.
    whole_node = min((each.node_memory for each in site.chosen(flags.get("partition"))), default=0)
    return flags, Resources(
        tasks=tasks,
        nodes=nodes,
        nodes_are_fixed=nodes > 1 or "nodes" in flags,
        cpus=task_cpus,
        memory=_task_memory(flags, on_a_node, task_cpus, task_gpus) or whole_node // on_a_node or megabytes << 20,
        gpus=gpus,
        gpu_limits=gpu_limits,
        # The settings' flags size jobs, so they do not change what a pod books in a pool.
        pool_millicores=1000 * cpus if "cpus-per-task" in own else millicores,
        pool_memory=_task_memory(own, on_a_node, cpus) or needs.memory(spec, settings.pools.memory),
    )


def _shape(flags: Flags, gpus: int) -> tuple[int, int]:
    """Tasks and nodes, as far as the flags tell."""
    nodes = max(map(int, re.findall(r"\d{1,9}", (flags.get("nodes") or "").partition(":")[0])), default=0)
    if not nodes:
        try:
            nodes = max(len(expand_hosts(flags.get("nodelist") or "")), 1)
        except ValueError:
            raise FlagError(f"--nodelist={flags['nodelist']} is not a list of nodes") from None
    per_gpu = _count(flags, "ntasks-per-gpu") * (_gpu_count(flags) or gpus)
    per_node = _count(flags, "ntasks-per-node") or _count(flags, "ntasks-per-socket") or per_gpu or 1
    return _count(flags, "ntasks") or nodes * per_node, nodes


def _count(flags: Flags, name: str) -> int:
    """0 if the flag is absent."""
    if name not in flags:
        return 0
    text = (flags[name] or "").strip()
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text, re.ASCII):
        raise FlagError(f"--{name}={text} is not a whole number above 0")
    return int(text)


def _gpu_count(flags: Flags) -> int:
    if not asks_for_gpus(flags):
        return 0
    lists = (f"gpu:{value}" if "gpus" in name else value for name, value in flags.items() if name in _GPU_COUNTS)
    counts = re.findall(r"gpu(?::[^:,]+)??:(\d{1,9})(?:,|$)", ",".join(filter(None, lists)))
    return max(sum(map(int, counts)), 1)


def _task_cpus(flags: Flags, gpus: Fraction) -> int:
    if in_list := re.search(r"\bcpu[:=](\d{1,9})", flags.get("tres-per-task") or ""):
        return max(int(in_list[1]), 1)
    return _count(flags, "cpus-per-task") or max(int(_count(flags, "cpus-per-gpu") * gpus), 1)


def _task_memory(flags: Flags, tasks_on_node: int, cpus: int, gpus: Fraction | int = 0) -> int:
    """Bytes for each task, or 0 if the flags do not say."""
    for name, factor in (("mem", Fraction(1, tasks_on_node)), ("mem-per-cpu", cpus), ("mem-per-gpu", gpus)):
        if text := flags.get(name):
            with contextlib.suppress(ValueError):  # Slurm refuses such a job in its own words.
                return int(parse_size(f"{text}M" if text.isdigit() else text) * factor)
    return 0


def _gpu_flags(count: int, settings: SlurmSettings, *, spread: bool) -> Flags:
    if not count:
        return {}
    amount = f"{settings.gpu_type}:{count}" if settings.gpu_type else str(count)
    if settings.gpu_form == "gres":
        return {"gres": f"gpu:{amount}"}
    return {"gpus-per-node" if spread else "gpus": amount}
