"""Whole-file reads and writes that are safe on a shared filesystem."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from hpk.base import records

T = TypeVar("T")
CLOSE_SECONDS = 10


def is_passing(error: Exception) -> bool:
    """Whether a network filesystem has failed in a way that says nothing of the file, and that a retry may mend."""
    return isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    """Readers see the old file or the new one, and a full disk leaves the old one. `durable` survives a crash too."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def rewrite(path: Path, text: str) -> None:
    """Change a file that is mounted in containers or held open there. It stays the same file, and is never empty."""
    data = text.encode()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(data.ljust(os.fstat(file.fileno()).st_size, b"\n"))
        file.truncate(len(data))


def write_record(path: Path, record: Any, *, durable: bool = False) -> None:
    write_atomically(path, records.dumps(record), durable=durable)


def fresh(path: Path) -> Path:
    """The same path, once this host no longer goes by an earlier lookup that failed.

    An NFS client remembers for up to a minute that a name does not exist, unless it notices that the folder has
    changed. Opening the folder makes it ask the server. Use this for each file that another host may have made.
    """
    if not os.path.lexists(path) and path != path.parent:
        with contextlib.suppress(OSError):
            os.close(os.open(fresh(path.parent), os.O_RDONLY | os.O_DIRECTORY))
    return path


def read_record(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file. Raises BadRecordError, which names the file, if it is damaged."""
    try:
        with contextlib.suppress(FileNotFoundError):  # For a file that is there, `fresh` would only cost a call.
            return records.loads(kind, path.read_bytes())
        return records.loads(kind, fresh(path).read_bytes())
    except FileNotFoundError:
        return None
    except records.BadRecordError as error:
        raise records.BadRecordError(f"{path} is damaged: {error}") from error


def read_tail(path: Path) -> str | None:
    """The end of a text file, or None if there is no such file."""
    with contextlib.suppress(FileNotFoundError), fresh(path).open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 16384, 0))
        return file.read().decode(errors="replace")
    return None


def remove_tree(path: Path) -> None:
    """Remove a folder that containers wrote to: read-only subfolders too, at any depth, and never through a link.

    What cannot be removed does not stop the rest from going. The first such error is raised at the end.
    """
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    errors: list[OSError] = []
    with _noting(errors, path, ""):
        _empty_tree(path, errors)
        path.rmdir()
    if any(isinstance(error, PermissionError) for error in errors) and os.getuid():
        _remove_as_owner(path)
    if errors and os.path.lexists(path):
        raise errors[0]


def remove_tree_when_closed(path: Path) -> None:
    """As `remove_tree`, for a folder in which a process that is ending may still have a file open.

    NFS renames such a file to .nfsXXXX, and removes it only when it is closed.
    """
    deadline = time.monotonic() + CLOSE_SECONDS
    while True:
        try:
            return remove_tree(path)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):
                raise
            if time.monotonic() > deadline:
                if held := next(path.rglob(".nfs*"), None):
                    raise OSError(errno.EBUSY, "a program still has a file open; end it", str(held)) from error
                raise
        time.sleep(0.1)


def _remove_as_owner(path: Path) -> None:
    """What the other users of a pod have made can be removed only where their ids are mapped. Without any, it stays."""
    import subprocess

    from hpk.base import subids

    argv = [*subids.command(), "rm", "-rf", "--one-file-system", "--", os.path.abspath(path)]
    subprocess.run(argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)


def _empty_tree(path: Path, errors: list[OSError]) -> None:
    """Neither recursion, paths nor a descriptor for each level would reach far enough, so it climbs back by `..`."""
    here = _enter(str(path), None)
    try:
        levels = [("", os.fstat(here), _unlink_files(here, path, errors))]
        while levels:
            name, _, subfolders = levels[-1]
            if subfolders:
                with _noting(errors, path, name := subfolders.pop()):
                    below = _enter(name, here)
                    os.close(here)
                    here = below
                    levels.append((name, os.fstat(here), _unlink_files(here, path, errors)))
                continue
            levels.pop()
            if levels:
                above = os.open("..", os.O_RDONLY | os.O_DIRECTORY, dir_fd=here)
                os.close(here)
                here = above
                if not os.path.samestat(os.fstat(here), levels[-1][1]):
                    raise OSError(errno.EBUSY, "a folder was moved while it was being removed", name)
                with _noting(errors, path, name):
                    os.rmdir(name, dir_fd=here)
    finally:
        os.close(here)


def _enter(name: str, parent: int | None) -> int:
    """Open a folder, with the rights to empty it. It is changed by descriptor, since its name may become a link."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if os.fstat(handle).st_mode & 0o700 != 0o700:
            with contextlib.suppress(OSError):  # It may be another user's, and yet open to us.
                os.chmod(f"/proc/self/fd/{handle}", 0o700)
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
    finally:
        os.close(handle)


def _unlink_files(folder: int, top: Path, errors: list[OSError]) -> list[str]:
    """Returns the names of the subfolders that are not empty."""
    subfolders = []
    with _noting(errors, top, ""):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                try:
                    os.rmdir(entry.name, dir_fd=folder)
                except OSError:
                    subfolders.append(entry.name)
            else:
                with _noting(errors, top, entry.name):
                    os.unlink(entry.name, dir_fd=folder)
    return subfolders


@contextlib.contextmanager
def _noting(errors: list[OSError], top: Path, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        if not errors:
            errors.append(OSError(error.errno, error.strerror, f"{name} in {top}" if name else str(top)))
