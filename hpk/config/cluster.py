"""The facts of one start of a cluster. The control plane writes them, and every service reads them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from hpk.config.defaults import Defaults
from hpk.config.settings import Settings, SlurmSettings
from hpk.model.flags import Flags

CONTROL_SIZE: Flags = {"nodes": "1", "ntasks": "1", "cpus-per-task": "2", "mem": "4G"}  # under `hpk up --as-job`


class ClusterPorts(BaseModel, frozen=True):
    apiserver: int
    kubelet: int
    link: int
    dns: int
    webhook: int


class NetworkChoice(BaseModel, frozen=True):
    mode: Literal["overlay", "cni", "host"]
    reason: str
    headless: bool  # the webhook makes Services headless


class ClusterInfo(BaseModel, frozen=True):
    id: str  # random, and kept for the cluster's life; tells its jobs from the user's others
    started: float = 0  # tells this start from earlier ones
    version: str = ""  # tells the code that started it from other code; the first release recorded none
    host: str  # where the control plane runs
    job: str = ""  # the Slurm job of `hpk up --as-job` in which it runs
    address: str  # that host's, as compute nodes see it
    ports: ClusterPorts
    backend: Literal["slurm", "local", "allocation"]  # the last runs pods as steps of the job that it is in
    joined: bool = False  # the Node is part of someone else's cluster
    node_endpoint: tuple[str, int] | None = None  # where that cluster reaches the kubelet, if not on this host
    network: NetworkChoice
    settings: Settings
    tools: Path
    images: Path
    volumes: Path
    sockets: Path  # a private folder on this host, with a path short enough for Unix sockets


class Handover(BaseModel, frozen=True):
    """What the latest `hpk up` leaves for the jobs of --as-job, which have neither its shell nor its host's /etc."""

    defaults: Defaults
    slurm: SlurmSettings  # where those jobs are
