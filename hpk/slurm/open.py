"""Chooses the back end."""

import os
from collections.abc import Callable

from hpk.config.cluster import ClusterInfo
from hpk.errors import HpkError
from hpk.plan.job import JobRequest
from hpk.slurm import commands
from hpk.slurm.backend import Backend
from hpk.slurm.batch import Batch
from hpk.slurm.inside import Inside
from hpk.slurm.local import Local
from hpk.slurm.pooled import Pooled
from hpk.slurm.scheduler import Slurm
from hpk.slurm.script import render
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
        local.on_exit = batch.nudge
        return batch
    slurm = Slurm(folder, info.id, run)
    if info.backend == "slurm":
        return Pooled(folder, info.settings, slurm, (job_script, step_script), on_change)
    job_id = os.environ.get("HPK_ALLOCATION") or os.environ.get("SLURM_JOB_ID")
    if not job_id:
        raise HpkError("this cluster runs inside a Slurm job, but SLURM_JOB_ID is not set")
    return Inside(folder, job_id, slurm, step_script, on_change)
