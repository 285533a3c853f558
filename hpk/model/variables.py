"""The environment variables through which a back end and the batch script tell the agent about its job.

Scripts that are already in Slurm's queue set these names, and so may a site's own template, so none can change.
"""

import os
from collections.abc import Mapping

from hpk.base.frozen import frozen


@frozen
class JobVariables:
    """Each field is the variable HPK_ and its name in capitals. An empty one is not set."""

    # Set by the scripts in templates/.
    job_id: str = ""  # the job's, or JOB.STEP; the local back end sets this and the next itself
    node: str = ""
    parent: str = ""  # apptainer, unshare or none
    apptainer: str = ""  # the program
    library_path: str = ""  # the job's own LD_LIBRARY_PATH, which the agent runs without
    cni: str = ""  # the Apptainer network that the parent has joined
    mpi: str = ""  # the setting slurm.mpi
    # Set by the back end, for a pod that is a step of an allocation.
    warning_at: int = 0  # when to stop for the time limit, in seconds since the epoch
    step_gpus: str = ""  # the places of the pod's own in the node's list of GPUs, with spaces between
    step_ranks: int = 0
    step_nodes: str = ""  # with commas between
    step_node_count: int = 0
    images: str = ""  # the folder in which the pod's forker keeps images mounted

    def environment(self) -> dict[str, str]:
        return {_variable(name): str(value) for name, value in vars(self).items() if value}


def job_variables(environment: Mapping[str, str] = os.environ) -> JobVariables:
    given = {name: environment.get(_variable(name)) for name in JobVariables.__annotations__}
    return JobVariables(**{name: JobVariables.__annotations__[name](text) for name, text in given.items() if text})


def _variable(name: str) -> str:
    return f"HPK_{name.upper()}"
