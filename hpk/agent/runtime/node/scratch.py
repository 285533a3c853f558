"""Scratch folders on a node, named as the batch script names them.

A folder is in use while a process holds its FIFO open. One whose job was killed outright is removed by a later pod.
"""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.state.files import remove_tree

if TYPE_CHECKING:
    import asyncio

FIFO = "signals"
_SETTLED_SECONDS = 600
_ORPHANED = 128 + signal.SIGKILL


def _prefix(label: str = "") -> str:
    # The node is named, since a FIFO knows nothing of readers on other nodes that may share the filesystem.
    return f"hpk-pod.{os.uname().nodename}.{label}"


def base_on_this_node(base: str) -> Path:
    """Use the folder that the job's first node chose, or /tmp if this node cannot write to it."""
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
                memory = (folder / "run").resolve()  # This is a link on a node without user namespaces.
                if memory.parent == Path("/dev/shm").resolve() and memory.name.startswith(_prefix()):
                    remove_tree(memory)
                remove_tree(folder)


def _is_abandoned(folder: Path) -> bool:
    try:
        os.close(os.open(folder / FIFO, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENXIO
    return False


def relay_signals(scratch: Path, loop: "asyncio.AbstractEventLoop") -> None:
    """Raise each signal that the batch script has had, or will have. Call this once the handlers are set.

    The script cannot signal the agent directly: it does not know the agent's pid, and PID 1 drops any signal that
    comes before its handler is set. So it writes their names to the FIFO, where they wait.
    """
    fifo = os.open(scratch / FIFO, os.O_RDONLY | os.O_NONBLOCK)

    def read() -> None:
        try:
            names = os.read(fifo, 1 << 16)
        except BlockingIOError:
            return
        if not names:
            # The script was killed, so Slurm counts the job as ended and no longer tracks these processes.
            os._exit(_ORPHANED)
        for name in names.decode().split():
            signal.raise_signal(signal.Signals[f"SIG{name}"])

    loop.add_reader(fifo, read)
    read()
