"""These are now in hpk.config.settings."""

from hpk.config.settings import NetworkSettings as NetworkSettings
from hpk.config.settings import parse_ports as parse_ports
