"""The former place of these names, until their callers have changed."""

from hpk.agent.output import Console as Console
from hpk.agent.output import pump as pump
