"""Settings for the batch script and the parent container."""

from hpk.config.base import Section


class RuntimeSettings(Section):
    pass
