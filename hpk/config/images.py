"""Settings for images."""

from hpk.config.base import Section


class ImageSettings(Section):
    pass
