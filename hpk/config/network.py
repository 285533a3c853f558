"""Settings for the pod network."""

from hpk.config.base import Section


class NetworkSettings(Section):
    pass
