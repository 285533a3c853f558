"""The journal's entries, and how it is kept small."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from hpk.base.frozen import frozen

DAY = 86400
OTHERS = "(others)"
MOST_STAYS, MOST_DAYS, MOST_TOTALS = 5000, 2000, 1000


@frozen
class Stay:
    """One pod's time in one job or pool. Times are seconds since the epoch."""

    uid: str
    namespace: str
    name: str
    workload: str  # such as Deployment/web
    created: float
    started: float
    until: float  # its end, or when it was last seen to run
    over: bool
    cpus: float  # what was paid for
    gpus: int = 0
    job: str = ""
    pool: str = ""
    result: str = ""  # Succeeded, Failed, or the reason of a failure that was not a container's
    cpu_request: float = 0
    memory_request: int = 0  # bytes; the limit, where there is one, since that is what Slurm is asked for
    cpu_seconds: float | None = None  # None if its use was not measured
    peak_memory: int = 0

    @property
    def key(self) -> tuple[str, float]:
        return self.uid, self.started


@frozen
class Sum:
    """The stays of a workload that ended on one day."""

    day: int  # since the epoch
    namespace: str
    workload: str
    pods: int = 0
    core_seconds: float = 0
    gpu_seconds: float = 0
    queue_seconds: float = 0


@frozen
class Total:
    """What Slurm had given all the cluster's jobs by some time, pools included."""

    at: float
    core_seconds: float
    gpu_seconds: float


@frozen
class Line:
    """One line of the journal's file. It has one of these."""

    stay: Stay | None = None
    sum: Sum | None = None
    total: Total | None = None
    folded_until: float | None = None


@dataclass
class Journal:
    """A restarted kubelet tells of the pods that it finds, so a stay may come many times and must count once."""

    stays: dict[tuple[str, float], Stay] = field(default_factory=dict)
    sums: list[Sum] = field(default_factory=list)
    totals: list[Total] = field(default_factory=list)
    folded_until: float = 0  # The stays that had ended by then are in the sums.

    def add(self, line: Line) -> None:
        self.folded_until = line.folded_until or self.folded_until
        self.sums += filter(None, [line.sum])
        self.totals += filter(None, [line.total])
        if stay := line.stay:
            old = self.stays.get(stay.key)
            if old and not old.over:
                self.stays[stay.key] = _with_use_of(stay, old)
            elif not old and not (stay.over and stay.until <= self.folded_until):
                self.stays[stay.key] = stay

    def lines(self) -> list[Line]:
        # The mark comes last, since it would turn away a kept stay that ended at the same moment as a folded one.
        return [
            *(Line(sum=each) for each in self.sums),
            *(Line(total=each) for each in self.totals),
            *(Line(stay=each) for each in self.stays.values()),
            Line(folded_until=self.folded_until),
        ]

    def waits(self) -> list[tuple[Stay, float]]:
        """Each stay, the earliest first, with the time from which its pod waited for it."""
        free_since: dict[str, float] = {}
        found = []
        for stay in sorted(self.stays.values(), key=lambda stay: stay.started):
            found.append((stay, min(free_since.get(stay.uid, stay.created), stay.started)))
            free_since[stay.uid] = stay.until
        return found

    def fold(self, running: Collection[tuple[str, float]]) -> None:
        """Replace the oldest stays with sums. The hours stay the same."""
        ended = sorted((each for each in self.waits() if each[0].key not in running), key=lambda each: each[0].until)
        old = ended[: max(len(ended) - MOST_STAYS, 0)]
        for stay, _ in old:
            del self.stays[stay.key]
            self.folded_until = max(self.folded_until, stay.until)
        last = {stay.uid: stay for stay, _ in old}
        for key, stay in self.stays.items():
            # The pod is counted with its later stay, which must not take the folded one for a wait.
            if earlier := last.pop(stay.uid, None):
                self.stays[key] = replace(stay, created=earlier.until)
        self.sums = _few(
            [*self.sums, *(_sum_of(stay, since, counts=last.get(stay.uid) is stay) for stay, since in old)]
        )
        while len(self.totals) > MOST_TOTALS:  # The older a time, the less exactly anyone asks for it.
            half = len(self.totals) // 2
            self.totals = self.totals[:half:2] + self.totals[half:]


def _with_use_of(stay: Stay, old: Stay) -> Stay:
    """A restarted kubelet has lost its samples."""
    seconds = None if stay.cpu_seconds is None else max(stay.cpu_seconds, old.cpu_seconds or 0)
    return replace(stay, cpu_seconds=seconds, peak_memory=max(stay.peak_memory, old.peak_memory))


def _sum_of(stay: Stay, waiting_since: float, *, counts: bool) -> Sum:
    seconds, day = stay.until - stay.started, int(stay.until // DAY)
    paid = stay.cpus * seconds, stay.gpus * seconds
    return Sum(day, stay.namespace, stay.workload, int(counts), *paid, stay.started - waiting_since)


def _few(sums: list[Sum]) -> list[Sum]:
    """The cheapest sums lose their workload's name, and if that is not enough, their namespace's too."""
    sums = _joined(sums)
    for namespace in ("", OTHERS):
        if len(sums) > MOST_DAYS:
            sums.sort(key=lambda each: (each.gpu_seconds, each.core_seconds), reverse=True)
            costly, cheap = sums[: MOST_DAYS // 2], sums[MOST_DAYS // 2 :]
            cheap = [replace(each, workload=OTHERS, namespace=namespace or each.namespace) for each in cheap]
            sums = _joined(costly + cheap)
    return sums


def _joined(sums: Iterable[Sum]) -> list[Sum]:
    groups: dict[tuple[int, str, str], Sum] = {}
    for new in sums:
        key = new.day, new.namespace, new.workload
        old = groups.get(key, Sum(*key))
        paid = old.core_seconds + new.core_seconds, old.gpu_seconds + new.gpu_seconds
        groups[key] = Sum(*key, old.pods + new.pods, *paid, old.queue_seconds + new.queue_seconds)
    return list(groups.values())
