"""`hpk usage`: gathers what it shows. Scripts read the JSON form, so add keys, and change none."""

import re
import time
from datetime import datetime

from hpk.backends.jobs.usage import read_usage
from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.units import parse_duration
from hpk.controlplane.lease import newest_lease
from hpk.core.usage.advice import advice_for
from hpk.core.usage.journal import Total
from hpk.core.usage.summary import Summary, Tally, cores_used, summarize
from hpk.state.journal import read_journal
from hpk.state.layout import ClusterFolder

HOUR = 3600


def parse_since(text: str) -> float:
    """Seconds since the epoch, from a duration before the present or from a date and time."""
    clean = text.strip().strip("'\"").strip().lower().removesuffix(" ago")
    try:
        return datetime.fromisoformat(clean.upper()).timestamp()
    except ValueError:
        pass
    advice = "write it like 2h, 7d, 2026-03-01 or '2026-03-01 14:00'"
    # As Slurm's durations, 14:00 would be 14 minutes and 2026-03 over five years.
    if re.fullmatch(r"\d+(?:[:-]\d+)?", clean):
        raise HpkError(f"--since {text[:60]!r} could be a duration, a time or a date; {advice}")
    try:
        return max(time.time() - parse_duration(clean), 0)
    except ValueError:
        raise HpkError(f"--since {text[:60]!r} is no duration or date; {advice}") from None


def read_summary(folder: ClusterFolder, since: float = 0) -> Summary:
    usage, lease = read_usage(folder), newest_lease(folder)
    total = Total(time.time(), usage.core_seconds, usage.gpu_seconds)
    return summarize(read_journal(folder), total, since, is_running=lease is not None and lease.alive())


def report_of(summary: Summary, since: float) -> Json:
    spare = _hours(summary.spare_core_seconds, summary.spare_gpu_seconds)
    total = summary.all.core_seconds + summary.spare_core_seconds, summary.all.gpu_seconds + summary.spare_gpu_seconds
    lists = {
        "namespaces": [{"namespace": name} | _figures(tally) for name, tally in summary.namespaces.items()],
        "workloads": [
            {"namespace": namespace, "workload": workload} | _figures(tally)
            for (namespace, workload), tally in summary.workloads.items()
        ],
        "pods": [_pod(tally) for tally in summary.pods.values()],
    }
    for items in lists.values():
        items.sort(key=lambda item: (item["gpu_hours"], item["core_hours"]), reverse=True)
    suggestions = [
        {"namespace": namespace, "workload": workload, "resource": each.resource, "request": each.request}
        | {"text": each.text}
        for (namespace, workload), tally in sorted(summary.workloads.items(), key=lambda item: -item[1].core_seconds)
        for each in advice_for(tally.stays)
    ]
    return {"since": since or None, **_hours(*total), "unbooked": spare, **lists, "suggestions": suggestions}


def _hours(core_seconds: float, gpu_seconds: float) -> Json:
    return {"core_hours": round(core_seconds / HOUR, 6), "gpu_hours": round(gpu_seconds / HOUR, 6)}


def _figures(tally: Tally) -> Json:
    use = tally.cpu_use and round(tally.cpu_use, 4)
    rest = {"pods": tally.pods, "queue_seconds": round(tally.queue_seconds, 1), "cpu_use": use}
    return _hours(tally.core_seconds, tally.gpu_seconds) | rest


def _pod(tally: Tally) -> Json:
    last, figures = tally.stays[-1], _figures(tally)
    del figures["pods"]
    used = cores_used(last)
    return {
        **{key: getattr(last, key) for key in ("namespace", "name", "uid", "workload", "pool")},
        "jobs": [stay.job for stay in tally.stays],
        "result": last.result if last.over else "Running",
        "started": tally.stays[0].started,
        "ended": last.until if last.over else None,
        "run_seconds": round(sum(stay.until - stay.started for stay in tally.stays), 1),
        **figures,
        "cpus": last.cpus,
        "gpus": last.gpus,
        "cpu_request": last.cpu_request,
        "cpu_used": used and round(used, 3),
        "memory_request": last.memory_request,
        "peak_memory": max(stay.peak_memory for stay in tally.stays) or None,
    }
