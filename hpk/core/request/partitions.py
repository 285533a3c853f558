"""Which partitions can hold a job, which of them the user may use, and which is the least special."""

import bisect
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from hpk.base.frozen import frozen
from hpk.base.units import format_duration, format_size
from hpk.core.request import sizes
from hpk.model.flags import Flags
from hpk.model.site import NodeKind, Partition, Site, host_set, hosts_of, mig_profile

_UNKNOWN_MEMORY = 1 << 20  # RealMemory=1 is Slurm's default, at sites that do not allot memory
_BRIEF = 3600  # A partition with a shorter limit is meant for debugging.
_NAMED = 4  # partitions in one message


class Forms(Protocol):
    """How the site takes requests. The settings say so, and a `JobRequest` repeats it."""

    @property
    def memory_form(self) -> str: ...

    @property
    def gpu_form(self) -> str: ...

    @property
    def exact_nodes(self) -> bool: ...


@frozen
class Fit:
    """How a job would lie in one partition."""

    kinds: tuple[NodeKind, ...]  # those that can hold its share
    nodes: int  # the fewest that it needs
    problem: str = ""  # the limit that it passes


@frozen
class Route:
    partition: str = ""  # empty to leave the flags as they are
    reason: str = ""
    misfit: str = ""  # the limits that the job passes, if it fits nowhere


def route(flags: Flags, forms: Forms, site: Site, usual_time: int | None = None) -> Route:
    """Where a job should go. Its --time must fit. Without one, it would like `usual_time`, and can do with less."""
    chosen = site.chosen(flags.get("partition"))
    # Slurm knows better where a reservation lies, and says itself that a partition does not exist.
    if not site.partitions or ((flags.get("reservation") or site.picks_partition) and not flags.get("partition")):
        return Route()
    if flags.get("partition"):
        problems = {each.name: fit(flags, forms, site, each).problem for each in chosen}
        return Route(misfit=_listed(problems) if all(problems.values()) else "")

    problems = {each.name: _objection(flags, forms, site, each) for each in chosen}
    if not all(problems.values()):
        return Route()
    if best := ranked(flags, forms, site, usual_time):
        return Route(best[0].name, f"the default {_listed(problems)}" if chosen else "there is no default partition")
    # The most telling are partitions that would hold the job but are closed, and then those with the most to offer.
    shown = [each for each in site.partitions if each.default or not each.hidden] or site.partitions
    others = [each for each in shown if not each.default]
    others.sort(key=lambda each: (bool(fit(flags, forms, site, each).problem), _offers(each, flags)))
    return Route(misfit=_listed(problems | {each.name: _objection(flags, forms, site, each) for each in others}))


def ranked(flags: Flags, forms: Forms, site: Site, usual_time: int | None = None) -> list[Partition]:
    """The partitions that the user may use and that can hold the job, the least special first."""
    wants_gpus = bool(sizes.gpu_count(flags))

    def specialness(partition: Partition) -> tuple[float | str, ...]:
        kinds, limit = fit(flags, forms, site, partition).kinds, partition.max_time or math.inf
        gpus = min((sum(kind.gpus.values()) for kind in kinds), default=0)
        return (
            not wants_gpus and bool(gpus or "gpu" in partition.name.lower()),
            bool(kinds) and all(any(map(mig_profile, kind.gpus)) for kind in kinds),
            limit < min(usual_time or _BRIEF, _BRIEF),
            partition.preemptible,
            partition.whole_nodes,
            min((round(math.log2(kind.memory or 1)) for kind in kinds), default=0),  # Like sizes count as the same.
            gpus,
            bool(partition.groups or partition.accounts or partition.qos),
            max((usual_time or 0) - limit, 0),
            limit,
            -len(hosts_of(kinds)),
            partition.name,
        )

    return sorted((each for each in site.partitions if not _objection(flags, forms, site, each)), key=specialness)


def closed(partition: Partition, flags: Flags, site: Site) -> str:
    """Why hpk must not pick the partition for a job with these flags. The default one gets the benefit of a doubt."""
    account, qos = (flags.get("account") or site.account).lower(), (flags.get("qos") or "").lower()
    # Jobs wait in a partition that is down, so a day of maintenance does not send every pod to a costly one.
    if partition.state != "up" and not (partition.default and partition.state == "down"):
        return f"is in the state {partition.state}"
    if partition.root_only:
        return "is for root only"
    if partition.hidden and not partition.default:
        return "is hidden"
    if partition.needs_reservation and not flags.get("reservation"):
        return "needs a reservation"
    if partition.groups and set(partition.groups).isdisjoint(site.groups):
        return f"is for the groups {_some(partition.groups)}"
    for what, own, allowed, denied in (
        ("account", account, partition.accounts, partition.denied_accounts),
        ("QOS", qos or ("" if partition.default else "normal"), partition.qos, partition.denied_qos),
    ):
        if allowed and own not in map(str.lower, allowed) and (own or not partition.default):
            return f"is for the {what} {_some(allowed)}"
        if not allowed and own in map(str.lower, denied):
            return f"denies the {what} {own}"
    return ""


