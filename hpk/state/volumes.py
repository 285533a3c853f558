"""The folders that hpk made for persistent volumes. It removes no others, whatever a PersistentVolume says."""

import contextlib
from pathlib import Path

from hpk.state.files import remove_tree
from hpk.state.layout import ClusterFolder


class Volumes:
    def __init__(self, folder: ClusterFolder) -> None:
        self._records = folder.provisioned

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
        if record.is_symlink():
            if record.readlink().name == name:
                remove_tree(record.readlink())
            record.unlink()

    def paths(self) -> list[Path]:
        return [record.readlink() for record in self._records.glob("*")]


def remove_cluster(folder: ClusterFolder) -> None:
    """Its volumes go first, since only the state folder knows where they are."""
    volumes = Volumes(folder)
    for path in volumes.paths():
        volumes.remove(path.name)
    remove_tree(folder.root.resolve())
    if folder.root.is_symlink():  # The user has moved it elsewhere, and the next cluster belongs there too.
        folder.root.resolve().mkdir(mode=0o700)
