"""Suggests requests that are closer to what a workload's pods use."""

import math
from collections.abc import Sequence

from hpk.base.frozen import frozen
from hpk.base.units import format_size
from hpk.core.usage.journal import Stay
from hpk.core.usage.summary import cores_used

LEAST_RUN = 60  # seconds; a shorter run is mostly its start
_CPU_ROOM, _MEMORY_ROOM = 1.25, 1.5
_MEMORY_STEP, _MEMORY_WORTH_SAVING = 64 << 20, 512 << 20
_PACKED_KINDS = ("Deployment/", "StatefulSet/", "DaemonSet/")


@frozen
class Advice:
    resource: str  # cpu or memory
    request: str  # a Kubernetes quantity for each pod
    text: str
    idle_cpus: float = 0  # that the workload's running pods would give back


def advice_for(stays: Sequence[Stay]) -> list[Advice]:
    """It goes by the busiest of the pods that have the newest pod's requests, so advice that was taken ends."""
    if not stays:
        return []
    newest = max(stays, key=lambda stay: stay.started)
    alike = [
        stay
        for stay in stays
        if (stay.cpu_request, stay.memory_request) == (newest.cpu_request, newest.memory_request)
        if stay.cpu_seconds is not None and stay.until - stay.started >= LEAST_RUN
    ]
    return [each for each in (_for_cpu(alike), _for_memory(alike)) if each] if alike else []


def _for_cpu(stays: Sequence[Stay]) -> Advice | None:
    last, used = stays[-1], max(cores_used(stay) or 0 for stay in stays)
    # A job of its own has whole CPUs, so less than one helps only a pod that can share a pool.
    shares = bool(last.pool) or (last.workload.startswith(_PACKED_KINDS) and not last.gpus)
    need = used * _CPU_ROOM
    better = max(math.ceil(need * 20), 1) / 20 if shares and need < 1 else max(math.ceil(need), 1)
    request = _cpu_text(better)
    facts = f"each pod uses at most {_cpu_text(used)} CPU on average"
    if last.pool and used > max(1.5 * last.cpus, 0.25):
        return Advice("cpu", request, f"{facts}, and is booked only {_cpu_text(last.cpus)}; request {request}")
    if better <= last.cpu_request / 2 and last.cpu_request - better >= 0.25:
        idle = (last.cpu_request - better) * sum(not stay.over for stay in stays)
        return Advice("cpu", request, f"{facts}, and requests {_cpu_text(last.cpu_request)}; request {request}", idle)
    return None


def _for_memory(stays: Sequence[Stay]) -> Advice | None:
    asked, peak = stays[-1].memory_request, max(stay.peak_memory for stay in stays)
    better = max(math.ceil(peak * _MEMORY_ROOM / _MEMORY_STEP), 2) * _MEMORY_STEP
    if not peak or better > asked / 2 or asked - better < _MEMORY_WORTH_SAVING:
        return None
    request = f"{better >> 20}Mi"
    facts = f"each pod was seen to use at most {format_size(peak)} of memory, and asks for {format_size(asked)}"
    return Advice("memory", request, f"{facts}; {request} may do")


def _cpu_text(cores: float) -> str:
    return f"{round(cores, 1):g}" if cores >= 1 else f"{max(round(cores * 1000), 1)}m"
