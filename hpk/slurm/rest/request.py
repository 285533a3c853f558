"""Turns sbatch's flags into slurmrestd's description of a job. No I/O and no clock."""

import math
import re
from collections.abc import Mapping

from hpk.base.records import Json
from hpk.base.units import parse_size, parse_time
from hpk.model.flags import FlagError, Flags
from hpk.model.variables import JobVariables

OLD = 38  # the version that takes sbatch's own syntax

# For each flag, its field in v0.0.38 and in later versions. A dash means that there is none.
# Slurm 22.05's slurmrestd frees `argv` and `batch_features` twice, and dies, so v0.0.38 must get neither.
_TEXT = """account:account:account partition:partition:partition qos:qos:qos reservation:reservation:reservation
    constraint:constraints:constraints prefer:prefer:prefer comment:comment:comment job-name:name:name
    chdir:current_working_directory:current_working_directory output:standard_output:standard_output
    dependency:dependency:dependency licenses:licenses:licenses wckey:wckey:wckey mcs-label:mcs_label:mcs_label
    mail-user:mail_user:mail_user nodes:nodes:nodes nodelist:nodelist:required_nodes begin:begin_time:begin_time
    exclude:exclude_nodes:excluded_nodes deadline:deadline:deadline batch:-:batch_features
    bb:burst_buffer:burst_buffer network:-:network extra:-:extra"""
_NUMBERS = """ntasks:tasks:tasks cpus-per-task:cpus_per_task:cpus_per_task ntasks-per-node:tasks_per_node:tasks_per_node
    ntasks-per-socket:tasks_per_socket:tasks_per_socket ntasks-per-core:tasks_per_core:tasks_per_core
    mincpus:minimum_cpus_per_node:minimum_cpus_per_node threads-per-core:threads_per_core:threads_per_core
    sockets-per-node:sockets_per_node:sockets_per_node core-spec:core_specification:core_specification nice:nice:nice"""
_SIZES = """mem:memory_per_node:memory_per_node mem-per-cpu:memory_per_cpu:memory_per_cpu
    tmp:temporary_disk_per_node:temporary_disk_per_node"""
_TIMES = "time:time_limit:time_limit time-min:time_minimum:time_minimum"
_RESOURCES = """gres:gres:tres_per_node gpus:gpus:tres_per_job gpus-per-node:gpus_per_node:tres_per_node
    gpus-per-task:gpus_per_task:tres_per_task gpus-per-socket:gpus_per_socket:tres_per_socket
    cpus-per-gpu:cpus_per_gpu:cpus_per_tres mem-per-gpu:memory_per_gpu:memory_per_tres"""
_OTHERS = """exclusive:exclusive:shared oversubscribe:exclusive:shared hold:hold:hold no-requeue:no_requeue:requeue
    open-mode:open_mode:open_mode signal:signal:kill_warning_signal mail-type:mail_type:mail_type"""
_FIELDS = {
    flag: (old, new, kind)
    for kind in (_TEXT, _NUMBERS, _SIZES, _TIMES, _RESOURCES, _OTHERS)
    for flag, old, new in (entry.split(":") for entry in kind.split())
}
# sbatch puts these into the job's environment, where srun finds them.
_VARIABLES = {"ntasks": "NTASKS NPROCS", "cpus-per-task": "CPUS_PER_TASK", "ntasks-per-node": "NTASKS_PER_NODE"}
_MAIL = {"ALL": "BEGIN END FAIL REQUEUE STAGE_OUT", "NONE": "", "TIME_LIMIT": "TIME=100%"}


