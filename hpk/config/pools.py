"""Settings for pools."""

from hpk.config.base import Section


class PoolSettings(Section):
    pass
