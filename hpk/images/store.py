"""The image store as the kubelet and the command line use it.

The store lies on a shared filesystem, which may stall. So `pull` and `collect` touch it only from threads, and the
kubelet calls `find` on one. `import_file` and `remove` block, since only commands use them.
"""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.base.units import format_size
from hpk.config.settings import Settings
from hpk.images import credentials, describe, names, owners
from hpk.images.builder import Builder
from hpk.images.catalog import Catalog, StoredImage
from hpk.images.errors import InvalidNameError, PullError
from hpk.images.importer import Importer
from hpk.model.plan import Image, is_host_image
from hpk.tools.paths import Tools

if TYPE_CHECKING:
    from hpk.images.pull import Puller


@frozen
class Progress:
    done: int  # bytes downloaded
    total: int

    def __str__(self) -> str:
        if self.done >= self.total:
            return f"downloaded {format_size(self.total)}, converting"
        return f"{format_size(self.done)} of {format_size(self.total)} ({100 * self.done // self.total}%)"


class ImageStore:
    def __init__(self, root: Path, tools: Path, settings: Settings) -> None:
        self.catalog = Catalog(root)
        self._settings = settings.images
        self._unsquashfs = Tools(tools).program("unsquashfs")
        self._builder = Builder(self.catalog, Tools(tools).program("sqfstar"), settings)
        self._pulls: dict[tuple[names.Reference, tuple[credentials.Login, ...]], asyncio.Task[Image]] = {}
        self._progress: dict[names.Reference, Progress] = {}
        self._puller: Puller | None = None
        self._files: dict[Path, tuple[tuple[int, ...], Image]] = {}  # SIF files that pods name by path

    def find(self, name: str) -> Image | None:
        """The stored image, without asking a registry. A damaged one gives None, so that `pull` mends it."""
        path = names.sif_path(name)
        reference = None if path else names.parse(name)
        with contextlib.suppress(PullError, OSError):
            if path:
                return self._file(path)
            entry = self.catalog.find(reference) if reference else None
            if entry and entry.image.architecture in (self._settings.wanted_architecture, ""):
                self.catalog.mark_used(entry.image.path)
                return describe.with_volumes(entry.image)
        return None

    def advice(self, name: str) -> str:
        """A sentence to follow the reason why an image cannot be had, if there is more to say. Blocks."""
        with contextlib.suppress(PullError, InvalidNameError, OSError):
            if not names.sif_path(name) and self.catalog.lost_import(names.parse(name)):
                return ". The image was imported, and its file is gone; import it again with `hpk image import`"
        return ""

    async def pull(self, name: str, pull_secrets: Sequence[Json] = ()) -> Image:
        """Asks the registry what the name stands for now. Calls with the same name and logins share one pull."""
        with _explained(f"cannot pull {name}"):
            if is_host_image(name):
                raise PullError("it stands for the compute node itself, and only a pod can use it")
            if path := names.sif_path(name):
                return await in_thread(self._file, path)
            request = names.parse(name), credentials.from_secrets(pull_secrets)
            if request not in self._pulls:
                self._pulls[request] = task = asyncio.create_task(self._pull(*request))
                # Fetching the exception keeps asyncio quiet when every caller has left.
                task.add_done_callback(lambda task: self._pulls.pop(request).cancelled() or task.exception())
            return await asyncio.shield(self._pulls[request])

    async def with_owners(self, image: Image) -> Image:
        """The form for a pod with many users. An image whose owners are not known comes back as it is."""
        source, key = Path(image.path), self.catalog.owners_key(image.path)
        with _explained(f"cannot store {image.id} with its owners"):
            table = await in_thread(owners.true_table, source) if source == self.catalog.file(source.stem) else None
            if not (table and any(table)):
                return replace(image, owners=bool(table))
            async with self.catalog.workshop(key) as workshop:
                if not await in_thread(self._builder.has, key):
                    await in_thread(owners.copy_with, table, source, workshop / "draft.sif")
                    await in_thread(self.catalog.publish, workshop / "draft.sif", key)
        return replace(image, path=str(self.catalog.file(key)), owners=True)

    def progress(self, name: str) -> Progress | None:
        """How far the running pull of `name` is, once it has begun to download."""
        with contextlib.suppress(InvalidNameError):
            return self._progress.get(names.parse(name))
        return None

    async def import_file(self, source: Path, name: str | None = None, *, owners: bool = True) -> list[StoredImage]:
        """Without `owners`, those that the file gives count as unknown."""
        importer = Importer(self.catalog, self._builder, self._settings, self._unsquashfs, owners=owners)
        with _explained(f"cannot import {source}"):
            return await importer.run(source, names.parse(name) if name else None)

    async def add_built(self, product: Path, references: Sequence[names.Reference]) -> list[StoredImage]:
        """A build has one user, so the owners in its product say nothing."""
        (entry,) = await self.import_file(product, str(references[0]), owners=False)
        digest = entry.image.id.partition("@")[2]
        images = {name: replace(entry.image, id=str(name.at(digest))) for name in references}
        return [self.catalog.record(name, image, imported=True) for name, image in images.items()]

    def remove(self, name: str, in_use: Collection[str]) -> StoredImage:
        """The file is deleted too. If another name or a pod has it, it is left for `collect`."""
        entry = self.catalog.find(names.parse(name))
        if entry is None:
            raise PullError(f"there is no image {name}; `hpk image list` shows what there is")
        self.catalog.forget(entry)
        needed = {*in_use, *(other.image.path for other in self.catalog.entries())}
        if entry.image.path not in needed:
            forms = {entry.image.path, str(self.catalog.file(self.catalog.owners_key(entry.image.path)))}
            for path in forms - needed:
                self.catalog.delete(path)
        return entry

    async def collect(self, in_use: set[str]) -> None:
        """Deletes what has gone unused, and marks `in_use` for the other clusters that share the store."""
        await in_thread(self.catalog.collect, in_use, self._settings.keep_unused)

    async def _pull(self, reference: names.Reference, logins: Sequence[credentials.Login]) -> Image:
        def progress(done: int, total: int) -> None:
            self._progress[reference] = Progress(done, total)

        if not self._puller:
            puller = await in_thread(self._new_puller)
            self._puller = self._puller or puller  # Another pull may have made one meanwhile.
        try:
            return await self._puller.pull(reference, logins, progress)
        except PullError as error:
            if (entry := await in_thread(self.catalog.find, reference)) and entry.imported:
                raise PullError(f"{error}. To use the imported image, set imagePullPolicy: IfNotPresent") from None
            if advice := await in_thread(self.advice, str(reference)):
                raise PullError(f"{error}{advice}") from None
            raise
        finally:
            self._progress.pop(reference, None)

    def _new_puller(self) -> "Puller":
        from hpk.images.pull import Puller  # aiohttp is slow to import, and only pulls need it

        return Puller(self.catalog, self._builder, self._settings)

    def _file(self, path: Path) -> Image:
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
        known = self._files.get(path)
        if not known or known[0] != version:
            image = describe.foreign(path.resolve(), str(path), self._settings.wanted_architecture, self._unsquashfs)
            known = self._files[path] = version, image
        return known[1]


@contextlib.contextmanager
def _explained(attempt: str) -> Iterator[None]:
    try:
        yield
    except InvalidNameError:
        raise
    except (PullError, OSError) as error:
        raise PullError(f"{attempt}: {error}") from None
