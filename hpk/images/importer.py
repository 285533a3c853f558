"""From a file of the user's to entries in the store."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import IO

from hpk.config.images import ImageSettings
from hpk.images import archive, describe, names, oci, sif, unpack
from hpk.images.builder import Builder
from hpk.images.catalog import Catalog, Entry
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.images.names import Reference

_UNNAMED = "it holds no image name; give one, as in `hpk image import FILE tool:1.0`"
_START = 512


class Importer:
    def __init__(self, catalog: Catalog, builder: Builder, settings: ImageSettings, unsquashfs: Path) -> None:
        self._catalog, self._builder, self._settings, self._unsquashfs = catalog, builder, settings, unsquashfs

    async def run(self, source: Path, name: Reference | None) -> list[Entry]:
        self._catalog.prepare()
        async with self._catalog.workshop(f"import-{os.urandom(8).hex()}") as workshop:
            try:
                if source.is_dir():
                    return await self._import_images(archive.FolderFiles(source), name)
                path, digest = self._stage(source, workshop / "copy")
                if _is_sif(path):
                    return [self._import_sif(path, digest, name or _name_of_file(source))]
                return await self._import_images(archive.TarFiles(path), name)
            except unpack.DAMAGE as error:
                raise PullError(f"it is damaged, or is not an image archive or a SIF file: {error}") from None
            finally:
                shutil.rmtree(workshop, ignore_errors=True)

    def _stage(self, source: Path, copy: Path) -> tuple[Path, str]:
        """A plain archive is read in place. The rest is copied into the store, where a job can see it too."""
        with source.open("rb") as file:
            content = unpack.decompressed(file)
            if content is file and source.is_file() and not _is_sif(source) and not self._settings.convert_as_job:
                return source.resolve(), ""
            return copy, self._copy(content, copy)

    def _copy(self, content: IO[bytes], copy: Path) -> str:
        data, digest = content.read(_START), hashlib.sha256()
        if not sif.is_sif(data) and data[257:262] != b"ustar":
            raise EOFError("it starts with neither a tar header nor a SIF header")
        with copy.open("wb") as file:
            while data:
                digest.update(data)
                if file.tell() + len(data) > self._settings.max_size:
                    raise unpack.too_large()
                file.write(data)
                data = content.read(unpack.CHUNK)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()

    def _import_sif(self, copy: Path, key: str, name: Reference) -> Entry:
        image_id = str(name.at(f"sha256:{key}"))
        image = describe.foreign(copy, image_id, self._settings.wanted_architecture, self._unsquashfs)
        if not self._builder.has(key):
            self._catalog.publish(copy, key)
        return self._catalog.record(name, replace(image, path=str(self._catalog.file(key))), imported=True)

    async def _import_images(self, files: archive.Files, name: Reference | None) -> list[Entry]:
        images = archive.images_in(files, self._settings.wanted_architecture)
        if not images:
            raise PullError("it holds no image")
        if name and len({image.config for image in images}) > 1:
            raise PullError(f"it holds {len(images)} images, so one name cannot serve; leave the name out")
        named = [(image, [name] if name else [names.parse(text) for text in image.names]) for image in images]
        if not all(references for _, references in named):
            raise PullError(_UNNAMED)
        entries = {}
        for image, references in named:
            config = oci.read_config(image.config, len(image.layers), self._settings.wanted_architecture)
            file = await self._build(image, config)
            for reference in references:
                stored = describe.converted(file, str(reference.at(image.digest)), config)
                entries[reference] = self._catalog.record(reference, stored, imported=True)
        return list(entries.values())

    async def _build(self, image: archive.Packed, config: oci.Config) -> Path:
        key, parts = self._builder.key(image.config), zip(image.layers, config.rootfs.diff_ids, strict=True)
        layers = [Layer(span.path, span.offset, span.size, diff_id) for span, diff_id in parts]
        async with self._catalog.workshop(key) as workshop:
            if not self._builder.has(key):
                await self._builder.build(image.config, layers, workshop)
        return self._catalog.file(key)


def _is_sif(path: Path) -> bool:
    with path.open("rb") as file:
        return sif.is_sif(file.read(_START))


def _name_of_file(source: Path) -> Reference:
    """`apptainer pull` saves tool:1.0 as tool_1.0.sif."""
    stem, suffix, _ = source.name.partition(".sif")
    repository, _, tag = stem.rpartition("_")
    if not suffix:
        raise PullError(_UNNAMED)
    try:
        versioned = repository and (tag == "latest" or tag.removeprefix("v")[:1].isdigit())
        return names.parse(f"{repository.lower()}:{tag}" if versioned else stem.lower())
    except PullError:
        raise PullError(_UNNAMED) from None
