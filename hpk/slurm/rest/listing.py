"""Turns slurmrestd's jobs, partitions and nodes into the lines of squeue, sinfo and scontrol. No I/O and no clock."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from hpk.base.records import Json

# Since v0.0.40 a job's state is a list: its base, and flags. squeue shows the first of these flags in the base's place.
_SHOWN_FLAGS = (
    *("COMPLETING", "STAGE_OUT", "CONFIGURING", "RESIZING", "REQUEUED", "REQUEUE_FED"),
    *("REQUEUE_HOLD", "SPECIAL_EXIT", "STOPPED", "REVOKED", "RESV_DEL_HOLD", "SIGNALING"),
)
# scontrol's name for a partition's rule, and its place in v0.0.38 and in later versions.
_RULES = """PartitionName:name:name State:state:partition/state AllowGroups:allowed_groups:groups/allowed
    AllowAccounts:allowed_accounts:accounts/allowed DenyAccounts:denied_accounts:accounts/deny
    AllowQos:allowed_qos:qos/allowed DenyQos:denied_qos:qos/deny MaxNodes:maximum_nodes_per_job:maximums/nodes
    MaxCPUsPerNode:maximum_cpus_per_node:maximums/cpus_per_node
    MaxMemPerCPU:maximum_memory_per_cpu:maximums/partition_memory_per_cpu
    MaxMemPerNode:maximum_memory_per_node:maximums/partition_memory_per_node
    DefMemPerCPU:default_memory_per_cpu:defaults/partition_memory_per_cpu
    DefMemPerNode:default_memory_per_node:defaults/partition_memory_per_node"""
_SWITCHES = {"hidden": "Hidden", "root_only": "RootOnly"}


def state_of(job: Json) -> str:
    states = _words(job.get("job_state"))
    return next((flag for flag in _SHOWN_FLAGS if flag in states), states[0] if states else "?")


def job_line(job: Json, form: str, now: float) -> str:
    state, limit = state_of(job), _number(job.get("time_limit"))
    start, end = _number(job.get("start_time")) or 0, _number(job.get("end_time")) or 0
    # A waiting job's start is only a forecast, and so is a running job's end.
    waiting = "PENDING" in _words(job.get("job_state")) or not start
    elapsed = 0 if waiting else max(int(min(end or now, now) - start), 0)
    fields = {
        "i": job["job_id"],
        "T": state,
        "C": _number(job.get("cpus")) or 0,
        "M": _clock(elapsed),
        "L": _clock(limit and max(60 * limit - elapsed, 0), "0:00" if limit else "UNLIMITED"),
        "N": job.get("nodes"),
        "S": datetime.fromtimestamp(start).isoformat() if start else "N/A",
        "r": job.get("state_reason") or "None",
        "j": job.get("name"),
        "k": job.get("comment"),
        # v0.0.38 cannot be told a script's path. hpk's scripts start in their own folders.
        "o": job.get("command") or f"{job.get('current_working_directory')}/job.sh",
    }
    return _line(form, fields)


def default_partition(partitions: Sequence[Json]) -> str:
    """Empty if the reply does not tell, as in the versions from v0.0.40 to v0.0.42."""
    marked = [each for each in partitions if "DEFAULT" in map(str.upper, _words(each.get("flags")))]
    return str((marked or partitions)[0]["name"]) if marked or len(partitions) == 1 else ""


def site_lines(partitions: Iterable[Json], nodes: Sequence[Json], default: str, form: str) -> list[str]:
    """One line for each partition's nodes of one kind."""
    lines: list[str] = []
    for partition in partitions:
        name, limit = partition["name"], _number(_field(partition, "max_time_limit", "maximums/time"))
        kinds = defaultdict(list)
        for node in (node for node in nodes if name in _words(node.get("partitions"))):
            fields = {
                "P": name + "*" * (name == default),
                "l": _clock(limit and 60 * limit, "infinite"),
                "c": node.get("cpus"),
                "m": node.get("real_memory"),
                "G": node.get("gres") or "(null)",
                "f": ",".join(_words(node.get("features"))) or "(null)",
                "N": "\0",
            }
            kinds[_line(form, fields)].append(node["name"])
        lines += (line.replace("\0", ",".join(names)) for line, names in kinds.items())
    return lines


def partition_line(partition: Json) -> str:
    rules = {_SWITCHES[flag]: "YES" for flag in map(str.lower, _words(partition.get("flags"))) if flag in _SWITCHES}
    for name, old, new in (rule.split(":") for rule in _RULES.split()):
        value = _field(partition, old, new)
        rules[name] = ",".join(_words(value if isinstance(value, str | list) else _number(value)))
    if _field(partition, "", "maximums/oversubscribe/jobs") == 0:
        rules["OverSubscribe"] = "EXCLUSIVE"
    return " ".join(f"{name}={value}" for name, value in rules.items() if value) + "\n"


def _field(record: Json, old: str, new: str) -> object:
    value: object = record
    for key in [old] if old in record else new.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _line(form: str, fields: Mapping[str, object]) -> str:
    """A field that the API does not give reads as sinfo's does when Slurm does not know it."""
    values = {letter: "" if value is None else str(value).replace("\n", " ") for letter, value in fields.items()}
    return re.sub(r"%(\w)", lambda letter: values.get(letter[1], "n/a"), form) + "\n"


def _words(value: object) -> list[str]:
    return [str(word) for word in value] if isinstance(value, list) else str(value).split(",") if value else []


def _number(value: object) -> int | None:
    """None for one that is unset or infinite. Since v0.0.40 such a number is an object."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return value if isinstance(value, int) and 0 <= value < 0xFFFFFFFE else None


def _clock(seconds: int | None, otherwise: str = "0:00") -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}" if seconds else otherwise
