"""Whether etcd may be started on its files. Nothing here writes."""

import contextlib
import os
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.etcd import store
from hpk.etcd.bolt import DamagedError
from hpk.state.layout import ClusterFolder


def require_intact(folder: ClusterFolder, *, running: bool = False) -> int | None:
    """Raise HpkError if a cluster that has run has lost its objects. Returns their revision, if it has read them.

    `running` says that etcd may be writing.
    """
    if not _has_run(folder) or (running and store.is_present(folder.etcd)):
        return None
    copy = folder.etcd.with_suffix(".new")  # A start that died between two renames has left the files there.
    data = copy if copy.exists() and not folder.etcd.exists() else folder.etcd
    before = _modified(data)
    try:
        return store.verify(data)
    except DamagedError as error:
        if _modified(data) == before:  # Otherwise another `hpk up` has started etcd meanwhile.
            raise HpkError(_advice(folder, str(error))) from error
        return None


def _advice(folder: ClusterFolder, damage: str) -> str:
    problem = f"etcd's files in {folder.etcd} are damaged: {damage}. Jobs, logs and volumes are untouched."
    if _names(folder.backups, ".backup"):
        return f"{problem} `hpk restore` brings back the newest backup."
    return (
        f"{problem} There is no backup in {folder.backups}. Run `hpk restore FILE` with a file from `hpk backup`, "
        "or `hpk restore --empty` to go on without the objects. If your site has a copy of etcd's folder, put that "
        "back, and run `hpk backup` and then `hpk restore`."
    )


def _has_run(folder: ClusterFolder) -> bool:
    """All of these appear only once the API server has answered, so a first start that failed leaves none."""
    directory = [name for name in _names(folder.network) if not name.endswith(".json")]
    return bool(directory or _names(folder.backups, ".backup") or _names(folder.pods) or _names(folder.provisioned))


def _names(folder: Path, ending: str = "") -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [name for name in os.listdir(folder) if name.endswith(ending) and not name.startswith(".")]
    return []


def _modified(data: Path) -> int:
    with contextlib.suppress(OSError):
        return (data / store.DATABASE).stat().st_mtime_ns
    return 0
