"""Adds the images in a user's file to the store: a SIF file, an OCI layout or a `docker save` archive."""

import hashlib
import os
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

from pydantic import Field, RootModel

from hpk.base.frozen import frozen
from hpk.config.settings import ImageSettings
from hpk.images import describe, names, oci, sif, unpack
from hpk.images.builder import Builder
from hpk.images.catalog import Catalog, StoredImage
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.images.names import Reference

_UNNAMED = "it holds no image name; give one, as in `hpk image import FILE tool:1.0`"
_START = 512  # bytes that tell a tar archive from a SIF file
_MAX_MEMBERS, _MAX_LINKS = 100_000, 8


@frozen
class Span:
    path: str
    offset: int
    size: int


@frozen
class Packed:
    """One image of an archive, whose layers are read where they lie."""

    names: tuple[str, ...]
    digest: str  # of its manifest, or of its configuration if it has none
    config: bytes
    layers: tuple[Span, ...]


class Files(Protocol):
    def locate(self, name: str) -> Span | None: ...


class Importer:
    def __init__(
        self, catalog: Catalog, builder: Builder, settings: ImageSettings, unsquashfs: Path, *, owners: bool
    ) -> None:
        self._owners = owners
        self._catalog, self._builder, self._settings, self._unsquashfs = catalog, builder, settings, unsquashfs

    async def run(self, source: Path, name: Reference | None) -> list[StoredImage]:
        self._catalog.prepare()
        async with self._catalog.workshop(f"import-{os.urandom(8).hex()}", resumable=False) as workshop:
            try:
                if source.is_dir():
                    return await self._import_images(FolderFiles(source), name)
                path, digest = self._stage(source, workshop / "copy")
                if _is_sif(path):
                    return [self._import_sif(path, digest, name or _name_of_file(source))]
                return await self._import_images(TarFiles(path), name)
            except unpack.DAMAGE as error:
                raise PullError(f"it is damaged, or is not an image archive or a SIF file: {error}") from None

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

    def _import_sif(self, copy: Path, key: str, name: Reference) -> StoredImage:
        image_id = str(name.at(f"sha256:{key}"))
        image = describe.foreign(copy, image_id, self._settings.wanted_architecture, self._unsquashfs)
        if not self._builder.has(key):
            self._catalog.publish(copy, key)
        return self._catalog.record(name, replace(image, path=str(self._catalog.file(key))), imported=True)

    async def _import_images(self, files: Files, name: Reference | None) -> list[StoredImage]:
        images = images_in(files, self._settings.wanted_architecture)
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

    async def _build(self, image: Packed, config: oci.Config) -> Path:
        key, parts = self._builder.key(image.config), zip(image.layers, config.rootfs.diff_ids, strict=True)
        layers = [Layer(span.path, span.offset, span.size, diff_id) for span, diff_id in parts]
        async with self._catalog.workshop(key) as workshop:
            if not self._builder.has(key):
                await self._builder.build(image.config, layers, workshop, owners=self._owners)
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


class TarFiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._members: dict[str, tarfile.TarInfo] = {}
        size = path.stat().st_size
        with path.open("rb") as file:
            for count, member in enumerate(unpack.TarStream(file, size, skip=True)):
                if count == _MAX_MEMBERS:
                    raise PullError(f"it has more than {_MAX_MEMBERS:,} files, so it is no image archive")
                if member.offset_data + member.size > size:
                    raise EOFError("it is cut short")
                self._members[_tidy(member.name)] = member

    def locate(self, name: str) -> Span | None:
        """Docker stores a layer that occurs twice as a link."""
        for _ in range(_MAX_LINKS):
            member = self._members.get(_tidy(name))
            if member is None:
                break
            if member.isreg():
                return Span(str(self._path), member.offset_data, member.size)
            name = posixpath.join(posixpath.dirname(member.name) if member.issym() else "", member.linkname)
        return None


class FolderFiles:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def locate(self, name: str) -> Span | None:
        path = Path(os.path.realpath(self._root / _tidy(name)))
        return Span(str(path), 0, path.stat().st_size) if path.is_relative_to(self._root) and path.is_file() else None


class _Saved(oci.Document, frozen=True):
    config: str = Field(alias="Config")
    tags: tuple[str, ...] = Field((), alias="RepoTags")
    layers: tuple[str, ...] = Field((), alias="Layers")


def images_in(files: Files, architecture: str) -> list[Packed]:
    if files.locate("index.json"):
        return list(_oci_images(files, architecture))
    if files.locate("manifest.json"):
        return list(_docker_images(files))
    raise PullError("it is not an OCI archive, a Docker archive (from `docker save`, not `export`) or a SIF file")


def _docker_images(files: Files) -> Iterator[Packed]:
    for saved in oci.read(RootModel[tuple[_Saved, ...]], _read(files, "manifest.json"), "manifest.json").root:
        config = _read(files, saved.config)
        yield Packed(saved.tags, oci.digest_of(config), config, tuple(_need(files, name) for name in saved.layers))


def _oci_images(files: Files, architecture: str) -> Iterator[Packed]:
    by_name: dict[str, list[oci.Descriptor]] = {}  # one name may have an entry for each platform
    for entry in oci.read(oci.Manifest, _read(files, "index.json"), "index.json").manifests:
        group = _name(entry) or entry.annotations.get("org.opencontainers.image.ref.name", "")
        by_name.setdefault(group, []).append(entry)
    for entries in by_name.values():
        top = entry = oci.choose(oci.Manifest(manifests=tuple(entries)), architecture)
        for _ in range(oci.MAX_INDEX_DEPTH):
            manifest = oci.read(oci.Manifest, _blob(files, entry), "a manifest")
            if manifest.config:
                layers = tuple(_need(files, _blob_name(layer)) for layer in manifest.layers)
                yield Packed(tuple(filter(None, [_name(top)])), top.digest, _blob(files, manifest.config), layers)
                break
            entry = oci.choose(manifest, architecture)
        else:
            raise PullError("its indexes are nested too deeply")


def _name(entry: oci.Descriptor) -> str:
    """The standard annotation holds a whole name or a bare tag, depending on the tool that wrote it."""
    name = entry.annotations.get("org.opencontainers.image.ref.name", "")
    return entry.annotations.get("io.containerd.image.name") or (name if ":" in name or "/" in name else "")


def _blob_name(blob: oci.Descriptor) -> str:
    return "blobs/" + blob.digest.replace(":", "/")


def _blob(files: Files, blob: oci.Descriptor) -> bytes:
    return oci.verified(_read(files, _blob_name(blob)), blob.digest)


def _need(files: Files, name: str) -> Span:
    span = files.locate(name)
    if span is None:
        raise PullError(f"it lacks {name:.200}")
    return span


def _read(files: Files, name: str) -> bytes:
    span = _need(files, name)
    if span.size > oci.MAX_DOCUMENT:
        raise PullError(f"{name:.200} is larger than {oci.MAX_DOCUMENT >> 20} MiB")
    with open(span.path, "rb") as file:
        return os.pread(file.fileno(), span.size, span.offset)


def _tidy(name: str) -> str:
    return posixpath.normpath(f"/{name.replace(chr(0), '')}").lstrip("/")
