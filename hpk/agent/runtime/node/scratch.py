"""Scratch folders on a node, named as the batch script names them.

A folder is in use while a process holds its FIFO open. One whose job was killed outright is removed by a later pod.
A site's cleaner may also remove one that is in use, which a `ScratchWatch` notices.
"""

import contextlib
import errno
import fcntl
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.base.shortage import start_thread_soon
from hpk.base.user_namespaces import has_many
from hpk.state.files import remove_tree

if TYPE_CHECKING:
    import asyncio

FIFO = "signals"
WATCH_SECONDS = 5
_MARK = "in-use"
_GROWING = ("", "images", "volumes", "run/volumes")  # hpk never removes an entry of these folders
_SETTLED_SECONDS = 600
_ORPHANED = 128 + signal.SIGKILL
_RELEASED: set[Path] = set()  # the folders that this process has removed itself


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
        if (found := folder.stat()).st_gid != os.getegid() or found.st_mode & stat.S_ISGID:
            # A project's group is not mapped in a user namespace, and an overlay cannot use files of that group.
            with contextlib.suppress(OSError):
                os.chown(folder, -1, os.getegid())
                folder.chmod(0o700)
        os.mkfifo(folder / FIFO, 0o600)
        with open(folder / FIFO, "r+b", buffering=0):
            yield folder
    finally:
        _RELEASED.add(folder)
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
    except FileNotFoundError:  # A pod with one user has swept it, and had to leave the files of other users.
        return has_many() and time.time() - folder.lstat().st_mtime > _SETTLED_SECONDS
    except OSError as error:
        return error.errno == errno.ENXIO
    return False


class ScratchWatch:
    """Notices that a scratch folder, or a part of it, has been removed."""

    def __init__(self, folder: Path) -> None:
        self.problem = (
            f"Files were removed from {folder} on node {os.uname().nodename} while the pod was using them. "
            "If a cleaner did that, set runtime.scratch to a folder that it leaves alone."
        )
        self._folder = folder
        self._seen = {("", FIFO)}

    def mark(self) -> None:
        """Leave plain files for a cleaner that takes only those. Call this once `run`, if there is one, is mounted."""
        # systemd-tmpfiles passes over a folder that is locked. The descriptor stays open for that.
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
        for part in ("", "run"):
            with contextlib.suppress(OSError):
                (self._folder / part / _MARK).touch(0o600)
                self._seen.add((part, _MARK))

    def purged(self) -> bool:
        """A folder that cannot be read just now is no evidence."""
        found: set[tuple[str, str]] = set()
        for part in (*_GROWING, "run"):
            try:
                found.update((part, name) for name in os.listdir(f"{self._folder}/{part}"))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                return False
        self._seen |= {entry for entry in found if entry[0] in _GROWING and not entry[1].startswith(".")}
        return not self._seen <= found


def end_when_purged(folder: Path, end: Callable[[], object]) -> None:
    """Watch on a thread, for a process that has no event loop, such as a rank."""
    watch = ScratchWatch(folder)
    watch.mark()

    def wait() -> None:
        while not watch.purged():
            time.sleep(WATCH_SECONDS)
        if folder not in _RELEASED:
            print(f"hpk: {watch.problem}", file=sys.stderr, flush=True)
            end()

    start_thread_soon(wait)


class BatchScript:
    """The agent's end of the FIFO that the batch script holds open. Both directions outlast a purge of its folder.

    The script cannot signal the agent directly: it does not know the agent's pid, and PID 1 drops any signal that
    comes before its handler is set. So it writes their names to the FIFO, where they wait.
    """

    def __init__(self, scratch: Path) -> None:
        self._fifo: int | None = None
        with contextlib.suppress(FileNotFoundError):  # The pod's ScratchWatch reports this.
            self._descriptors = os.open("/proc/self/fd", os.O_PATH)  # A purge takes the parent's /proc along.
            self._fifo = os.open(scratch / FIFO, os.O_RDONLY | os.O_NONBLOCK)

    def relay_signals(self, loop: "asyncio.AbstractEventLoop", handle: Callable[[signal.Signals], object]) -> None:
        """Pass on each signal that the script has had, or will have."""

        def read(fifo: int) -> None:
            try:
                names = os.read(fifo, 1 << 16)
            except BlockingIOError:
                return
            if not names:
                # The script was killed, so Slurm counts the job as ended and no longer tracks these processes.
                os._exit(_ORPHANED)
            for name in names.decode().split():
                handle(signal.Signals[f"SIG{name}"])

        if self._fifo is not None:
            loop.add_reader(self._fifo, read, self._fifo)
            read(self._fifo)

    def leave_result(self, status: int) -> bool:
        """Tell the script what to exit with, as the agent's last act. An older script does not listen.

        The agent's own status cannot carry this: the script stores it for the kubelet, to which 0 means that a last
        report is on its way.
        """
        if self._fifo is None:
            return False
        try:
            # An end for writing is opened only now, since it would have hidden the script's death.
            writing = os.open(str(self._fifo), os.O_WRONLY | os.O_NONBLOCK, dir_fd=self._descriptors)
            os.write(writing, b"result %d\n" % status)
        except OSError:
            return False
        return True
