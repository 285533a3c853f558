"""Programs that are fetched when first needed. Each has a folder of lock files under optional/, named as it is."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpk.tools.install import Progress, install_packages
from hpk.tools.lock import read_lock

_LOCKS = Path(__file__).with_name("optional")


def names() -> list[str]:
    return sorted(folder.name for folder in _LOCKS.iterdir())


def ensure(name: str, roots: Sequence[Path], own: Mapping[str, Path], progress: Progress = lambda text: None) -> Path:
    """The program's path: the user's own build, or else hpk's in any of the tools folders `roots`. Blocks.

    If none has it, it is installed into the first one that the user may write to, since a group's may be read-only.
    """
    if name in own:
        return own[name]
    pins = read_lock(_LOCKS / name)
    # Each set of pins has its own folder, so that an upgrade leaves running processes their files.
    version = hashlib.sha256(repr(pins).encode()).hexdigest()[:12]
    prefixes = [root / f"{name}-{os.uname().machine}-{version}" for root in roots]
    prefix = next((prefix for prefix in prefixes if prefix.exists()), None)
    if not prefix:
        prefix = next((prefix for prefix in prefixes if os.access(prefix.parent, os.W_OK)), prefixes[-1])
        install_packages(pins, prefix, progress)
    return prefix / "bin" / name
