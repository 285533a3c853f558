"""The pinned conda-forge packages."""

import os
import tomllib
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen

SUBDIRS = {"x86_64": "linux-64"}


@frozen
class Package:
    subdir: str
    name: str
    version: str
    build: str
    format: str
    size: int
    sha256: str
    keep: list[str]  # glob patterns
    absolute_rpath: bool = False  # its programs look for libraries in the folder that they were built in

    @property
    def filename(self) -> str:
        return f"{self.name}-{self.version}-{self.build}.{self.format}"


def read_lock(folder: Path = Path(__file__).parent) -> list[Package]:
    """The packages that the lock in `folder` pins for this machine."""
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in SUBDIRS:
        raise HpkError(
            f"hpk pins its programs for Linux on {', '.join(SUBDIRS)} only, "
            f"and this machine is {system.sysname} on {system.machine}"
        )
    subdir = SUBDIRS[system.machine]
    return [Package(subdir, **entry) for entry in tomllib.loads((folder / f"{subdir}.toml").read_text())["package"]]
