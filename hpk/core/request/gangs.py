"""The one job of a gang, and each member's seat in it.

Slurm gives all tasks of a job the same size, and members may differ. So the members are packed into equal slots, and
the job asks for those. A slot is a task, which Slurm may put on any node. Where that will not do, it is a node's share:
every site takes GPUs for each node, and some members must not share a node.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.units import parse_switch
from hpk.core.request import placement, sizes
from hpk.core.request.annotations import PREFIX
from hpk.core.request.forms import excluding
from hpk.core.request.job import JobRequest, max_time
from hpk.core.request.parallel import is_parallel
from hpk.core.request.partitions import ranked, route
from hpk.model.cause import RefusedError
from hpk.model.flags import Flags, merge_flags
from hpk.model.site import Site, hosts_of

INCOMPLETE, SPLIT = "GangIncomplete", "NoGang"  # why a member is held: for the others, or until it asks for its own job
_MARGIN = 60  # seconds beyond the members' deadlines, so that those stop them and not the time limit
_SIZE_FLAGS = {"nodes", "use-min-nodes", "cpus-per-task", "cpus-per-gpu", "tres-per-task", *sizes.MEMORY_FLAGS}
_NAMED = 5  # missing pods in one message


class NoGangError(HpkError):
    """The pods cannot share a job. The message says why."""


@frozen
class Seat:
    """What a gang's job holds for one place: as much as a job of the pod's own would have."""

    place: str
    cpus: int
    memory: int
    gpus: int
    slot: int = 0

    @classmethod
    def of(cls, place: str, request: JobRequest) -> "Seat":
        return cls(place, request.resources.cpus, request.resources.memory, request.resources.gpus)

    def holds(self, other: "Seat") -> bool:
        return self.cpus >= other.cpus and self.memory >= other.memory and self.gpus >= other.gpus


@frozen
class Seating:
    seats: tuple[Seat, ...]
    slots_are_nodes: bool
    grace: int = 0  # the longest of the members'

    @property
    def slots(self) -> int:
        return 1 + max(seat.slot for seat in self.seats)

    def slot_size(self) -> tuple[int, int, int]:
        """GPUs, CPUs and memory."""
        sums: dict[int, list[int]] = defaultdict(lambda: [0, 0, 0])
        for seat in self.seats:
            sums[seat.slot] = [sum(pair) for pair in zip(sums[seat.slot], _size(seat), strict=True)]
        gpus, cpus, memory = map(max, zip(*sums.values(), strict=True))
        return gpus, cpus, memory

    def has_seats(self, members: Sequence[tuple[str, JobRequest]]) -> bool:
        offered: dict[str, set[Seat]] = defaultdict(set)
        for seat in self.seats:
            offered[seat.place].add(replace(seat, slot=0))
        return all(any(seat.holds(Seat.of(*member)) for seat in offered[member[0]]) for member in members)


def gang_choice(annotations: Mapping[str, str]) -> bool | None:
    """Whether a pod's annotations ask for a gang. None leaves it to hpk. Raises RefusedError."""
    word = annotations.get("gang", "").strip("\"' ").lower()
    if word and parse_switch(word) is None:
        raise RefusedError("InvalidGang", f'annotation {PREFIX}gang must be "true" or "false", not {word[:40]!r}')
    names_a_pool = annotations.get("pool", "").lower() not in ("", "none", "no", "off", "false")
    return False if names_a_pool and not word else parse_switch(word)


