"""Reads the site's partitions, who may use them, and the size of their nodes, from sinfo and scontrol."""

import collections
import contextlib
import grp
import os
import re
from collections.abc import Iterable
from dataclasses import replace

from hpk.base.machine import this_architecture
from hpk.base.units import parse_time
from hpk.model.site import NodeKind, Partition, Site, gpu_resources, host_set, hosts_of, join_hosts

SITE_FORMAT = "%P|%l|%c|%m|%G|%N|%f"
_LINE = re.compile(r"([^|*]+)(\*?)\|([^|]*)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|([^|]+)\|?(.*)")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,(]+))?(?::no_consume)?:(\d+)(?=,|$)")


def this_machine() -> Site:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Site(len(os.sched_getaffinity(0)), memory, architecture=this_architecture())


def read_site(nodes: str, partitions: str = "", config: str = "") -> Site:
    """Reads lines in SITE_FORMAT, and what scontrol shows of the partitions and of the configuration."""
    found: dict[str, Partition] = {}
    for match in filter(None, map(_LINE.fullmatch, nodes.splitlines())):
        name, star, limit, cpus, megabytes, gres, hosts, features = match.groups()
        try:
            host_set(hosts)
            max_time = None if limit == "n/a" else parse_time(limit)
        except ValueError:
            continue
        kind = NodeKind(hosts, int(cpus), int(megabytes) << 20, read_gpus(gres), _names(features))
        found[name] = Partition(name, bool(star), max_time, kinds=(*(found[name].kinds if name in found else ()), kind))
    general = dict(re.findall(r"^(\w+) *= (.*?) *$", config, re.MULTILINE))
    lines = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines())
    rules = {each.get("PartitionName"): each for each in lines}
    return site_of(_with_rules(each, rules.get(name, {}), general) for name, each in found.items())


def site_of(partitions: Iterable[Partition]) -> Site:
    """Sums up the nodes. The architecture is this machine's, since hpk's programs run on no other."""
    tidy = tuple(
        replace(each, kinds=_merged(each.kinds), node_memory=min(kind.memory for kind in each.kinds))
        for each in partitions
        if each.kinds
    )
    seen: set[str] = set()
    cpus, memory, gpus = 0, 0, collections.Counter[str]()
    for kind in (kind for each in tidy for kind in each.kinds):
        count = len(host_set(kind.hosts) - seen)
        seen.update(host_set(kind.hosts))
        cpus += count * kind.cpus
        memory += count * kind.memory
        for gpu_type, number in kind.gpus.items():
            gpus.update(dict.fromkeys(gpu_resources(gpu_type), count * number))
    return Site(cpus, memory, dict(gpus), this_architecture(), tidy)


def read_gpus(gres: str) -> dict[str, int]:
    """A node's GPUs by their types, from a list such as gpu:a100:4(S:0-1),tmp:9."""
    counts = collections.Counter[str]()
    for gpu_type, number in _GPUS.findall(re.sub(r"\([^)]*\)", "", gres).strip()):
        counts[gpu_type] += int(number)
    return dict(+counts)


def _merged(kinds: Iterable[NodeKind]) -> tuple[NodeKind, ...]:
    alike: dict[str, list[NodeKind]] = {}
    for kind in kinds:
        alike.setdefault(repr(replace(kind, hosts="")), []).append(kind)
    return tuple(replace(each[0], hosts=join_hosts(hosts_of(each))) if each[1:] else each[0] for each in alike.values())


def _with_rules(partition: Partition, rules: dict[str, str], general: dict[str, str]) -> Partition:
    def memory(prefix: str) -> tuple[int, int]:
        """For each CPU and for each node. A partition's own figure of either kind displaces the general ones."""
        pairs = [[_number(source.get(prefix + unit)) << 20 for unit in ("CPU", "Node")] for source in (rules, general)]
        per_cpu, per_node = pairs[0] if any(pairs[0]) else pairs[1]
        return per_cpu, per_node

    selection = rules.get("SelectTypeParameters", "NONE").replace("NONE", "") or general.get("SelectTypeParameters")
    default_per_cpu, default_per_node = memory("DefMemPer") if "MEMORY" in (selection or "MEMORY").upper() else (0, 0)
    max_per_cpu, max_per_node = memory("MaxMemPer")
    sharing = (rules.get("OverSubscribe"), rules.get("Exclusive"))
    return replace(
        partition,
        whole_nodes="EXCLUSIVE" in sharing or "NODE" in sharing or general.get("SelectType") == "select/linear",
        preemptible=rules.get("PreemptMode", "OFF") != "OFF",
        state=rules.get("State", "up").lower(),
        hidden=rules.get("Hidden") == "YES",
        root_only=rules.get("RootOnly") == "YES",
        needs_reservation=rules.get("ReqResv") == "YES",
        groups=_names(rules.get("AllowGroups", "")),
        accounts=_names(rules.get("AllowAccounts", "")),
        denied_accounts=_names(rules.get("DenyAccounts", "")),
        qos=_names(rules.get("AllowQos", "")),
        denied_qos=_names(rules.get("DenyQos", "")),
        min_nodes=_number(rules.get("MinNodes")),
        max_nodes=_number(rules.get("MaxNodes")),
        max_cpus_per_node=_number(rules.get("MaxCPUsPerNode")),
        max_memory_per_cpu=max_per_cpu,
        max_memory_per_node=max_per_node,
        default_memory_per_cpu=default_per_cpu,
        default_memory_per_node=default_per_node,
    )


def _names(text: str) -> tuple[str, ...]:
    return () if text.strip() in ("ALL", "(null)") else tuple(text.replace(",", " ").split())


def _number(text: str | None) -> int:
    """0 for UNLIMITED."""
    return int(text) if text and text.isascii() and text.isdigit() else 0


def own_groups() -> tuple[str, ...]:
    """This blocks, since the names may come from LDAP."""
    names = []
    for number in sorted({os.getgid(), *os.getgroups()}):
        with contextlib.suppress(KeyError):
            names.append(grp.getgrgid(number).gr_name)
    return tuple(names)
