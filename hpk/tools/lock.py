"""What a lock file names: conda-forge's packages, and the makers' own releases of what conda-forge lacks."""

import os
import tomllib
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_FROM_INDEX = {"format": "", "size": 0, "sha256": ""}


@frozen
class Package:
    """If it has no `sha256`, then `build` is a pattern, and the channel's index gives the file and its hash."""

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

    @property
    def programs(self) -> set[str]:
        return {path.removeprefix("bin/") for path in self.keep if path.startswith("bin/")}


@frozen
class Release:
    """One program from its maker, who publishes its hash in the file at `checksums`."""

    name: str
    version: str
    url: str
    checksums: str
    member: str = ""  # the program's path in the tar archive; empty if `url` is the program itself

    @property
    def programs(self) -> set[str]:
        return {self.name}


Pin = Package | Release


def read_lock(folder: Path = Path(__file__).parent) -> list[Pin]:
    """What the lock in `folder` names for this machine."""
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in SUBDIRS:
        raise HpkError(
            f"hpk pins its programs for Linux on {' and '.join(SUBDIRS)} only, "
            f"and this machine is {system.sysname} on {system.machine}"
        )
    subdir = SUBDIRS[system.machine]
    lock = tomllib.loads((folder / f"{subdir}.toml").read_text())
    packages = [Package(subdir, **(_FROM_INDEX | entry)) for entry in lock.get("package", ())]
    return [*packages, *(Release(**entry) for entry in lock.get("release", ()))]
