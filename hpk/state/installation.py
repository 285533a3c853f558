"""Which version of hpk runs, and the home in which `launch` installs versions side by side, for any home to use."""

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path

from hpk.base.python import PACKAGE


@functools.cache
def this_version() -> str:
    """The version that this process runs. The first call blocks.

    It differs between any two installs, also where pip or an editor has replaced files in place.
    """
    digest = hashlib.sha256(os.fsencode(PACKAGE.resolve()))
    for folder, subfolders, names in os.walk(PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            status = os.stat(os.path.join(folder, name))
            digest.update(f"{name} {status.st_size} {int(status.st_mtime)}\n".encode())
    return digest.hexdigest()[:12]


class Installation:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._versions = root / "versions"
        self._homes = self._versions / ".homes"  # a link to each other home that has used one of the versions
        self.lock = self._versions / ".lock"  # the launcher holds it while it installs
        self.trash = self._versions / ".trash"

    @classmethod
    def find(cls) -> "Installation | None":
        """None unless the launcher has installed the hpk that is running."""
        version = Path(sys.prefix)
        launched = version.parent.name == "versions" and (version / "complete").exists()
        return cls(version.parents[1]) if launched else None

    def old_versions(self) -> list[Path]:
        """Those that were complete when bin/hpk was switched to another. The first release's is `venv`."""
        command = self._root / "bin/hpk"
        with contextlib.suppress(OSError):
            script, switched = command.read_text(errors="replace"), command.stat().st_mtime
            complete = [mark.parent for mark in self._versions.glob("*/complete") if mark.stat().st_mtime <= switched]
            versions = complete + [program.parents[1] for program in self._root.glob("venv/bin/hpk")]
            old = [version for version in versions if f"/{version.name}/bin/python" not in script]
            return old if len(old) < len(versions) else []  # The user may have written a command of their own.
        return []

    def homes(self) -> list[Path]:
        return [self._root, *(link.readlink() for link in self._homes.glob("*"))]

    def serve(self, home: Path) -> None:
        """Note that a home uses these versions, so that they stay while it does."""
        if home != self._root:
            with contextlib.suppress(OSError):  # It is noted already, or the installation is someone else's.
                self._homes.mkdir(exist_ok=True)
                (self._homes / hashlib.sha256(os.fsencode(home)).hexdigest()[:12]).symlink_to(home)
