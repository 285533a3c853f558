"""Settings for jobs."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from hpk.config.base import DURATION, SIZE, Section
from hpk.model.flags import FlagError, join_flags, parse_flags


def _in_unit(unit: str) -> BeforeValidator:
    """A bare number means what it means to sbatch."""
    return BeforeValidator(lambda value: f"{value}{unit}" if str(value).strip().isdigit() else value)


def _checked_flags(value: object) -> object:
    if not isinstance(value, str | list | tuple):
        return "" if value is None else value
    try:
        return join_flags(parse_flags(value if isinstance(value, str) else " ".join(map(str, value))))
    except FlagError as error:
        raise ValueError(str(error)) from None


Word = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value).strip())]
Flags = Annotated[str, BeforeValidator(_checked_flags)]
Minutes = Annotated[int, Field(gt=0), DURATION, _in_unit("m"), PlainSerializer(lambda seconds: f"{seconds}s")]
Megabytes = Annotated[int, Field(gt=0), SIZE, _in_unit("M"), PlainSerializer(lambda size: f"{size}B")]
_GPU_FORM = BeforeValidator(lambda value: str(value).strip().lstrip("-").lower())


class SlurmSettings(Section):
    account: Word = ""
    """The account that jobs are charged to. Empty leaves it to Slurm."""
    partition: Word = ""
    """The partition for jobs. Empty leaves it to Slurm."""
    qos: Word = ""
    """The QOS for jobs. Empty leaves it to Slurm."""
    time: Minutes = 4 * 3600
    """The time limit of a pod without activeDeadlineSeconds, capped at the partition's. A bare number is minutes."""
    memory: Megabytes = 512 << 20
    """The memory of each container that has no limit and requests less. A bare number is megabytes."""
    flags: Flags = ""
    """More sbatch flags for every job. A pod's own flags win."""
    gpu_type: Word = ""
    """The GPU type to ask for, such as a100. Empty takes any."""
    gpu_form: Annotated[Literal["gres", "gpus"], _GPU_FORM] = "gres"
    """Whether GPUs are requested with --gres or with --gpus."""
    mpi: Word = ""
    """The value of srun's --mpi. Empty picks from what `srun --mpi=list` offers."""
    submits_per_minute: int = Field(default=600, ge=1)
    """The most sbatch calls in a minute."""
    max_jobs: int = Field(default=500, ge=1)
    """The most jobs that the cluster has in Slurm at once. More pods wait inside hpk."""
    core_hours: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The most core-hours that the cluster's jobs may use in all. Then they are cancelled, and new pods wait."""
