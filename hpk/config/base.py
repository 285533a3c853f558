"""These are now in hpk.config.settings."""

from hpk.config.settings import DURATION as DURATION
from hpk.config.settings import SIZE as SIZE
