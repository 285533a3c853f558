"""The images in an OCI layout or a `docker save` archive, read where they lie."""

import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from pydantic import Field, RootModel

from hpk.base.frozen import frozen
from hpk.images import oci, unpack
from hpk.images.errors import PullError

_MAX_MEMBERS, _MAX_LINKS = 100_000, 8


@frozen
class Span:
    path: str
    offset: int
    size: int


@frozen
class Packed:
    names: tuple[str, ...]
    digest: str  # of its manifest, or of its configuration if it has none
    config: bytes
    layers: tuple[Span, ...]


class Files(Protocol):
    def locate(self, name: str) -> Span | None: ...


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
