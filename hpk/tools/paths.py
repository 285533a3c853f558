"""Where the pinned programs are in a tools folder."""

import os
from pathlib import Path

RELEASE = 1  # Each release of the lock file has its own folder, so that an upgrade leaves running jobs their programs.
USER_PROGRAMS = ("kubectl", "helm")


class Tools:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.prefix = root / f"{os.uname().machine}-{RELEASE}"
        self.runtime_bin = self.prefix / "bin"  # Apptainer finds its helpers through PATH
        self.user_bin = self.prefix / "user-bin"  # only what belongs on a user's PATH

    def program(self, name: str) -> Path:
        return self.runtime_bin / name

    def installed(self) -> bool:
        """The prefix appears whole, by a rename, or not at all."""
        return os.access(self.user_bin, os.R_OK | os.X_OK)