def gang_flags(members: Sequence[tuple[str, JobRequest]], site: Site) -> tuple[Flags, Seating]:
    """The cheapest job that can hold these requests, which come with their places. Raises NoGangError."""
    requests = [request for _, request in members]
    if parallel := next(filter(is_parallel, requests), None):
        raise NoGangError(f"pod {parallel.name} has ranks of its own")
    lead = max(requests, key=lambda request: _size(Seat.of("", request)))
    shared, gpu_type = _shared_flags(lead, requests, site), _gpu_type(requests)
    seats = [Seat.of(*member) for member in members]
    apart = [_needs_own_node(request) for request in requests]
    one_node = any(each.gang and each.gang.together for each in requests) or len(_hosts(requests) or ()) == 1
    one_node = one_node or len(sizes.named_hosts(shared, "nodelist")) == 1
    by_node = one_node or any(apart) or bool(lead.resources.gpus)
    seatings = [
        Seating(_packed(seats, apart, slots), by_node, max(request.grace for request in requests))
        for slots in ([1] if one_node else _slot_counts(seats, sum(apart), by_node))
        if slots >= sum(apart)
    ]
    # Of those that cost the same, few nodes keep GPUs close, and many tasks leave Slurm the most ways to start the job.
    seatings.sort(key=lambda each: (*_cost(each), each.slots if by_node else -each.slots))
    if not seatings:
        raise NoGangError("its pods must be on one node, and must not share one")
    # hpk chose the partition for one pod, and the whole gang may need another.
    anywhere = {name: value for name, value in shared.items() if name != "partition"}
    for base in (shared, anywhere) if lead.routed and not _hosts(requests) else (shared,):
        options = [(_with_size(base, seating, gpu_type), seating) for seating in seatings]
        routes = [route(flags | _fixed_time(requests), lead, site, _longest(requests)) for flags, _ in options]
        if fitting := [
            (found.partition, *each) for found, each in zip(routes, options, strict=True) if not found.misfit
        ]:
            break
    else:
        # The user has not asked for all members on one node, so the reason is that of the most spread-out job.
        raise NoGangError(max(zip(routes, seatings, strict=True), key=lambda each: each[1].slots)[0].misfit)
    # A few CPUs less are no reason to go to a more special partition.
    order = ["", *(each.name for each in ranked(lead.flags, lead, site, lead.time))]
    partition, flags, seating = min(fitting, key=lambda each: order.index(each[0]) if each[0] in order else len(order))
    flags |= {"partition": partition} if partition else {}
    return flags | _time(requests, max_time(flags, site)), seating


def slot_nodes(seating: Seating, nodes: Sequence[tuple[int, int]]) -> list[int]:
    """For each slot, which of the job's nodes has it. They are given by their CPUs and memory."""
    if seating.slots_are_nodes:
        return [slot % len(nodes) for slot in range(seating.slots)]
    _, cpus, memory = seating.slot_size()
    room = [min(node_cpus / cpus, node_memory / memory) for node_cpus, node_memory in nodes]
    # Slots go where they leave a node the least full. That also holds up where Slurm does not tell the true memory.
    line = [(1 / max(each, 1e-9), index, 1) for index, each in enumerate(room)]
    heapq.heapify(line)
    chosen = []
    for _ in range(seating.slots):
        fullness, index, taken = line[0]
        heapq.heapreplace(line, (fullness / taken * (taken + 1), index, taken + 1))
        chosen.append(index)
    return sorted(chosen)


def who_is_missing(title: str, missing: Counter[str], size: int) -> str:
    names = [place if count == 1 else f"{count} of {place}" for place, count in missing.items() if place]
    listed = ", ".join(names[:_NAMED]) + (", ..." if names[_NAMED:] else "")
    text = f"{title} starts as one job, and waits for {missing.total()} of its {size} pods"
    return f"{text}: {listed}" if listed else text


def _size(seat: Seat) -> tuple[int, int, int]:
    return seat.gpus, seat.cpus, seat.memory


def _cost(seating: Seating) -> tuple[int, int, int]:
    """GPUs, CPUs, and how many times over the job asks for the memory that it needs."""
    gpus, cpus, memory = (seating.slots * amount for amount in seating.slot_size())
    return gpus, cpus, round(memory / sum(seat.memory for seat in seating.seats))


def _needs_own_node(request: JobRequest) -> bool:
    return bool(request.gang and request.gang.apart) or request.own_flags.get("exclusive", "") is None


def _slot_counts(seats: Sequence[Seat], apart: int, by_node: bool) -> set[int]:
    """Those worth trying: the fewest for each number of like members in a slot."""
    alike = Counter(map(_size, seats))
    if len(alike) == 1 and not by_node:
        return {len(seats)}
    totals = {len(seats), alike[max(alike)], max(alike.values())}
    return {math.ceil(total / each) for total in totals for each in range(1, total + 1)} | {apart or 1}


