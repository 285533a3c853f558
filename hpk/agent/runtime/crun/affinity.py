"""Keeps containers to the CPUs that Slurm has bound the agent to.

crun gives each process all of the node's CPUs, and expects a cpuset to narrow them. With task/affinity there is none.
"""

import contextlib
import os

from hpk.base.records import Json

# crun runs this after it has reset the affinity, before the command. The input is the state of the container.
_HOOK = """
while read -r line || [ "$line" ]; do state=$state$line; done
pid=${state#*'"pid":'}
exec taskset -pc "$0" ${pid%%,*} >/dev/null
"""
_CRUN_CPUS = 192  # crun 1.27 writes past its buffer if execCPUAffinity names this CPU or a later one.


def _bound_cpus() -> list[int]:
    """Empty if the agent may use all."""
    cpus = os.sched_getaffinity(0)
    return sorted(cpus) if len(cpus) != os.cpu_count() else []


def _text(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))


def for_run(configuration: Json) -> Json:
    if not (cpus := _bound_cpus()):
        return configuration
    hook = {"path": "/bin/sh", "args": ["sh", "-c", _HOOK, _text(cpus)], "env": [f"PATH={os.environ['PATH']}"]}
    hooks = configuration.get("hooks", {})
    return configuration | {"hooks": hooks | {"createRuntime": [*hooks.get("createRuntime", ()), hook]}}


def for_exec(process: Json) -> Json:
    cpus = _bound_cpus()
    return process | {"execCPUAffinity": {"final": _text(cpus)}} if cpus and cpus[-1] < _CRUN_CPUS else process


def after_exec(pid: int) -> None:
    """Bind a command that crun could not. What it has forked in its first moments is missed."""
    if (cpus := _bound_cpus()) and cpus[-1] >= _CRUN_CPUS:
        with contextlib.suppress(OSError):  # It may have ended already.
            os.sched_setaffinity(pid, cpus)
