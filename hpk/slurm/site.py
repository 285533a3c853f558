"""Learns what the site has."""

import os
import platform
import re
from dataclasses import replace

from hpk.plan.hostlist import expand_hosts
from hpk.plan.notation import parse_time
from hpk.plan.resources import GPU_RESOURCES
from hpk.plan.site import Partition, Site
from hpk.slurm.commands import Runner

__all__ = ["Site", "count_gpus", "learn_site", "this_machine"]

_LINE = re.compile(r"([^|*]+)(\*?)\|([^|]*)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|(.+)")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,(]+))?(?::no_consume)?:(\d+)")
_AMD = re.compile(r"amd|radeon|instinct|gfx|mi\d\d", re.IGNORECASE)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def this_machine() -> Site:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Site(len(os.sched_getaffinity(0)), memory, architecture=_architecture(platform.machine()))


async def learn_site(run: Runner, partition: str | None) -> Site | None:
    """None if Slurm does not answer. `partition` is where the settings send jobs."""
    listing = await run(["sinfo", "--noheader", "--exact", "--all", "--format=%P|%l|%c|%m|%G|%N"])
    site, first_nodes = read_partitions(listing.out)
    if not listing.ok or not site.partitions:
        return None
    shown = await run(["scontrol", "--oneliner", "show", "node", ",".join(sorted(set(first_nodes.values())))])
    found = dict(re.findall(r"^NodeName=(\S+) Arch=(\S+)", shown.out, re.MULTILINE))
    partitions = tuple(
        replace(each, architecture=_architecture(found.get(first_nodes[each.name], ""))) for each in site.partitions
    )
    site = replace(site, partitions=partitions)
    usual = next((each.architecture for each in site.chosen(partition)), "")
    return replace(site, architecture=usual or this_machine().architecture)


def read_partitions(text: str) -> tuple[Site, dict[str, str]]:
    """The site, and one node of each partition."""
    partitions: dict[str, Partition] = {}
    first_nodes: dict[str, str] = {}
    seen: set[str] = set()
    cpus, megabytes, gpus = 0, 0, dict[str, int]()
    for match in filter(None, map(_LINE.fullmatch, text.splitlines())):
        name, star, limit, node_cpus, node_megabytes, gres, hosts = match.groups()
        try:
            nodes = expand_hosts(hosts)
            partitions[name] = Partition(name, bool(star), None if limit == "n/a" else parse_time(limit))
        except ValueError:
            continue
        first_nodes.setdefault(name, nodes[0])
        count = len(set(nodes) - seen)
        seen.update(nodes)
        cpus += count * int(node_cpus)
        megabytes += count * int(node_megabytes)
        for resource, number in count_gpus(gres).items():
            gpus[resource] = gpus.get(resource, 0) + count * number
    return Site(cpus, megabytes << 20, gpus, partitions=tuple(partitions.values())), first_nodes


def count_gpus(gres: str) -> dict[str, int]:
    """Slurm does not know a GPU's maker. A type that tells nothing, or none, counts for both."""
    nvidia, amd = GPU_RESOURCES
    counts: dict[str, int] = {}
    for kind, number in _GPUS.findall(re.sub(r"\([^)]*\)", "", gres)):
        makers = [amd] if _AMD.search(kind) else [nvidia] if re.search(r"\d|nvidia|tesla", kind) else [nvidia, amd]
        for maker in makers:
            counts[maker] = counts.get(maker, 0) + int(number)
    return counts


def _architecture(machine: str) -> str:
    return _ARCHITECTURES.get(machine, machine)
