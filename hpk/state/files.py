"""Whole-file reads and writes that are safe on a shared filesystem."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any, TypeVar

from hpk.base import records

T = TypeVar("T")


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


def write_record(path: Path, record: Any, *, durable: bool = False) -> None:
    write_atomically(path, records.dumps(record), durable=durable)


def read_record(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file. Raises BadRecordError, which names the file, if it is damaged."""
    try:
        return records.loads(kind, path.read_bytes())
    except FileNotFoundError:
        return None
    except records.BadRecordError as error:
        raise records.BadRecordError(f"{path} is damaged: {error}") from error


def remove_tree(path: Path) -> None:
    """Remove a folder that containers wrote to: read-only subfolders too, and never through a link."""
    import shutil  # It costs an agent 5 ms to import, and few agents get here.

    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(0o700)
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)
