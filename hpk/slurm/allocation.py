"""What an allocation holds, and what of it is booked. No I/O and no clock."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hpk.base.frozen import frozen
from hpk.base.units import parse_time
from hpk.core.request.gangs import Seating, slot_nodes
from hpk.core.request.job import JobRequest, Predecessor, warning_lead
from hpk.model.hostlist import expand_hosts

_NODES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=([\d,-]+) Mem=(\d+)(?: GRES=(\S*))?", re.MULTILINE)
_TIMES = re.compile(r"^\s+RunTime=(\S+) TimeLimit=(\S+)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,(]+)??(?::(\d+)(?:\(|,|$)|\(CNT:(\d+))")
_DEFAULT_MILLICORES = 100  # booked for a pod that requests no CPU


@frozen
class Booking:
    """The part of a node that a pod or a whole job has. GPUs are places in the list of those that the job has there."""

    node: str
    millicores: int
    memory: int
    gpus: tuple[int, ...] = ()
    tasks: int = 1


@frozen
class Need:
    millicores: int  # this and the memory are for each task
    memory: int
    gpus: int  # for each node
    tasks: int
    nodes: int  # 0 for as few as will do
    only: tuple[str, ...] = ()  # the nodes to keep to, if any
    avoid: tuple[str, ...] = ()
    packed: tuple[int, int] | None = None  # the millicores and the memory that count in a packed pool
    place: str = ""  # in its gang

    def as_packed(self) -> "Need":
        return replace(self, millicores=self.packed[0], memory=self.packed[1]) if self.packed else self

    @classmethod
    def of(cls, request: JobRequest) -> "Need":
        asked = request.resources
        if request.gang:
            return cls(1000 * asked.cpus, asked.memory, asked.gpus, 1, 0, place=request.gang.place)
        nodes = min(asked.nodes, asked.tasks) if asked.nodes_are_fixed else 0
        millicores = asked.pool_millicores or _DEFAULT_MILLICORES
        hosts = request.only_hosts, request.avoid_hosts
        packed = request.packing.millicores if request.packing else millicores, asked.memory
        return cls(millicores, asked.pool_memory, asked.gpus, asked.tasks, nodes, *hosts, packed)


@frozen
class Allocation:
    job_id: str
    nodes: tuple[Booking, ...]
    time_limit: int | None = None
    ends_at: float | None = None  # seconds since the epoch
    memory_is_guessed: bool = False  # Slurm does not allot memory here.
    grace: int = 0  # Each pod gets at least this long, so that the members of a gang are told to stop together.

    def warning_at(self, grace: int) -> float | None:
        """When a pod must be told to stop."""
        grace = max(grace, self.grace)
        return self.ends_at - warning_lead(grace, self.time_limit) if self.ends_at and self.time_limit else None

    def renewed(self, now: float) -> "Allocation":
        return replace(self, ends_at=self.time_limit and now + self.time_limit)

    def as_asked(self, memory: int) -> "Allocation":
        """Where Slurm does not allot memory, what the job has asked of each node is a better guess."""
        nodes = tuple(replace(node, memory=max(node.memory, memory)) for node in self.nodes)
        return replace(self, nodes=nodes) if self.memory_is_guessed else self

    def outlasts(self, other: Predecessor | None) -> bool:
        """Whether a pod that leaves the other allocation gains time by continuing in this one."""
        return not other or (self.job_id != other.job_id and (self.ends_at is None or self.ends_at > other.ends_at))

    def has_time(self, grace: int, needed: float, now: float) -> bool:
        """Whether a pod that starts now could run for `needed` seconds, and at least for a while."""
        warning = self.warning_at(grace)
        return warning is None or now + max(needed, min((self.time_limit or 0) / 4, 120)) <= warning


def read_allocation(job_id: str, text: str, now: float, memory_per_cpu: int) -> Allocation | None:
    """From `scontrol --details show job`. `memory_per_cpu` is for sites where Slurm does not allot memory."""
    # The id of an array's last task also names the whole array.
    text = next(
        (part for part in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE) if part.startswith(f"JobId={job_id} ")), ""
    )
    nodes: list[Booking] = []
    for hosts, cpu_ids, megabytes, gres in _NODES.findall(text):
        cpus = len(expand_hosts(f"[{cpu_ids}]"))
        gpus = sum(int(count or counted) for count, counted in _GPUS.findall(re.sub(r"IDX:[^)]*", "", gres)))
        # With RealMemory=1, Slurm's default, it knows nothing of the nodes' memory.
        assumed = memory_per_cpu if memory_per_cpu > 1 << 20 else 1 << 30
        memory = int(megabytes) << 20 if int(megabytes) > 1 else cpus * assumed
        nodes += (Booking(name, 1000 * cpus, memory, tuple(range(gpus))) for name in expand_hosts(hosts))
    times = _TIMES.search(text)
    if not nodes or not times:
        return None
    try:
        elapsed, limit = parse_time(times[1]) or 0, parse_time(times[2])
    except ValueError:
        elapsed, limit = 0, None
    is_guessed = any(int(megabytes) <= 1 for _, _, megabytes, _ in _NODES.findall(text))
    return Allocation(job_id, tuple(nodes), limit, limit and now + limit - elapsed, is_guessed)


def left_of(nodes: Iterable[Booking], booked: Iterable[Booking]) -> list[Booking]:
    free = {node.node: node for node in nodes}
    for booking in booked:
        if node := free.get(booking.node):
            gpus = tuple(place for place in node.gpus if place not in booking.gpus)
            free[node.node] = Booking(
                node.node, node.millicores - booking.millicores, node.memory - booking.memory, gpus
            )
    return list(free.values())


def place(need: Need, free: Iterable[Booking], whole: Iterable[Booking]) -> tuple[Booking, ...]:
    """What to book, or none if there is no room. The emptiest nodes come first."""
    cpus = {node.node: node.millicores // 1000 for node in whole}

    def room(node: Booking) -> int:
        if node.node in need.avoid or (need.only and node.node not in need.only):
            return 0
        fit = min(node.millicores // need.millicores, node.memory // need.memory, cpus[node.node])
        return fit if len(node.gpus) >= need.gpus else 0

    nodes = sorted((node for node in free if room(node) > 0), key=lambda node: (-room(node), -node.millicores))
    nodes = nodes[: need.nodes or None]
    if len(nodes) < need.nodes or sum(map(room, nodes)) < need.tasks:
        return ()
    counts, left = [0] * len(nodes), need.tasks
    for index in reversed(range(len(nodes))) if need.nodes else range(len(nodes)):
        counts[index] = min(room(nodes[index]), left // (index + 1) if need.nodes else left)
        left -= counts[index]
    return tuple(
        Booking(node.node, count * need.millicores, count * need.memory, node.gpus[: need.gpus], count)
        for node, count in zip(nodes, counts, strict=True)
        if count
    )


def seat_bookings(seating: Seating, nodes: Sequence[Booking]) -> dict[str, list[Booking]]:
    """What a gang's job holds for each place. It follows from these two alone, so a restart changes no pod's seat."""
    chosen = slot_nodes(seating, [(node.millicores // 1000, node.memory) for node in nodes])
    given: Counter[str] = Counter()  # GPUs, by node
    seats: dict[str, list[Booking]] = {}
    for seat in seating.seats:
        node = nodes[chosen[seat.slot]].node
        gpus = tuple(range(given[node], given[node] + seat.gpus))
        given[node] += seat.gpus
        seats.setdefault(seat.place, []).append(Booking(node, 1000 * seat.cpus, seat.memory, gpus))
    return seats


def free_seat(need: Need, seats: dict[str, list[Booking]], booked: Iterable[Booking]) -> tuple[Booking, ...]:
    """The smallest that is free for the need's place, or none. Like seats on one node can stand in for each other."""
    left = Counter(seat for each in seats.values() for seat in each) - Counter(booked)
    fitting = (
        seat
        for seat in seats.get(need.place, ())
        if seat in left and seat.millicores >= need.millicores and seat.memory >= need.memory
        if len(seat.gpus) >= need.gpus
    )
    return tuple(sorted(fitting, key=lambda seat: (len(seat.gpus), seat.millicores, seat.memory))[:1])
