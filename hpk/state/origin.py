"""Where a state folder was last used, which tells whether it has been moved or copied since.

A copy holds the original's id, lease, job ids and paths, so nothing may act on those until
hpk/controlplane/relocation.py has made it a cluster of its own.
"""

import contextlib
import json
import os
import re
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder


@frozen
class Origin:
    root: str  # the state folder's path, as it was spelled
    id: str  # the cluster's id there
    former_homes: tuple[str, ...] = ()  # paths that objects may still name, and that now mean this home
    former_ids: tuple[str, ...] = ()


@frozen
class Displacement:
    """A state folder that is not where it was last used."""

    origin: Origin
    copied: bool  # the original is still there, or may be

    @property
    def old(self) -> ClusterFolder:
        return ClusterFolder(Path(self.origin.root))


def read_origin(folder: ClusterFolder) -> Origin | None:
    """None for a folder that was never started."""
    with contextlib.suppress(BadRecordError):
        if origin := read_record(folder.origin, Origin):
            return origin
    root = _root_in_other_files(folder)
    return Origin(root, _id_of(folder)) if root else None


def displacement(folder: ClusterFolder) -> Displacement | None:
    """None also where the path is only another spelling of the last one."""
    origin = read_origin(folder)
    if not origin or origin.root == str(folder.root):
        return None
    old = ClusterFolder(Path(origin.root))
    if is_same_folder(folder.root, old.root):
        # The copy of a home whose state folder is a link has that link too.
        shared = folder.root.is_symlink() and not is_same_folder(folder.root.parent, old.root.parent)
        return Displacement(origin, copied=True) if shared and old.root.is_symlink() else None
    try:
        return Displacement(origin, copied=_id_of(old) == origin.id)
    except OSError:  # It may be another user's.
        return Displacement(origin, copied=True)


def own_ids(folder: ClusterFolder) -> set[str]:
    """The cluster's id, and those that it had before it was moved or copied."""
    origin = read_origin(folder)
    return {_id_of(folder), *(origin.former_ids if origin else ())} - {""}


def is_copy(folder: ClusterFolder) -> bool:
    return bool((found := displacement(folder)) and found.copied)


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def is_same_folder(ours: Path, other: Path) -> bool:
    """Two mounts of one filesystem have different device numbers, so a file is made in one and sought in the other."""
    if is_same_file(ours, other):
        return True
    if not os.path.isdir(other):
        return False
    probe = ours / f".probe.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):
        probe.touch(mode=0o600)
        try:
            return (other / probe.name).exists()
        finally:
            probe.unlink()
    return False


def rehomed(path: Path, former_homes: tuple[str, ...], home: Path) -> Path:
    """What a path in a former home is called in this one. What has not come along keeps its path."""
    places = [place for place in (home, *map(Path, former_homes)) if path.is_relative_to(place)]
    if not places:
        return path
    new = home / path.relative_to(max(places, key=lambda place: len(place.parts)))
    return new if os.path.exists(new) or not os.path.exists(path) else path


def _id_of(folder: ClusterFolder) -> str:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return folder.id.read_text(errors="replace").strip()
    return ""


def _root_in_other_files(folder: ClusterFolder) -> str:
    """The first release kept no record, but each start wrote paths into these two files."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        info = json.loads(folder.info.read_bytes())
        if not info["settings"]["volumes"]["folder"]:
            return str(Path(info["volumes"]).parent)
    with contextlib.suppress(FileNotFoundError):
        corefile = os.fsdecode((folder.conf / "Corefile").read_bytes())
        if found := re.search(rf'kubeconfig "(.+)/{re.escape(folder.service_kubeconfig.name)}"', corefile):
            return found[1].replace(r"\"", '"')
    return ""
