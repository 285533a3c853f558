"""Paths in containers and volumes, and the bind mounts that put them there.

A container or an image may have made any link in them, and no such link may lead outside its folder.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from hpk.base.frozen import frozen
from hpk.model.messages import Disk

_MAX_LINKS = 40


def in_root(root: Path, path: str) -> Path:
    """Follow links as a process whose root is `root` would. The result need not exist."""
    done: list[str] = []
    rest = path.split("/")
    links = 0
    while rest:
        part = rest.pop(0)
        if part == "..":
            del done[-1:]
        elif part not in ("", "."):
            try:
                target = os.readlink("/".join((str(root), *done, part)))
            except OSError:
                done.append(part)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            done = [] if target.startswith("/") else done
            rest = target.split("/") + rest
    return root.joinpath(*done)


def make_folder(path: Path, top: Path, mode: int = 0o700) -> None:
    """Make a folder and its parents below `top`, but never `top`, whose mode is what keeps them all private."""
    for part in path.relative_to(top).parts:
        top /= part
        top.mkdir(mode, exist_ok=True)


def open_sub_path(volume: Path, sub_path: str) -> int:
    """Return an O_PATH descriptor for a file or folder of the volume. A missing one is made, as a folder.

    Links are resolved first and then never followed, so a running container gains nothing by swapping one in.
    """
    base = Path(os.path.realpath(volume))
    wanted = Path(os.path.realpath(base / sub_path))
    if not wanted.is_relative_to(base):
        raise OSError(errno.EXDEV, "it leads outside its volume")
    descriptor = os.open(base, os.O_PATH)
    mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    try:
        for part in wanted.relative_to(base).parts:
            descriptor, parent = _open_or_make(descriptor, part, mode), descriptor
            os.close(parent)
            if stat.S_ISLNK(os.fstat(descriptor).st_mode):
                raise OSError(errno.ELOOP, "it holds a link that loops, or that changed")
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _open_or_make(folder: int, name: str, mode: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    os.fchmod(descriptor, mode | stat.S_IRWXU)
    return descriptor


def disk_usage(folder: Path) -> int:
    return _bytes_and_inodes(folder)[0]


def measure(folder: Path, *, whole: bool = False, prefix: str = "") -> Disk | None:
    """Count the names that begin with `prefix`, or the `whole` filesystem, which costs no walk. None if it has gone."""
    try:
        disk = Disk.of(os.statvfs(folder))
    except OSError:
        return None
    if whole:
        return disk
    used, inodes = _bytes_and_inodes(folder, prefix)
    return replace(disk, used=used, inodes_used=inodes)


def _bytes_and_inodes(folder: Path, prefix: str = "") -> tuple[int, int]:
    """Count what is in use below a folder that may be changing."""
    total, inodes, folders = 0, 1, [str(folder)]
    linked: set[int] = set()
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in (each for each in entries if each.name.startswith(prefix)):
                with contextlib.suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    total += 0 if found.st_ino in linked else found.st_blocks * 512
                    inodes += found.st_ino not in linked
                    if stat.S_ISDIR(found.st_mode):
                        folders.append(entry.path)
                    elif found.st_nlink > 1:
                        linked.add(found.st_ino)
    return total, inodes


@frozen
class Bind:
    source: str
    target: str
    read_only: bool = False


def in_mount_order(binds: Sequence[Bind]) -> list[Bind]:
    """Put outer mounts first. Of several with one target, the last is kept."""
    by_target = {os.path.normpath("/" + bind.target.lstrip("/")): bind for bind in binds}
    return [
        Bind(by_target[target].source, target, by_target[target].read_only)
        for target in sorted(by_target, key=lambda target: target.count("/"))
    ]


def host_path(path: str, binds: Sequence[Bind], root: Path | None) -> Path | None:
    """Find a container's path on the node: in the innermost of the ordered `binds` that holds it, else in `root`."""
    wanted = PurePosixPath("/", path)
    for bind in reversed(binds):
        if wanted.is_relative_to(bind.target):
            return in_root(Path(bind.source), str(wanted.relative_to(bind.target)))
    return root and in_root(root, path)


def make_mount_points(binds: Sequence[Bind], root: Path | None) -> None:
    """Make the mount points, since Apptainer makes none inside another mount, or in a root that is a plain folder."""
    for index, bind in enumerate(binds):
        point = host_path(bind.target, binds[:index], root)
        if point and not point.exists():
            make_container_folder(point.parent, binds[:index], root)
            point.mkdir() if os.path.isdir(bind.source) else point.touch()


def make_container_folder(place: Path, binds: Sequence[Bind], root: Path | None) -> None:
    """Make a folder that `host_path` has found, unless the volume or the root that should hold it has gone."""
    tops = [Path(bind.source) for bind in binds] + ([root] if root else [])
    if holders := [top for top in tops if place.is_relative_to(top)]:
        make_folder(place, max(holders), 0o755)