def describe(flags: Flags, script: str, command: str, environment: Mapping[str, str], version: int) -> Json:
    """The body of a submission. `command` is what listings will show. Raises FlagError, which names the flag."""
    if re.search(r"\A(?:[ \t]*(?:#.*)?\n)*?#SBATCH\b", script):
        raise FlagError("slurmrestd ignores the script's #SBATCH lines; put those flags in slurm.flags")
    job: Json = {"current_working_directory": "/"} | ({} if version == OLD else {"argv": [command]})
    if version == OLD and "signal" in flags:
        script, flags = _with_timer(script, flags), {name: flags[name] for name in flags if name != "signal"}
    for name, value in flags.items():
        if name == "parsable" or (name, value) == ("propagate", "NONE"):  # The API carries no limits along.
            continue
        old, new, kind = _FIELDS.get(name, ("-", "-", ""))
        if (old if version == OLD else new) == "-":
            raise FlagError(f"--{name} cannot be sent through slurmrestd (API v0.0.{version})")
        try:
            fields = {old: _old_value(name, value, kind)} if version == OLD else _fields(name, value, new, kind)
        except ValueError:
            raise FlagError(f"--{name}={value or ''} is not a value that slurmrestd can be sent") from None
        job |= {
            key: f"{job[key]},{item}" if key in job and kind is _RESOURCES else item for key, item in fields.items()
        }
    variables = {f"SLURM_{each}": str(flags[name]) for name in flags for each in _VARIABLES.get(name, "").split()}
    variables = {**environment, **variables}
    if version == OLD:
        return {"script": script, "job": job | {"environment": variables}}
    return {"script": script, "job": job | _implied(job) | {"environment": [f"{k}={v}" for k, v in variables.items()]}}


def _with_timer(script: str, flags: Flags) -> str:
    """v0.0.38 cannot aim the warning of the time limit at the script, so the agent is told when to stop."""
    limit, lead = parse_time(flags.get("time") or "0"), int((flags["signal"] or "").partition("@")[2])
    if not limit:
        return script
    first, _, rest = script.partition("\n")
    (name,) = JobVariables(warning_at=1).environment()
    seconds = limit - lead - min(limit // 10, 30)  # The job began a little before its script.
    return f"{first}\nexport {name}=$(($(/bin/date +%s) + {seconds}))\n{rest}"


def _old_value(name: str, value: str | None, kind: str) -> object:
    if name in ("exclusive", "oversubscribe"):
        return value or name
    if kind is _NUMBERS:
        return _number(name, value)
    return True if value is None else value


def _fields(name: str, value: str | None, field: str, kind: str) -> Json:
    text = value or ""
    if kind is _TEXT:
        return {field: text}
    if kind is _NUMBERS:
        return {field: _number(name, value)}
    if kind is _SIZES:
        return {field: _megabytes(text)}
    if kind is _TIMES:
        seconds = parse_time(text)
        return {field: {"set": bool(seconds), "infinite": not seconds, "number": math.ceil((seconds or 0) / 60)}}
    if name == "gres":
        items = [f"gres/{re.sub('^gres[:/]', '', item)}" for item in text.split(",") if item.lower() != "none"]
        return {field: ",".join(items)} if items else {}
    if kind is _RESOURCES:
        amounts = [_megabytes(text)] if name == "mem-per-gpu" else text.split(",")
        return {field: ",".join(f"gres/gpu:{amount}" for amount in amounts)}
    if name == "signal":
        signal, _, lead = text.removeprefix("B:").partition("@")
        flags = ["BATCH_JOB"] if text.startswith("B:") else []
        return {field: signal, "kill_warning_delay": int(lead or 60), "kill_warning_flags": flags}
    if name == "mail-type":
        events = (_MAIL.get(word, re.sub(r"TIME_LIMIT_(\d+)", r"TIME=\1%", word)) for word in text.upper().split(","))
        return {field: " ".join(events).split()}
    others = {"exclusive": [text or "none"], "oversubscribe": [name], "open-mode": [text.upper()], "hold": True}
    return {field: others.get(name, False)}


def _implied(job: Json) -> Json:
    """What sbatch works out for the controller."""
    exact = {
        "tasks": "TASK_COUNT",
        "cpus_per_task": "CPU_COUNT",
        "memory_per_node": "MEMORY",
        "memory_per_cpu": "MEMORY",
    }
    nodes = int(found[0]) if (found := re.match(r"\d+", job.get("nodes", ""))) else 1
    tasks = job.get("tasks") or nodes * job.get("tasks_per_node", 1)
    return {
        "flags": [f"EXACT_{what}_REQUESTED" for field, what in exact.items() if field in job],
        "minimum_cpus": tasks * job.get("cpus_per_task", 1),
    }


def _number(name: str, value: str | None) -> int:
    return 100 if name == "nice" and value is None else int(value or "")


def _megabytes(text: str) -> int:
    return int(text) if text.isdigit() else math.ceil(parse_size(text) / (1 << 20))
