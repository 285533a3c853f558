"""A user's own builds of hpk's programs, from the setting tools.programs.

They get a tools folder of their own, made of links to them and to hpk's other programs. So nothing that runs a program
needs to know of them, and a group's shared folder stays as it is.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.tools import extras
from hpk.tools.install import Progress, install, install_packages, link_user_programs
from hpk.tools.lock import read_lock
from hpk.tools.paths import Tools


def with_own(root: Path, own: Mapping[str, Path], spare: Path, progress: Progress = lambda text: None) -> Tools:
    """The programs of the tools folder `root`, with `own` in their place. What that takes is made under `spare`."""
    check(own)
    pins = read_lock()
    rest = [pin for pin in pins if not pin.programs or pin.programs - own.keys()]
    if Tools(root).installed() or rest == pins:
        others = install(root, progress)
    else:  # What the user has replaced may be what cannot be downloaded.
        others = Tools(spare / _digest(rest))
        install_packages(rest, others.prefix, progress, finish=link_user_programs)
    targets = {path.name: path for path in others.runtime_bin.iterdir()} | dict(own)

    def link(draft: Path) -> None:
        (draft / "bin").mkdir(parents=True)
        (draft / "lib").symlink_to(others.prefix / "lib")
        for name, target in targets.items():
            (draft / "bin" / name).symlink_to(target)
        link_user_programs(draft)

    tools = Tools(spare / _digest(sorted(targets.items())))
    if not tools.installed():
        install_packages([], tools.prefix, progress, finish=link)
    return tools


def check(own: Mapping[str, Path]) -> None:
    known = {name for pin in read_lock() for name in pin.programs} | set(extras.names())
    for name, path in own.items():
        if name not in known:
            raise HpkError(f"tools.programs: hpk runs no program {name!r}; it has {', '.join(sorted(known))}")
        if not path.is_file() or not os.access(path, os.X_OK):
            raise HpkError(f"tools.programs.{name}: {path} is not a program that you can run")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
