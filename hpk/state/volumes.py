"""The folders that hpk made for persistent volumes. It removes no others, whatever a PersistentVolume says."""

import contextlib
import os
from pathlib import Path

from hpk.state.files import remove_tree, remove_tree_when_closed
from hpk.state.layout import ClusterFolder
from hpk.state.origin import displacement, is_same_file, rehomed
from hpk.state.spared import require_unused


class Volumes:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder, self._records = folder, folder.provisioned

    def create(self, name: str, place: Path) -> Path:
        """May be repeated. The record comes first, so that no folder is ever without one."""
        self._records.mkdir(exist_ok=True)
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (self._records / name).symlink_to(place / name)
        path = (self._records / name).readlink()
        path.mkdir(mode=0o700, exist_ok=True)
        return path

    def remove(self, name: str) -> None:
        record = self._records / name
        require_unused(self._folder, name)
        if record.is_symlink():
            if (path := record.readlink()).name == name:
                remove_tree(path)
                _stamp(path).unlink(missing_ok=True)
            record.unlink()

    def paths(self) -> list[Path]:
        return [record.readlink() for record in self._records.glob("[!.]*") if record.is_symlink()]

    def destinations(self, old: ClusterFolder, *, copied: bool) -> dict[Path, Path | None]:
        """For a state folder that was `old`: where its own files of each volume are, or None if they are another's."""
        found: dict[Path, Path | None] = {}
        home = self._folder.root.parent
        for path in self.paths():
            in_home = rehomed(path, (str(old.root.parent), os.path.realpath(old.root.parent)), home)
            new = next((each for each in (in_home, self._folder.volumes / path.name) if _is_apart(each, path)), in_home)
            original = old.provisioned / path.name
            shared = copied and (is_same_file(new, original) or not new.is_relative_to(home))
            found[path] = None if os.path.exists(new) and (shared or self._taken(new)) else new
        return found

    def point(self, path: Path) -> None:
        """Record a volume's new path. One outside the home is stamped, since a copy of the home may come for it too."""
        _link(self._records / path.name, path)
        if path.exists() and not path.resolve().is_relative_to(self._folder.root.parent.resolve()):
            _link(_stamp(path), self._records / path.name)

    def _taken(self, path: Path) -> bool:
        stamp = _stamp(path)
        return is_same_file(stamp, path) and not is_same_file(stamp.readlink().parent, self._records)


def _is_apart(path: Path, other: Path) -> bool:
    return os.path.exists(path) and not is_same_file(path, other)


def _stamp(volume: Path) -> Path:
    """A link to the record of the cluster that has the volume."""
    return volume.with_name(f".{volume.name}.owner")


def _link(link: Path, target: Path) -> None:
    draft = link.with_name(f".{link.name}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def own_volumes(folder: ClusterFolder) -> list[Path]:
    """In a state folder that was moved or copied and not yet started, the records still name the old paths."""
    volumes = Volumes(folder)
    if found := displacement(folder):
        return [path for path in volumes.destinations(found.old, copied=found.copied).values() if path]
    return volumes.paths()


def remove_cluster(folder: ClusterFolder) -> None:
    """Its volumes go first, since only the state folder knows where they are."""
    found = displacement(folder)
    if found and is_same_file(folder.root, found.old.root):  # This is only a copy of the link to it.
        folder.root.unlink()
        return
    for path in own_volumes(folder):
        if (folder.provisioned / path.name).is_symlink():
            remove_tree(path)
            _stamp(path).unlink(missing_ok=True)
    remove_tree_when_closed(folder.root.resolve())
    if folder.root.is_symlink():  # The user has moved it elsewhere, and the next cluster belongs there too.
        folder.root.resolve().mkdir(mode=0o700)
