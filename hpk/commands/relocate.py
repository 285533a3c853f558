"""What a command does first in a home that may have been moved or copied."""

import json
from pathlib import Path

from hpk.commands.home import Home
from hpk.commands.progress import note
from hpk.controlplane import relocation
from hpk.state.origin import displacement, rehomed


def settle_home(home: Home) -> None:
    """Raises HpkError, with nothing changed, if the home cannot have a cluster of its own."""
    if not (found := displacement(home.cluster)):
        return
    relocation.check(home.cluster, found)
    old_home = found.old.root.parent
    changes = {
        f"{section}.{key}": rehomed(value, (str(old_home),), home.root)
        for section, values in home.settings()
        for key, value in values
        if isinstance(value, Path) and rehomed(value, (str(old_home),), home.root) != value
    }
    if changes and home.config.resolve().is_relative_to(home.root.resolve()):  # or else it is the original's file too
        home.remember([f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in changes.items()])
    relocation.relocate(home.cluster)
    if found.copied:
        note(f"This home is a copy of {old_home}. It is now a cluster of its own, with its own volumes and keys.")
    else:
        note(f"This home was moved from {old_home}. Its volumes now have their new paths.")