def _packed(seats: Sequence[Seat], apart: Sequence[bool], slots: int) -> tuple[Seat, ...]:
    """The largest first, each into the emptiest slot. Neighbouring ranks end up together."""
    loads = [((0, 0, 0), slot) for slot in range(slots)]
    taken: dict[object, list[int]] = defaultdict(list)
    kinds = [(alone, _size(seat)) for alone, seat in zip(apart, seats, strict=True)]
    for kind in sorted(kinds, reverse=True):
        (gpus, cpus, memory), slot = loads[0]
        more = kind[1]
        heapq.heapreplace(loads, ((gpus + more[0], cpus + more[1], memory + more[2]), slot))
        taken[kind].append(slot)
    in_order = {kind: iter(sorted(each)) for kind, each in taken.items()}
    return tuple(replace(seat, slot=next(in_order[kind])) for seat, kind in zip(seats, kinds, strict=True))


def _shared_flags(lead: JobRequest, requests: Sequence[JobRequest], site: Site) -> Flags:
    """Those of the largest member, and whatever the others have asked for themselves."""
    chosen: Flags = {}
    for request in requests:
        for name, value in _unsized(request.own_flags):
            if name not in ("time", "exclude", "job-name") and chosen.setdefault(name, value) != value:
                raise NoGangError(f"its pods ask for both --{name}={chosen[name]} and --{name}={value}")
    flags = dict(_unsized(lead.flags)) | {name: value for name, value in chosen.items() if name not in lead.own_flags}
    flags = excluding(flags, frozenset().union(*(sizes.named_hosts(each.flags, "exclude") for each in requests)))
    hosts = _hosts(requests)
    if hosts is None or hosts == set(lead.only_hosts):
        return flags
    if not hosts:
        raise NoGangError("no node is selected by all of its pods")
    return excluding(flags, hosts_of(kind for each in site.partitions for kind in each.kinds) - hosts)


def _unsized(flags: Flags) -> Iterator[tuple[str, str | None]]:
    for name, value in flags.items():
        if name == "gres":
            if others := [item for item in (value or "").split(",") if not sizes.gpu_count({"gres": item})]:
                yield name, ",".join(others)
        elif name not in _SIZE_FLAGS and not name.startswith(("ntasks", "gpus")):
            yield name, value


def _hosts(requests: Sequence[JobRequest]) -> set[str] | None:
    """The nodes that all members select. None if any will do."""
    selected = [set(hosts) for hosts in {request.only_hosts for request in requests} if hosts]
    return set.intersection(*selected) if selected else None


def _gpu_type(requests: Sequence[JobRequest]) -> str:
    types = sorted({name for request in requests for name in sizes.gpus_by_type(request.flags) if name})
    if len(types) > 1:
        raise NoGangError(f"its pods ask for different GPUs, {' and '.join(types)}")
    return "".join(types)


def _fixed_time(requests: Sequence[JobRequest]) -> Flags:
    fixed = [request for request in requests if request.time_is_fixed]
    return _time_flag(_longest(fixed)) if fixed else {}


def _time(requests: Sequence[JobRequest], most: int | None) -> Flags:
    """A time that some member's flags ask for holds for all. Otherwise the partition's maximum caps the longest."""
    time = _longest(requests)
    if time and any(request.deadline for request in requests):
        time += _MARGIN
    return _fixed_time(requests) or _time_flag(min(filter(None, (time, most)), default=None))


def _longest(requests: Sequence[JobRequest]) -> int | None:
    times = [request.time for request in requests]
    return None if None in times else max(filter(None, times))


def _time_flag(seconds: int | None) -> Flags:
    return {"time": str(math.ceil(seconds / 60)) if seconds else "UNLIMITED"}


def _with_size(flags: Flags, seating: Seating, gpu_type: str) -> Flags:
    gpus, cpus, memory = seating.slot_size()
    megabytes = math.ceil(memory / (1 << 20))
    size: Flags = {"ntasks": str(seating.slots), "cpus-per-task": str(cpus)}
    if seating.slots_are_nodes or seating.slots == 1:
        size |= {"nodes": str(seating.slots), "ntasks-per-node": "1", "mem": f"{megabytes}M"}
    else:
        size["mem-per-cpu"] = f"{math.ceil(megabytes / cpus)}M"
    flags = merge_flags(flags, size)
    return placement.with_gpu_type(flags, gpu_type, gpus) if gpus else flags
