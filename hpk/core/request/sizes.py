"""What a job's flags come to, in tasks, CPUs, memory and GPUs. Each function raises FlagError for a bad number."""

import contextlib
import math
import re
from fractions import Fraction

from hpk.base.frozen import frozen
from hpk.base.units import parse_size, parse_time
from hpk.model.flags import FlagError, Flags, asks_for_gpus
from hpk.model.site import host_set

MEMORY_FLAGS = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPU_COUNTS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"}


@frozen
class Share:
    """What a job has on the fullest of its nodes."""

    tasks: int
    task_cpus: int
    task_memory: int  # bytes; 0 if the flags do not say, or ask for all
    gpus: int
    min_cpus: int = 0

    @property
    def cpus(self) -> int:
        return max(self.tasks * self.task_cpus, self.min_cpus)

    @property
    def memory(self) -> int:
        return self.tasks * self.task_memory


def share_of(flags: Flags, tasks: int, nodes: int) -> Share:
    gpus, on_a_node = gpu_count(flags), math.ceil(tasks / nodes)
    for_each_task = "gpus-per-task" in flags or "gpu" in (flags.get("tres-per-task") or "")
    task_gpus = Fraction(gpus, 1 if for_each_task else tasks if "gpus" in flags else on_a_node)
    cpus = _task_cpus(flags, task_gpus)
    node_gpus = math.ceil(gpus / nodes) if "gpus" in flags else int(task_gpus * on_a_node)
    return Share(on_a_node, cpus, task_memory(flags, on_a_node, cpus, task_gpus), node_gpus, count(flags, "mincpus"))


def shape(flags: Flags, gpus: int = 0) -> tuple[int, int]:
    """Tasks and nodes, as far as the flags tell."""
    nodes = max(node_counts(flags), default=0) or max(len(named_hosts(flags, "nodelist")), 1)
    per_gpu = count(flags, "ntasks-per-gpu") * (gpu_count(flags) or gpus)
    per_node = count(flags, "ntasks-per-node") or count(flags, "ntasks-per-socket") or per_gpu or 1
    return count(flags, "ntasks") or nodes * per_node, nodes


def node_counts(flags: Flags) -> list[int]:
    """The numbers in --nodes, which may be a range."""
    numbers = re.findall(r"\d{1,9}", (flags.get("nodes") or "").partition(":")[0])
    return [max(int(number), 1) for number in numbers]


def named_hosts(flags: Flags, name: str) -> frozenset[str]:
    try:
        return host_set(flags.get(name) or "")
    except ValueError:
        raise FlagError(f"--{name}={flags[name]} is not a list of nodes") from None


def count(flags: Flags, name: str) -> int:
    """0 if the flag is absent."""
    if name not in flags:
        return 0
    text = (flags[name] or "").strip()
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text, re.ASCII):
        raise FlagError(f"--{name}={text} is not a whole number above 0")
    return int(text)


def gpu_count(flags: Flags) -> int:
    return sum(gpus_by_type(flags).values())


def gpus_by_type(flags: Flags) -> dict[str, int]:
    """The type is empty where any will do."""
    if not asks_for_gpus(flags):
        return {}
    found: dict[str, int] = {}
    for name in sorted(_GPU_COUNTS & flags.keys()):
        for item in (flags[name] or "").split(","):
            text = f"gpu:{item}" if "gpus" in name else item.replace("=", ":")
            if match := re.fullmatch(r"(?:gres[:/])?gpu(?::([^:]+))??(?::(\d{1,9}))?", text.strip()):
                found[match[1] or ""] = found.get(match[1] or "", 0) + int(match[2] or 1)
    return {gpu_type: number for gpu_type, number in found.items() if number} if found else {"": 1}


def task_memory(flags: Flags, tasks_on_node: int, cpus: int, gpus: Fraction | int = 0) -> int:
    """Bytes for each task, or 0 if the flags do not say."""
    for name, factor in zip(MEMORY_FLAGS, (Fraction(1, tasks_on_node), cpus, gpus), strict=True):
        if text := flags.get(name):
            with contextlib.suppress(ValueError):  # Slurm refuses such a job in its own words.
                return int(parse_size(f"{text}M" if text.isdigit() else text) * factor)
    return 0


def flag_time(flags: Flags) -> int | None:
    try:
        return parse_time(flags["time"] or "")
    except ValueError:
        raise FlagError(f"--time={flags['time']} is not a time; write minutes, HH:MM:SS or D-HH:MM:SS") from None


def _task_cpus(flags: Flags, gpus: Fraction) -> int:
    if in_list := re.search(r"\bcpu[:=](\d{1,9})", flags.get("tres-per-task") or ""):
        return max(int(in_list[1]), 1)
    return count(flags, "cpus-per-task") or max(int(count(flags, "cpus-per-gpu") * gpus), 1)
