"""Settings for the Node and for every pod."""

from pydantic import Field

from hpk.config.base import Section
from hpk.config.units import Duration, Size


class NodeSettings(Section):
    name: str = Field(default="hpk-kubelet", pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=63)
    """The name of the Node."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Labels to add to the Node."""


class PodSettings(Section):
    env: dict[str, str] = Field(default_factory=dict)
    """Variables to add to every container. A pod's own variables win."""
    log_size: Size = Field(default=10 << 20, ge=4096)
    """The size at which a container's log rotates."""
    log_files: int = Field(default=5, ge=2)
    """How many log files each run of a container keeps."""
    keep_finished: Duration = 7 * 86400
    """How long a finished pod's logs are kept, if the pod is not deleted before."""
    shutdown_grace: Duration = 10
    """The longest grace period that `hpk down` gives a pod."""
    file_lag: Duration = 60
    """The longest that a file may take to appear on another node."""
