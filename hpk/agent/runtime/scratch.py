"""Scratch folders on a node, named as the batch script names them.

A folder is in use while a process holds its FIFO open. One whose job was killed outright is removed by a later pod.
"""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

from hpk.state.files import remove_tree

FIFO = "signals"
_SETTLED_SECONDS = 600


def _prefix(label: str = "") -> str:
    # With the node's name, since a FIFO knows nothing of readers on other nodes that may share the filesystem.
    return f"hpk-pod.{os.uname().nodename}.{label}"


def base_on_this_node(base: str) -> Path:
    """The first node's choice, which another node may lack."""
    with contextlib.suppress(OSError):
        os.makedirs(base, exist_ok=True)
    return Path(base if os.access(base, os.W_OK) else "/tmp")


@contextlib.contextmanager
def scratch_folder(base: Path, label: str) -> Iterator[Path]:
    folder = base / _prefix(f"{label}.{os.urandom(6).hex()}")
    folder.mkdir(0o700)
    try:
        os.mkfifo(folder / FIFO)
        with open(folder / FIFO, "r+b", buffering=0):
            yield folder
    finally:
        with contextlib.suppress(OSError):
            remove_tree(folder)


def sweep(base: Path, label: str = "") -> None:
    """Remove this user's abandoned folders: all that are old enough, or those with a label."""
    for folder in base.glob(_prefix(label) + "*"):
        with contextlib.suppress(OSError):
            found = folder.lstat()
            settled = label or time.time() - found.st_mtime > _SETTLED_SECONDS
            if found.st_uid == os.getuid() and settled and not folder.is_symlink() and _is_abandoned(folder):
                memory = (folder / "run").resolve()  # a link, on a node without user namespaces
                if memory.parent == Path("/dev/shm").resolve() and memory.name.startswith(_prefix()):
                    remove_tree(memory)
                remove_tree(folder)


def _is_abandoned(folder: Path) -> bool:
    try:
        os.close(os.open(folder / FIFO, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENXIO
    return False
