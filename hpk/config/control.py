"""Settings for the control plane."""

from hpk.config.base import Section


class ControlSettings(Section):
    pass
