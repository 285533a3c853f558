"""The store's folder, which several processes and hosts share.

    format            the layout's version
    files/KEY.sif     an image; KEY comes from its content, and the file never changes
    names/HASH.json   a StoredImage: what one name stands for
    used/KEY          touched when the image is used
    work/KEY/         downloads and drafts

Files appear whole, by a link or a rename, so readers need no lock. Locks only spare double work.
Every method but `workshop` blocks, and is safe to call on any thread.
"""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.base.threads import in_thread
from hpk.images import space
from hpk.images.errors import PullError
from hpk.images.names import Reference
from hpk.model.plan import Image
from hpk.state.files import read_record, write_atomically, write_record

FORMAT = "1"
_ABANDONED_AFTER = 86400  # seconds without a change to a work folder


@frozen
class StoredImage:
    name: str
    image: Image  # on disk its path is a bare file name, so that the folder can move
    size: int
    imported: bool


class Catalog:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def prepare(self) -> None:
        self._check_format()
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("files", "names", "used", "work"):
            (self._root / name).mkdir(exist_ok=True)
        if not (self._root / "format").exists():
            write_atomically(self._root / "format", f"{FORMAT}\n".encode(), mode=0o644, durable=True)

    def file(self, key: str) -> Path:
        return self._root / "files" / f"{key}.sif"

    def owners_key(self, path: str) -> str:
        """Names the form of a file that has owners. No entry leads to it, so `collect` deletes it once it is unused."""
        return f"{Path(path).stem}-with-owners"

    def find(self, reference: Reference) -> StoredImage | None:
        self._check_format()
        entry = self._read(self._entry_path(str(reference)))
        if entry is None and reference.pinned:
            return next((entry for entry in self.entries() if entry.image.id == str(reference)), None)
        return entry

    def lost_import(self, reference: Reference) -> bool:
        """Whether an image was imported under this name, and its file has gone since."""
        with contextlib.suppress(BadRecordError):
            entry = read_record(self._entry_path(str(reference)), StoredImage)
            return entry is not None and entry.imported and not self.find(reference)
        return False

    def entries(self) -> list[StoredImage]:
        self._check_format()
        return sorted(filter(None, map(self._read, self._root.glob("names/*.json"))), key=lambda entry: entry.name)

    def changed_at(self) -> float:
        """When a name was last added, changed or removed."""
        return _modified(self._root / "names")

    def record(self, name: Reference, image: Image, *, imported: bool) -> StoredImage:
        path = Path(image.path)
        self.mark_used(image.path)
        entry = StoredImage(str(name), image, path.stat().st_size, imported)
        write_record(self._entry_path(entry.name), replace(entry, image=replace(image, path=path.name)), durable=True)
        return entry

    def publish(self, draft: Path, key: str) -> None:
        """Never replaces a file, since pods on other hosts would lose the one that they have open."""
        try:
            os.link(draft, self.file(key))
        except FileExistsError:
            pass
        except OSError:  # a filesystem without hard links between folders
            if not self.file(key).exists():
                draft.rename(self.file(key))

    def mark_used(self, path: str) -> None:
        with contextlib.suppress(OSError):  # a full or read-only folder still serves what it has
            (self._root / "used" / Path(path).stem).touch()

    def last_used(self, path: str) -> float:
        return max(_modified(self._root / "used" / Path(path).stem), _modified(Path(path)))

    def forget(self, entry: StoredImage) -> None:
        self._entry_path(entry.name).unlink(missing_ok=True)

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)
        (self._root / "used" / Path(path).stem).unlink(missing_ok=True)

    def collect(self, in_use: Collection[str], keep_unused: float) -> None:
        busy, entries, now = {Path(path).name for path in in_use}, self.entries(), time.time()
        for file in self._root.glob("files/*.sif"):
            own = [entry for entry in entries if entry.image.path == str(file)]
            if file.name in busy:
                self.mark_used(str(file))
            elif not any(entry.imported for entry in own) and self.last_used(str(file)) < now - keep_unused:
                for entry in own:
                    self.forget(entry)
                self.delete(str(file))
        for folder in self._root.glob("work/*"):
            if max(map(_modified, (folder, *folder.glob("*")))) < now - _ABANDONED_AFTER:
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.asynccontextmanager
    async def workshop(self, key: str, *, resumable: bool = True) -> AsyncIterator[Path]:
        """A locked folder. It is removed on success; after a failure the next attempt finds what was downloaded.

        Files with a suffix are drafts, and those of a process that was killed are discarded.
        """
        folder = self._root / "work" / key
        while (lock := await in_thread(_lock, folder)) is None:
            await asyncio.sleep(0.2)
        keep = False
        try:
            await in_thread(_discard_drafts, folder)
            yield folder
        except BaseException as error:
            keep = resumable and not space.is_full(error)  # On a full disk, running pods need the room.
            raise
        finally:
            if keep:
                await in_thread(os.close, lock)
            else:
                await in_thread(_unlock_and_remove, folder, lock)

    def _entry_path(self, name: str) -> Path:
        return self._root / "names" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _read(self, path: Path) -> StoredImage | None:
        """A damaged entry, or one whose file is gone or cut short, counts as missing: the next pull mends it."""
        with contextlib.suppress(BadRecordError, FileNotFoundError):
            if entry := read_record(path, StoredImage):
                file = self.file(Path(entry.image.path).stem)
                if file.stat().st_size == entry.size:
                    return replace(entry, image=replace(entry.image, path=str(file)))
        return None

    def _check_format(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            found = (self._root / "format").read_text(errors="replace").strip()
            if found not in (FORMAT, ""):
                raise PullError(f"{self._root} has format {found:.20}, and this hpk reads {FORMAT}: upgrade hpk")


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def _discard_drafts(folder: Path) -> None:
    for draft in folder.glob("*.*"):
        draft.unlink(missing_ok=True)


def _unlock_and_remove(folder: Path, lock: int) -> None:
    """NFS cannot remove the lock file while it is open, so the folder first gets a name that nobody else uses."""
    try:
        folder = folder.rename(folder.with_name(f"done-{os.urandom(8).hex()}"))
    except OSError:  # A full disk may have no room for the name.
        shutil.rmtree(folder, ignore_errors=True)
        return
    finally:
        os.close(lock)
    shutil.rmtree(folder, ignore_errors=True)


def _lock(folder: Path) -> int | None:
    """The descriptor that holds the folder's lock, or None if another has it."""
    folder.mkdir(exist_ok=True)
    try:
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:  # its last holder has just removed the folder
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), (folder / "lock").stat()):
            return lock
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
            return lock  # there are no locks here, as on Lustre without `flock`
    os.close(lock)
    return None
