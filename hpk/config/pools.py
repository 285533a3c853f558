"""These are now in hpk.config.settings."""

from hpk.config.settings import PoolSettings as PoolSettings
