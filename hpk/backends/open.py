"""Makes the back end that the cluster was started with."""

import os
from collections.abc import Callable

from hpk.backends.interface import Backend
from hpk.backends.router import Router
from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.slurm import commands
from hpk.slurm.client import Slurm
from hpk.state.layout import ClusterFolder


def open_backend(
    folder: ClusterFolder, info: ClusterInfo, on_change: Callable[[str], None], run: commands.Runner = commands.run
) -> Backend:
    job_id = ""
    if info.backend == "allocation":
        job_id = os.environ.get("HPK_ALLOCATION") or os.environ.get("SLURM_JOB_ID", "")
        if not job_id:
            raise HpkError("this cluster runs inside a Slurm job, but SLURM_JOB_ID is not set")
    return Router(folder, info, Slurm(run), on_change, job_id)
