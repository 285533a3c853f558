"""Volumes of files that change all at once, laid out as the kubelet lays them out.

Each top-level name is a link through `..data`, which is itself a link to the current version's folder. Programs
that reload their settings watch for `..data` being renamed.
"""

import binascii
import os
import time
from collections.abc import Sequence
from pathlib import Path

from hpk.model.plan import File
from hpk.state.files import remove_tree

_DATA = "..data"


def project(volume: Path, files: Sequence[File]) -> None:
    version = time.strftime("..%Y_%m_%d_%H_%M_%S.", time.gmtime()) + str(int.from_bytes(os.urandom(4)))
    data, draft = volume / _DATA, volume / "..data_tmp"
    try:
        _write(volume / version, files)
    except OSError:
        remove_tree(volume / version)
        raise
    previous = os.readlink(data) if data.is_symlink() else None
    draft.unlink(missing_ok=True)
    draft.symlink_to(version)
    draft.replace(data)
    names = {Path(file.path).parts[0] for file in files}
    for name in names:
        if not os.path.lexists(volume / name):
            (volume / name).symlink_to(f"{_DATA}/{name}")
    if previous:
        for name in set(os.listdir(volume / previous)) - names:
            if (volume / name).is_symlink():
                (volume / name).unlink()
        remove_tree(volume / previous)


def _write(folder: Path, files: Sequence[File]) -> None:
    for parent in sorted({Path()} | {parent for file in files for parent in Path(file.path).parents}):
        (folder / parent).mkdir()
        (folder / parent).chmod(0o755)
    for file in files:
        path = folder / file.path
        path.unlink(missing_ok=True)  # a later source of a projected volume wins
        path.write_bytes(binascii.a2b_base64(file.data))
        path.chmod(file.mode)
