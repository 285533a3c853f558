"""Settings for pools."""

from pydantic import Field

from hpk.config.base import Duration, Section
from hpk.config.slurm import Flags, Megabytes


class PoolSettings(Section):
    idle: Duration = Field(default=600, ge=1)
    """How long a pool may be without pods before it ends itself."""
    wait: Duration = 30
    """How long pods wait for a full pool in which no pod ends, before they get jobs of their own."""
    memory: Megabytes = 64 << 20
    """The memory that a pool counts for each container that has no limit and requests less."""
    auto: bool = False
    """Start pools when pods wait, so that many short pods cost few jobs. They end when idle."""
    auto_flags: Flags = "--cpus-per-task=4 --mem=4G"
    """The sbatch flags of each pool that starts by itself."""
    auto_max: int = Field(default=4, ge=1)
    """The most pools that start by themselves."""
