"""How the main container of a parallel pod is started."""

from typing import Literal

from hpk.frozen import frozen


@frozen
class Parallel:
    container: str
    launcher: Literal["srun", "mpiexec", "once"] = "srun"
    flags: tuple[str, ...] = ()  # the launcher's
    nodes: int = 1  # the most that the job may get
    pod_network: bool = False  # else the ranks use the nodes' own network
    host_network: bool = False  # and so does the rest of the pod
