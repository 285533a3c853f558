"""Chooses the back end."""

from collections.abc import Callable

from hpk.config.cluster import ClusterInfo
from hpk.plan.job import JobRequest
from hpk.slurm import commands
from hpk.slurm.backend import Backend
from hpk.slurm.batch import Batch
from hpk.slurm.local import Local
from hpk.slurm.scheduler import Slurm
from hpk.slurm.script import render
from hpk.state.layout import ClusterFolder, PodFolder


def open_backend(
    folder: ClusterFolder, info: ClusterInfo, on_change: Callable[[str], None], run: commands.Runner = commands.run
) -> Backend:
    def script(pod: PodFolder, request: JobRequest) -> str:
        return render(pod, info, request, step=False)

    if info.backend == "local":
        local = Local(folder)
        batch = Batch(folder, info.settings.slurm, local, script, on_change)
        local.on_exit = batch.nudge
        return batch
    return Batch(folder, info.settings.slurm, Slurm(folder, info.id, run), script, on_change)
