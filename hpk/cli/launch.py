"""The former place of hpk.commands.launch."""

from hpk.commands.launch import ensure_tools as ensure_tools
from hpk.commands.launch import start_options as start_options
