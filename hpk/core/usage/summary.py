"""Adds up the journal by namespace, workload and pod."""

import bisect
from dataclasses import dataclass, field, replace

from hpk.base.frozen import frozen
from hpk.core.usage.journal import DAY, Journal, Stay, Total

SEEN_EVERY = 300  # seconds between the journal's entries for a pod that runs


@dataclass
class Tally:
    pods: int = 0
    core_seconds: float = 0
    gpu_seconds: float = 0
    queue_seconds: float = 0
    # These two are of the stays whose use was measured.
    used_seconds: float = 0
    measured_core_seconds: float = 0
    stays: list[Stay] = field(default_factory=list)

    @property
    def cpu_use(self) -> float | None:
        """The part of the CPU time that was paid for which the containers used."""
        return self.used_seconds / self.measured_core_seconds if self.measured_core_seconds else None


@frozen
class Summary:
    all: Tally
    namespaces: dict[str, Tally]
    workloads: dict[tuple[str, str], Tally]  # by namespace and workload
    pods: dict[str, Tally]  # by UID
    waits: list[tuple[Stay, float]]  # each stay, and when its wait began
    # What Slurm gave that no pod had: room in pools, and the start and end of jobs.
    spare_core_seconds: float
    spare_gpu_seconds: float


def summarize(journal: Journal, total: Total, since: float, *, is_running: bool) -> Summary:
    """`total` is that of the present. Of a stay that began before `since`, only the later part counts."""
    whole = Tally()
    namespaces: dict[str, Tally] = {}
    workloads: dict[tuple[str, str], Tally] = {}
    pods: dict[str, Tally] = {}

    def groups(namespace: str, workload: str) -> list[Tally]:
        return [whole, namespaces.setdefault(namespace, Tally()), workloads.setdefault((namespace, workload), Tally())]

    for day in (each for each in journal.sums if (each.day + 1) * DAY > since):
        for tally in groups(day.namespace, day.workload):
            tally.pods += day.pods
            tally.core_seconds += day.core_seconds
            tally.gpu_seconds += day.gpu_seconds
            tally.queue_seconds += day.queue_seconds

    waits = [(_until(stay, total.at if is_running else 0), waited) for stay, waited in journal.waits()]
    waits = [(stay, max(waited, since)) for stay, waited in waits if stay.until >= since]
    for stay, waited in waits:
        is_new, seconds = stay.uid not in pods, stay.until - max(stay.started, since)
        for tally in (*groups(stay.namespace, stay.workload), pods.setdefault(stay.uid, Tally())):
            tally.pods += is_new
            tally.core_seconds += stay.cpus * seconds
            tally.gpu_seconds += stay.gpus * seconds
            tally.queue_seconds += max(stay.started - waited, 0)
            tally.stays.append(stay)
            if (cores := cores_used(stay)) is not None:
                tally.used_seconds += cores * seconds
                tally.measured_core_seconds += stay.cpus * seconds

    before = _total_at([*journal.totals, total], since)
    spare_cores = max(total.core_seconds - before.core_seconds - whole.core_seconds, 0)
    spare_gpus = max(total.gpu_seconds - before.gpu_seconds - whole.gpu_seconds, 0)
    return Summary(whole, namespaces, workloads, pods, waits, spare_cores, spare_gpus)


def cores_used(stay: Stay) -> float | None:
    """On average."""
    seconds = stay.until - stay.started
    return stay.cpu_seconds / seconds if stay.cpu_seconds is not None and seconds > 0 else None


def _until(stay: Stay, now: float) -> Stay:
    """A pod that the kubelet has lately seen to run is taken to have gone on as it was."""
    if stay.over or not stay.until < now < stay.until + 2 * SEEN_EVERY:
        return stay
    cores = cores_used(stay)
    return replace(stay, until=now, cpu_seconds=None if cores is None else cores * (now - stay.started))


def _total_at(totals: list[Total], moment: float) -> Total:
    place = bisect.bisect(totals, moment, key=lambda total: total.at)
    if not moment:
        return Total(0, 0, 0)
    if place in (0, len(totals)):
        return totals[place - 1 if place else 0]
    before, after = totals[place - 1 : place + 1]
    part = (moment - before.at) / (after.at - before.at)
    cores = before.core_seconds + part * (after.core_seconds - before.core_seconds)
    return Total(moment, cores, before.gpu_seconds + part * (after.gpu_seconds - before.gpu_seconds))
