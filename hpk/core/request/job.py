"""What a pod asks of Slurm."""

import math
import re
from collections.abc import Mapping
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.units import format_duration, parse_size, parse_time
from hpk.config.settings import Settings
from hpk.config.slurm import SlurmSettings
from hpk.core.podspec import resources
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
class JobRequest:
    name: str
    flags: Flags = field(default_factory=dict)  # all but those for time, which `timed_flags` adds
    time: int | None = None  # seconds; None for no limit
    time_is_fixed: bool = False  # a flag asked for it, so the partition's maximum does not cap it
    deadline: int | None = None  # activeDeadlineSeconds
    grace: int = 30
    tasks: int = 1
    nodes: int = 1  # the most that it may get
    gpus: dict[str, int] = field(default_factory=dict)  # the pod's limits by resource name, for each node
    gpu_count: int = 0  # by limits or by flags
    millicores: int = 0  # this and the next are what a pool books, for each task
    pool_memory: int = 0
    own_flags: Flags = field(default_factory=dict)  # those from annotations
    annotations: dict[str, str] = field(default_factory=dict)  # by short name
    warnings: tuple[Cause, ...] = ()

    def default_limits(self) -> dict[str, int]:
        """What a container without limits may use: its job's share, where a kubelet would say the whole node."""
        cpus = self.flags.get("cpus-per-task") or "1"
        memory = (self.flags.get("mem") or "").removesuffix("M")
        return {"cpu": int(cpus), "memory": int(memory) << 20 if memory.isdecimal() else self.pool_memory}


def job_request(pod: Json, namespace_annotations: Mapping[str, str], settings: Settings, site: Site) -> JobRequest:
    """Raises RefusedError."""
    spec = pod["spec"]
    given = read_annotations(pod["metadata"].get("annotations") or {}, namespace_annotations)
    chosen = merge_flags(default_flags(settings.slurm), given.flags)
    gpus = resources.gpus(spec)
    millicores = resources.millicores(spec)
    deadline, grace = spec.get("activeDeadlineSeconds"), spec.get("terminationGracePeriodSeconds", 30)
    try:
        tasks, nodes = _shape(chosen, sum(gpus.values()))
        cpus = _count(chosen, "cpus-per-task") or max(math.ceil(millicores / 1000), 1)
        time = _flag_time(chosen) if "time" in chosen else deadline + grace if deadline else settings.slurm.time
    except FlagError as error:
        raise RefusedError("InvalidFlags", str(error)) from None
    derived: Flags = {"ntasks": "1"} if _TASK_FLAGS.isdisjoint(chosen) else {}
    derived["cpus-per-task"] = str(cpus)
    megabytes = math.ceil(resources.memory(spec, settings.slurm.memory) / (1 << 20))
    derived |= {"mem-per-cpu": f"{math.ceil(megabytes / cpus)}M"} if tasks > 1 else {"mem": f"{megabytes}M"}
    derived |= _gpu_flags(sum(gpus.values()), settings.slurm, spread=tasks > 1)
    flags = merge_flags(derived, chosen)
    warnings = list(given.warnings)
    longest = _max_time(flags, site)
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
        tasks=tasks,
        nodes=nodes,
        gpus=gpus,
        gpu_count=_gpu_count(flags),
        millicores=1000 * cpus if "cpus-per-task" in given.flags else millicores,
        pool_memory=_flag_memory(given.flags, cpus) // (math.ceil(tasks / nodes) if "mem" in given.flags else 1)
        or resources.memory(spec, settings.pools.memory),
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
    """All the request's flags. The time is capped this late because the site may have been unknown before."""
    longest = _max_time(request.flags, site)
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


def _max_time(flags: Flags, site: Site) -> int | None:
    return min((each.max_time for each in site.chosen(flags.get("partition")) if each.max_time), default=None)


def _flag_time(flags: Flags) -> int | None:
    try:
        return parse_time(flags["time"] or "")
    except ValueError:
        raise FlagError(f"--time={flags['time']} is not a time; write minutes, HH:MM:SS or D-HH:MM:SS") from None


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


def _flag_memory(flags: Flags, cpus: int) -> int:
    """Bytes for each task, or 0 if the flags do not say."""
    text = flags.get("mem") or flags.get("mem-per-cpu") or "0"
    try:
        return parse_size(f"{text}M" if text.isdigit() else text) * (1 if "mem" in flags else cpus)
    except ValueError:
        return 0


def _gpu_flags(count: int, settings: SlurmSettings, *, spread: bool) -> Flags:
    if not count:
        return {}
    amount = f"{settings.gpu_type}:{count}" if settings.gpu_type else str(count)
    if settings.gpu_form == "gres":
        return {"gres": f"gpu:{amount}"}
    return {"gpus-per-node" if spread else "gpus": amount}
