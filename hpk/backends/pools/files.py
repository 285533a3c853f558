"""A pool's folder. `hpk pool` writes wishes into it, from any login node, and the kubelet writes what came of them."""

import os
import re

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.model.flags import Flags
from hpk.model.job import Job
from hpk.slurm.allocation import Allocation
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder, PodFolder

NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?")
OPT_OUT = ("none", "no", "off", "false")
_KEY = re.compile(rf"pool\.{NAME.pattern}\.[0-9a-f]{{8}}")


@frozen
class PoolWish:
    name: str
    flags: Flags
    automatic: bool = False


@frozen
class PoolState:
    job: Job
    allocation: Allocation | None = None  # once it is ready

    @property
    def over(self) -> bool:
        return self.job.phase in ("ended", "refused")


class PoolFolder(PodFolder):
    """Its job is kept as a pod's is."""

    def __init__(self, cluster: ClusterFolder, key: str) -> None:
        super().__init__(cluster.slurm / "pools" / key)
        self.name = key.split(".")[1]
        self.wish = self.root / "wish.json"  # whoever asks for the pool
        self.stop = self.root / "stop"  # hpk pool
        self.state = self.root / "state.json"  # kubelet
        self.used = self.root / "used"  # kubelet; changes while steps start

    def read_state(self) -> PoolState:
        try:
            return read_record(self.state, PoolState) or PoolState(Job("held"))
        except BadRecordError:
            return PoolState(Job("held"))


def is_pool(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def pool_folders(cluster: ClusterFolder) -> list[PoolFolder]:
    try:
        return [PoolFolder(cluster, key) for key in sorted(os.listdir(cluster.slurm / "pools")) if is_pool(key)]
    except FileNotFoundError:
        return []


def ask_for_pool(cluster: ClusterFolder, wish: PoolWish) -> PoolFolder:
    folder = PoolFolder(cluster, f"pool.{wish.name}.{os.urandom(4).hex()}")
    folder.root.mkdir(mode=0o700, parents=True)
    write_record(folder.wish, wish)
    return folder


def free_name(stem: str, taken: list[str]) -> str:
    return next(name for number in range(1, len(taken) + 2) if (name := f"{stem}{number}") not in taken)
