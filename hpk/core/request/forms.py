"""Puts a job's flags into the forms that the site takes. This is the last step before any job is submitted."""

import math
import re

from hpk.core.request import sizes
from hpk.core.request.partitions import Forms, fit, route
from hpk.model.flags import Flags
from hpk.model.site import NodeKind, Partition, Site, hosts_of, join_hosts

_MEGABYTE = 1 << 20


def site_flags(flags: Flags, forms: Forms, site: Site) -> Flags:
    """The same job, in a partition that can hold it, and with its node count. Raises FlagError."""
    excluded = sizes.named_hosts(flags, "exclude")
    if name := route(flags, forms, site).partition:
        flags = flags | {"partition": name}
    partitions = site.chosen(flags.get("partition"))
    fits = [fit(flags, forms, site, each) for each in partitions]
    kinds = [kind for each in fits for kind in each.kinds]
    tasks, named = sizes.shape(flags)
    fewest_nodes = min((each.nodes for each in fits if each.kinds and not each.problem), default=named)
    nodes = min(sizes.node_counts(flags), default=fewest_nodes)
    result = dict(flags)
    is_blind = "none" in (forms.gpu_form, forms.memory_form)  # Slurm does not see all that the job needs.
    if "nodes" not in flags and "nodefile" not in flags and "/" not in (flags.get("nodelist") or ""):  # a file's name
        per_node = sizes.count(flags, "ntasks-per-node")
        nodes = max(nodes, math.ceil(tasks / per_node) if per_node else 1)
        usable = kinds if is_blind else [kind for each in partitions for kind in each.kinds]  # More small ones may do.
        most = min(tasks, len(hosts_of(usable)) or tasks, *(each.max_nodes or tasks for each in partitions))
        result["nodes"] = str(nodes)
        # This is what sbatch does without --nodes. Only Slurm knows how many of a node's CPUs are free for tasks.
        if most > nodes and not per_node and not forms.exact_nodes:
            result |= {"nodes": f"{nodes}-{most}"} | ({} if "spread-job" in flags else {"use-min-nodes": None})
    share = sizes.share_of(flags, tasks, nodes)
    whole = bool(partitions) and all(each.whole_nodes for each in partitions)

    if forms.gpu_form == "none":
        result = _without_gpus(result)
        if share.gpus and {"ntasks-per-gpu", "cpus-per-gpu", "mem-per-gpu"} & flags.keys():
            result |= {"ntasks": str(tasks), "cpus-per-task": str(share.task_cpus)}
            result |= {"mem": _megabytes(share.memory)} if "mem-per-gpu" in flags else {}
        if share.gpus and not whole:  # A job that has a node to itself gets all of its GPUs.
            result.pop("oversubscribe", None)
            result["exclusive"] = None
    elif forms.gpu_form == "gpus" and share.gpus and not any(name.startswith("gpus") for name in flags):
        amounts = ",".join(f"{name}:{number}".lstrip(":") for name, number in sizes.gpus_by_type(flags).items())
        if "gpu" in (flags.get("gres") or ""):
            result = _without_gres_gpus(result) | {"gpus" if result.get("nodes") == "1" else "gpus-per-node": amounts}

    whole = whole or result.get("exclusive", "") is None
    if forms.memory_form != "mem" and (asked := [name for name in sizes.MEMORY_FLAGS if name in result]):
        text = result[asked[0]] or ""
        if share.memory or re.fullmatch(r"0+[kmgt]?", text, re.IGNORECASE):  # Anything else is for Slurm to refuse.
            # Tasks may be spread unevenly, and --mem is for each node, however few of them it has.
            fewest = max(tasks // max(sizes.node_counts(flags), default=nodes), 1) if "mem" in flags else share.tasks
            result = {name: value for name, value in result.items() if name not in asked}
            result = _with_memory(result, forms, share, fewest, partitions, kinds if whole else [])
    elif whole and "mem-per-cpu" in result and any(_overflows(share, kind) for kind in kinds):
        del result["mem-per-cpu"]
        result["mem"] = _megabytes(share.memory)

    if is_blind:
        unfit = _too_small(flags, forms, site, kinds)
        result = excluding(result, unfit - excluded - sizes.named_hosts(flags, "nodelist"))
    return result


def _too_small(flags: Flags, forms: Forms, site: Site, fitting: list[NodeKind]) -> frozenset[str]:
    """The nodes that Slurm might give the job although they cannot hold it. There are none if no node can."""
    if flags.get("reservation") and not flags.get("partition"):  # The reservation may lie in any partition.
        good = hosts_of(kind for each in site.partitions for kind in fit(flags, forms, site, each).kinds)
        return good and hosts_of(kind for each in site.partitions for kind in each.kinds) - good
    offered = (kind for each in site.chosen(flags.get("partition")) for kind in each.kinds)
    return hosts_of(kind for kind in offered if fitting and kind not in fitting)


def excluding(flags: Flags, hosts: frozenset[str]) -> Flags:
    """Adds to the nodes that the flags exclude already."""
    return flags | {"exclude": join_hosts(hosts | sizes.named_hosts(flags, "exclude"))} if hosts else flags


def _with_memory(
    flags: Flags, forms: Forms, share: sizes.Share, tasks: int, partitions: list[Partition], whole: list[NodeKind]
) -> Flags:
    """Gets the share's memory on a node with that many tasks. `whole` has the nodes, if the job gets all their CPUs."""
    with_flag = forms.memory_form == "mem-per-cpu"
    if not share.memory:
        return flags | ({"mem-per-cpu": "0"} if with_flag else {} if whole else {"exclusive": None})
    if whole:  # Slurm multiplies by all the node's CPUs, and refuses the job if the node has less memory than that.
        per_cpu = share.memory / min(kind.cpus for kind in whole)
        return flags | ({"mem-per-cpu": _megabytes(per_cpu)} if with_flag else {})
    rates = (each.max_memory_per_cpu if with_flag else each.default_memory_per_cpu for each in partitions)
    rate = min(filter(None, rates), default=0)
    cpus = max(share.task_cpus, math.ceil(share.memory / (rate * tasks)) if rate else 1)
    if cpus > share.task_cpus:  # Memory comes only with CPUs.
        flags = {name: value for name, value in flags.items() if name != "cpus-per-gpu"} | {"cpus-per-task": str(cpus)}
        flags = _without_item(flags, "tres-per-task", "cpu")
    return flags | ({"mem-per-cpu": _megabytes(share.memory / (cpus * tasks))} if with_flag else {})


def _overflows(share: sizes.Share, kind: NodeKind) -> bool:
    """Whether its memory for each CPU, times all the node's CPUs, is more than the node has."""
    return share.memory <= kind.memory < share.task_memory / share.task_cpus * kind.cpus


def _without_gpus(flags: Flags) -> Flags:
    kept = {name: value for name, value in flags.items() if "gpu" not in name and name != "gres-flags"}
    return _without_item(_without_gres_gpus(kept), "tres-per-task", "gpu")


def _without_gres_gpus(flags: Flags) -> Flags:
    return _without_item(flags, "gres", "gpu")


def _without_item(flags: Flags, name: str, resource: str) -> Flags:
    items = (flags.get(name) or "").split(",")
    rest = ",".join(item for item in items if not re.match(rf"(?:gres[:/])?{resource}(?:[:=]|$)", item))
    return {key: rest if key == name else value for key, value in flags.items() if rest or key != name}


def _megabytes(size: float) -> str:
    return f"{math.ceil(size / _MEGABYTE)}M"
