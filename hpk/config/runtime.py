"""These are now in hpk.config.settings."""

from hpk.config.settings import RuntimeSettings as RuntimeSettings