def fit(flags: Flags, forms: Forms, site: Site, partition: Partition) -> Fit:
    tasks, named = sizes.shape(flags)
    counts, excluded = sizes.node_counts(flags), sizes.named_hosts(flags, "exclude")

    def on(nodes: int) -> Fit:
        kinds = partition.kinds
        for serves, problem in _tests(flags, forms, site, partition, sizes.share_of(flags, tasks, nodes)):
            if kinds and not any(map(serves, kinds)):
                return Fit((), nodes, problem(kinds))
            kinds = tuple(filter(serves, kinds))
        return Fit(kinds, nodes)

    if counts:
        found = on(named)
    else:
        per_node = sizes.count(flags, "ntasks-per-node")
        least = max(named, math.ceil(tasks / per_node) if per_node else 1)
        # Without --ntasks, sbatch spreads --gpus over as many nodes as it takes.
        most = max(least, tasks, sizes.gpu_count(flags) if "gpus" in flags and "ntasks" not in flags else 1)
        found = on(least + bisect.bisect(range(least, most), False, key=lambda nodes: not on(nodes).problem))
    nodes, longest = min(counts, default=found.nodes), partition.max_time
    there = sum(len(host_set(kind.hosts) - excluded if excluded else host_set(kind.hosts)) for kind in found.kinds)
    if found.problem:
        return found
    if nodes > (allowed := min(there if found.kinds else nodes, partition.max_nodes or nodes)):
        return Fit(found.kinds, nodes, f"gives at most {allowed} such node(s), not {nodes}")
    if max(counts, default=nodes) < partition.min_nodes:
        return Fit(found.kinds, nodes, f"takes only jobs of {partition.min_nodes} nodes or more")
    if "time" in flags and longest and (time := sizes.flag_time(flags) or math.inf) > longest:
        asked = "no limit" if time == math.inf else format_duration(time)
        return Fit(found.kinds, nodes, f"allows a time of at most {format_duration(longest)}, not {asked}")
    return found


def has_features(kind: NodeKind, constraint: str | None) -> bool:
    """Slurm reads & and | from left to right. What has brackets or counts is left to it."""
    if not constraint or re.search(r"[][()*!]", constraint):
        return True
    result = True
    for operator, name in re.findall(r"([&|,]?)\s*([^&|,\s]+)", constraint):
        result = (result or name in kind.features) if operator == "|" else (result and name in kind.features)
    return result


_Test = tuple[Callable[[NodeKind], bool], Callable[[Iterable[NodeKind]], str]]


def _tests(flags: Flags, forms: Forms, site: Site, partition: Partition, share: sizes.Share) -> Iterator[_Test]:
    """What a node must offer, each with the words for a partition in which none does."""

    def enough(what: str, needed: int, offer: Callable[[NodeKind], int], show: Callable[[int], str] = str) -> _Test:
        def problem(kinds: Iterable[NodeKind]) -> str:
            most = max(map(offer, kinds))
            return f"gives at most {show(most)} {what} on a node, not {show(needed)}" if most else f"has no {what}"

        return lambda kind: offer(kind) >= needed, problem

    def cpus(kind: NodeKind) -> int:
        return min(kind.cpus, partition.max_cpus_per_node or kind.cpus)

    def memory(kind: NodeKind) -> int:
        usable = cpus(kind) - (
            0 if partition.whole_nodes else cpus(kind) % min(share.tasks, cpus(kind) or 1)
        )  # Tasks have equal CPUs.
        limits = [partition.max_memory_per_node, partition.max_memory_per_cpu * usable]
        if forms.memory_form == "none":
            limits += [partition.default_memory_per_node, partition.default_memory_per_cpu * usable]
        return min(filter(None, (kind.memory, *limits))) if kind.memory > _UNKNOWN_MEMORY else share.memory

    # A list may be a file's name, and a site's filter may turn a constraint that no node has into something else.
    if (hosts := sizes.named_hosts(flags, "nodelist")) and "/" not in (flags["nodelist"] or ""):
        lacks = not hosts <= hosts_of(partition.kinds)
        yield lambda kind: not (lacks or hosts.isdisjoint(host_set(kind.hosts))), lambda _: f"lacks {flags['nodelist']}"
    constraint = flags.get("constraint")
    if constraint and any(has_features(kind, constraint) for each in site.partitions for kind in each.kinds):
        yield lambda kind: has_features(kind, constraint), lambda _: f"has no node with the features {constraint}"
    if share.gpus and not hides_gpus(forms, site):
        (gpu_type, *others) = sizes.gpus_by_type(flags)
        gpu_type = "" if others else gpu_type

        def gpus(kind: NodeKind) -> int:
            return sum(number for name, number in kind.gpus.items() if gpu_type.lower() in ("", name.lower()))

        yield enough(f"{gpu_type} GPUs".strip(), share.gpus, gpus)
    yield enough("CPUs", 1 if "overcommit" in flags else share.cpus, cpus)
    yield enough("of memory", share.memory, memory, format_size)


def _objection(flags: Flags, forms: Forms, site: Site, partition: Partition) -> str:
    by_name = hides_gpus(forms, site) and sizes.gpu_count(flags) and any(map(mentions_gpus, site.partitions))
    if by_name and not mentions_gpus(partition):
        return "shows no sign of GPUs"
    return fit(flags, forms, site, partition).problem or closed(partition, flags, site)


def hides_gpus(forms: Forms, site: Site) -> bool:
    """A site that takes no GPU flags may not have told Slurm of its GPUs at all."""
    return forms.gpu_form == "none" and not site.gpus


def mentions_gpus(partition: Partition) -> bool:
    return "gpu" in " ".join((partition.name, *(name for kind in partition.kinds for name in kind.features))).lower()


def _offers(partition: Partition, flags: Flags) -> tuple[int, int]:
    gpus = max((sum(kind.gpus.values()) for kind in partition.kinds), default=0) if sizes.gpu_count(flags) else 0
    return -gpus, -max((kind.memory for kind in partition.kinds), default=0)


def _listed(problems: dict[str, str]) -> str:
    parts = [f"partition {name} {problem}" for name, problem in problems.items()]
    return "; ".join(parts[:_NAMED]) + (f"; and so on for {len(parts) - _NAMED} more" if parts[_NAMED:] else "")


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_NAMED]) + (" and others" if names[_NAMED:] else "")
