"""Settings for jobs."""

from hpk.config.base import Section


class SlurmSettings(Section):
    pass
