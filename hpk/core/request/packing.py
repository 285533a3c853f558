"""Which pods may share a job with which others, and what they book there.

On a shared partition these are the small pods that never end, since each would hold a whole CPU for good. Where a job
gets whole nodes they are all pods. Pods share a group if their jobs would have had the same flags, apart from the size.
pool_sizes.py works out the pools that a group needs.
"""

import hashlib

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.config.settings import Settings
from hpk.core.request import sizes
from hpk.core.request.affinity import required_terms
from hpk.core.request.annotations import Annotations, read_annotations
from hpk.core.request.time_limits import most_jobs
from hpk.model.flags import Flags, merge_flags
from hpk.model.site import Site

OWNER = "pack"  # how the names of these groups begin
SIZE_FLAGS = frozenset({"cpus-per-task", "cpus-per-gpu", "mincpus", "ntasks", "nodes", *sizes.MEMORY_FLAGS})
SMALL_MILLICORES = 100  # booked for a pod that never ends and requests no CPU
# What these ask for, or what they say, holds for one job. Pods could not share it.
_FOR_ONE_JOB = frozenset(
    "bb bbf begin deadline dependency hold job-name licenses mail-type nodefile reboot tmp tres-per-task".split()  # noqa: SIM905
)


@frozen
class Packing:
    millicores: int  # what the pod books. Its memory is that of a job of its own.
    whole_nodes: bool
    has_affinity: bool  # to other pods, so that it cannot be counted on to fit wherever there is room


def packing_for(
    pod: Json, given: Annotations, flags: Flags, millicores: int, settings: Settings, site: Site
) -> Packing | None:
    """None for a pod that is not packed. `flags` are those of its own job, and `millicores` is what it requests."""
    if settings.pools.pack == "off" or not _can_share(given, flags):
        return None
    endless = most_jobs(pod, "") > 1  # Its controller would replace it.
    has_affinity = any(required_terms(pod, kind) for kind in ("podAffinity", "podAntiAffinity"))
    share, partitions = sizes.share_of(flags, 1, 1), site.chosen(flags.get("partition"))
    if flags.get("exclusive", "") is None or (partitions and all(each.whole_nodes for each in partitions)):
        booked = millicores or (SMALL_MILLICORES if endless else 1000 * share.cpus)
        largest = max((kind.cpus for each in partitions for kind in each.kinds), default=0)
        has_unseen_gpus = share.gpus and settings.slurm.gpu_form == "none"
        if booked >= 1000 * largest or has_unseen_gpus or _takes_ports_of_the_node(pod["spec"], settings):
            return None
        return Packing(booked, whole_nodes=True, has_affinity=has_affinity)
    if not endless or millicores >= 1000 or share.gpus:
        return None
    own = read_annotations(pod["metadata"].get("annotations") or {}, {})
    if own.flags or own.values.get("flavor"):
        return None
    return Packing(millicores or SMALL_MILLICORES, whole_nodes=False, has_affinity=has_affinity)


def group_of(flags: Flags, packing: Packing) -> str:
    shared = {name: value for name, value in flags.items() if name not in SIZE_FLAGS}
    if gpus := sizes.gpus_by_type(flags):
        shared = merge_flags(shared, {"gres": f"gpu:{min(gpus)}"})
    digest = hashlib.sha256(repr((sorted(shared.items()), packing.whole_nodes)).encode())
    return f"{OWNER}.{digest.hexdigest()[:16]}"


def _can_share(given: Annotations, flags: Flags) -> bool:
    if given.values.get("pool") or {"mpi-flags", "mpiexec-flags"} & given.values.keys():
        return False
    resources = [item for item in (flags.get("gres") or "").split(",") if item and item.lower() != "none"]
    if len(resources) > 1 or not all(sizes.gpu_count({"gres": item}) for item in resources):
        return False
    wants_a_node = "exclusive" in given.flags or not sizes.share_of(flags, 1, 1).memory  # as with --mem=0
    return sizes.shape(flags) == (1, 1) and _FOR_ONE_JOB.isdisjoint(flags) and not wants_a_node


def _takes_ports_of_the_node(spec: Json, settings: Settings) -> bool:
    """Two such pods may well ask for the same port, which a node of its own has always granted each of them."""
    ports = [port for each in (*spec.get("initContainers", ()), *spec["containers"]) for port in each.get("ports", ())]
    if spec.get("hostNetwork") or any(port.get("hostPort") for port in ports):
        return True
    return bool(ports) and settings.network.mode == "host"
