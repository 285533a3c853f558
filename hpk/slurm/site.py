"""Reads the site's partitions and the size of its nodes from sinfo."""

import os
import re
import sys

from hpk.base.machine import this_architecture
from hpk.base.units import parse_time
from hpk.core.podspec.resources import GPU_RESOURCES
from hpk.model.hostlist import expand_hosts
from hpk.model.site import Partition, Site

SITE_FORMAT = "%P|%l|%c|%m|%G|%N"
_LINE = re.compile(r"([^|*]+)(\*?)\|([^|]*)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|(.+)")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,(]+))?(?::no_consume)?:(\d+)")
_AMD = re.compile(r"amd|radeon|instinct|gfx|mi\d\d", re.IGNORECASE)


def this_machine() -> Site:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Site(len(os.sched_getaffinity(0)), memory, architecture=this_architecture())


def read_site(text: str) -> Site:
    """Reads lines in SITE_FORMAT. The architecture is this machine's, since hpk's programs run on no other."""
    partitions: dict[str, Partition] = {}
    seen: set[str] = set()
    cpus, megabytes, gpus = 0, 0, dict[str, int]()
    for match in filter(None, map(_LINE.fullmatch, text.splitlines())):
        name, star, limit, node_cpus, node_megabytes, gres, hosts = match.groups()
        try:
            nodes = expand_hosts(hosts)
            max_time = None if limit == "n/a" else parse_time(limit)
        except ValueError:
            continue
        smallest = min(int(node_megabytes) << 20, partitions[name].node_memory if name in partitions else sys.maxsize)
        partitions[name] = Partition(name, bool(star), max_time, smallest)
        count = len(set(nodes) - seen)
        seen.update(nodes)
        cpus += count * int(node_cpus)
        megabytes += count * int(node_megabytes)
        for resource, number in _count_gpus(gres).items():
            gpus[resource] = gpus.get(resource, 0) + count * number
    return Site(cpus, megabytes << 20, gpus, this_architecture(), tuple(partitions.values()))


def _count_gpus(gres: str) -> dict[str, int]:
    """Slurm does not know a GPU's maker. A GPU whose type does not reveal it counts for both."""
    nvidia, amd = GPU_RESOURCES
    counts: dict[str, int] = {}
    for kind, number in _GPUS.findall(re.sub(r"\([^)]*\)", "", gres)):
        makers = [amd] if _AMD.search(kind) else [nvidia] if re.search(r"\d|nvidia|tesla", kind) else [nvidia, amd]
        for maker in makers:
            counts[maker] = counts.get(maker, 0) + int(number)
    return counts
