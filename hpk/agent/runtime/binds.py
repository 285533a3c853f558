"""Bind mounts, as either runtime takes them."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from hpk.agent.runtime.paths import in_root
from hpk.base.frozen import frozen


@frozen
class Bind:
    source: str
    target: str
    read_only: bool = False


def in_mount_order(binds: Sequence[Bind]) -> list[Bind]:
    """Outer mounts first. Of several with one target, the last is kept."""
    by_target = {os.path.normpath("/" + bind.target.lstrip("/")): bind for bind in binds}
    return [
        Bind(by_target[target].source, target, by_target[target].read_only)
        for target in sorted(by_target, key=lambda target: target.count("/"))
    ]


def outside(path: str, binds: Sequence[Bind], root: Path | None) -> Path | None:
    """Where a container's path is kept: in the innermost of the ordered `binds` that holds it, else in `root`."""
    wanted = PurePosixPath("/", path)
    for bind in reversed(binds):
        if wanted.is_relative_to(bind.target):
            return in_root(Path(bind.source), str(wanted.relative_to(bind.target)))
    return root and in_root(root, path)


def make_mount_points(binds: Sequence[Bind], root: Path | None) -> None:
    """Apptainer makes none inside another mount, or in a root that is a plain folder."""
    for index, bind in enumerate(binds):
        point = outside(bind.target, binds[:index], root)
        if point and not point.exists():
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir() if os.path.isdir(bind.source) else point.touch()
