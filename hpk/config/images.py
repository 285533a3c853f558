"""These are now in hpk.config.settings."""

from hpk.config.settings import ImageSettings as ImageSettings
from hpk.config.settings import registry_name as registry_name
