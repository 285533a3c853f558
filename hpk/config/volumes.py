"""Settings for persistent volumes."""

from pathlib import Path

from hpk.config.base import Section


class VolumeSettings(Section):
    folder: Path | None = None
    """Where new persistent volumes go, on a filesystem that all nodes share. Default: `$HPK_HOME/cluster/volumes`."""
