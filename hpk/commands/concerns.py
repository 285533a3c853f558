"""What is wrong or wasteful in a running cluster, as the sentences with which `hpk status` opens."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from hpk.base.records import Json
from hpk.base.units import format_duration
from hpk.commands.pool import list_pools
from hpk.commands.usage import read_summary
from hpk.commands.workloads import STARTING
from hpk.config.cluster import ClusterInfo
from hpk.core.status.pod import ORDINARY_WAITS, QUEUED
from hpk.core.usage.advice import advice_for
from hpk.state.layout import ClusterFolder

NAMED = 3  # pods or workloads in one sentence
NEARLY_SPENT = 0.9
_ON_ITS_WAY = (QUEUED, *ORDINARY_WAITS, "Continuing")


def concerns(folder: ClusterFolder, info: ClusterInfo, report: Json) -> list[str]:
    """`report` is the rest of what `hpk status` shows."""
    found = [*filter(None, [report["disk"]["problem"]]), *_caps(report), *_pods(report["pods"])]
    with contextlib.suppress(OSError):  # The state folder's own trouble is told above.
        found += (*_idle_pools(folder, info), *_idle_requests(folder)) if report["running"] else ()
    return found


def _caps(report: Json) -> Iterator[str]:
    for key, unit, jobs in (("core_hours", "core-hours", "jobs"), ("gpu_hours", "GPU-hours", "jobs with GPUs")):
        used, cap = report[key]["used"], report[key]["cap"]
        if cap and used >= cap * NEARLY_SPENT:
            effect = f"It runs no more {jobs}" if used >= cap else f"At the cap, its {jobs} are cancelled"
            yield f"The cluster has used {used:.4g} of its {cap:g} {unit}. {effect}; raise slurm.{key} to go on."


def _pods(pods: list[Json]) -> Iterator[str]:
    stuck: dict[str, list[Json]] = defaultdict(list)
    for pod in pods:
        starting = pod["reason"] in ("", *STARTING) and not pod["message"]
        if pod["phase"] == "Pending" and not (pod["crash_looping"] or starting or pod["reason"] in _ON_ITS_WAY):
            stuck[pod["reason"]].append(pod)
    for reason, alike in stuck.items():
        yield f"{_names(alike)} cannot start: {': '.join(filter(None, (reason, alike[0]['message'][:300])))}"
    if looping := [pod for pod in pods if pod["crash_looping"]]:
        held = [pod for pod in looping if pod["state"] == "RUNNING"]
        yield f"Crash-looping{', and holding their jobs' if held == looping else ''}: {_names(looping)}"


def _names(pods: list[Json]) -> str:
    names = ", ".join(f"{pod['namespace']}/{pod['name']}" for pod in pods[:NAMED])
    return names + (f" and {len(pods) - NAMED} more" if len(pods) > NAMED else "")


def _idle_pools(folder: ClusterFolder, info: ClusterInfo) -> Iterator[str]:
    for pool in list_pools(folder):
        if (held := pool.state.allocation) and not (pool.steps or pool.ending):
            cpus = sum(node.millicores for node in held.nodes) // 1000
            idle = format_duration(info.settings.pools.idle)
            cure = f"It ends after at most {idle} without one, or with `hpk pool stop {pool.name}`"
            yield f"Pool {pool.name} holds {cpus} CPUs and runs no pod. {cure}."


def _idle_requests(folder: ClusterFolder) -> Iterator[str]:
    found = [
        (advice.idle_cpus, f"{workload} in {namespace} leaves {advice.idle_cpus:.3g} CPUs idle: {advice.text}.")
        for (namespace, workload), tally in read_summary(folder).workloads.items()
        for advice in advice_for(tally.stays)
        if advice.idle_cpus >= 0.9
    ]
    return (text for _, text in sorted(found, reverse=True)[:NAMED])
