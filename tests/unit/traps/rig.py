"""Runs a command as a root container's would be run. It must itself be root in a user namespace with one id.

Usage: rig.py listener|traced COMMAND...
"""

import subprocess
import sys

from hpk.traps import filters, spawner

if sys.argv[1] == "traced":
    filters.knows = lambda flags: False  # as before Linux 5.7
process = spawner.spawn_for_root()(lambda: subprocess.Popen(sys.argv[2:]))
sys.exit(process.wait())
