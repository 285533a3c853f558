"""Settings for persistent volumes."""

from hpk.config.base import Section


class VolumeSettings(Section):
    pass
