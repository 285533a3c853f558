"""A pool's folder. `hpk pool` writes a spec into it, from any login node, and the kubelet writes the state."""

import os
import re

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.core.request.gangs import Seating
from hpk.model.flags import Flags
from hpk.model.job import Job
from hpk.slurm.allocation import Allocation
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder, PoolFolder

NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?")
OPT_OUT = ("none", "no", "off", "false")
_KEY = re.compile(rf"pool\.{NAME.pattern}\.[0-9a-f]{{8}}")


@frozen
class PoolSpec:
    name: str
    flags: Flags
    automatic: bool = False
    # The rest is for a pool that hpk owns.
    group: str = ""  # It takes only the pods of this group.
    linger: int = 0  # seconds for which it stays without pods
    seating: Seating | None = None  # if it is a gang's


@frozen
class PoolState:
    job: Job
    allocation: Allocation | None = None  # once it is ready


def read_state(folder: PoolFolder) -> PoolState:
    try:
        return read_record(folder.state, PoolState) or PoolState(Job("held"))
    except BadRecordError:
        return PoolState(Job("held"))


def is_pool(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def pool_folders(cluster: ClusterFolder) -> list[PoolFolder]:
    try:
        return [PoolFolder(cluster, key) for key in sorted(os.listdir(cluster.pools)) if is_pool(key)]
    except FileNotFoundError:
        return []


def job_key(job_id: str) -> str:
    """For a job that serves as a pool, though hpk has not submitted it as one."""
    return f"job.{job_id}"


def hosting_jobs(cluster: ClusterFolder) -> list[str]:
    """The ids of those jobs, once they have had a pod."""
    return [path.name.partition(".")[2] for path in cluster.pools.glob(job_key("*"))]


def new_pool_folder(cluster: ClusterFolder, name: str) -> PoolFolder:
    return PoolFolder(cluster, f"pool.{name}.{os.urandom(4).hex()}")


def ask_for_pool(folder: PoolFolder, spec: PoolSpec) -> None:
    folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(folder.spec, spec)


def free_name(stem: str, taken: list[str]) -> str:
    return next(name for number in range(1, len(taken) + 2) if (name := f"{stem}{number}") not in taken)
