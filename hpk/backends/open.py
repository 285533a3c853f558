"""Chooses the back end."""

import os
from collections.abc import Callable

from hpk.backends.interface import Backend
from hpk.backends.jobs.batch import Batch
from hpk.backends.jobs.queue import SlurmQueue
from hpk.backends.local import Local
from hpk.backends.pools.inside import Inside
from hpk.backends.router import Pooled
from hpk.backends.script import render
from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.slurm import commands
from hpk.slurm.client import Slurm
from hpk.state.layout import ClusterFolder, PodFolder


def open_backend(
    folder: ClusterFolder, info: ClusterInfo, on_change: Callable[[str], None], run: commands.Runner = commands.run
) -> Backend:
    def job_script(pod: PodFolder, request: JobRequest) -> str:
        return render(pod, info, request, step=False)

    def step_script(pod: PodFolder, request: JobRequest) -> str:
        return render(pod, info, request, step=True)

    if info.backend == "local":
        local = Local(folder)
        batch = Batch(folder, info.settings.slurm, local, job_script, on_change)
        local.on_exit = batch.poll_soon
        return batch
    slurm = Slurm(run)
    if info.backend == "slurm":
        return Pooled(
            folder, info.settings, slurm, SlurmQueue(slurm, folder, info.id), (job_script, step_script), on_change
        )
    job_id = os.environ.get("HPK_ALLOCATION") or os.environ.get("SLURM_JOB_ID")
    if not job_id:
        raise HpkError("this cluster runs inside a Slurm job, but SLURM_JOB_ID is not set")
    return Inside(folder, job_id, slurm, step_script, on_change)
