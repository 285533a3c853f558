"""Turns a stored image back into an OCI image, of one layer. Everything here blocks.

unsquashfs can print a whole filesystem as a "pseudo file": a line for each entry, and then the files' content. That is
rewritten as a tar stream, so no file of the image is created on the host, and owners and modes stay as they are.
"""

import contextlib
import copy
import gzip
import hashlib
import json
import re
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from hpk.base.frozen import frozen
from hpk.base.machine import this_architecture
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.images import oci, sif
from hpk.images.errors import PullError
from hpk.images.names import Reference
from hpk.model.plan import Image

_TYPE = "application/vnd.oci.image"
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_NAME = rb"(?:\\.|[^\s\\])+"
_ENTRY = re.compile(rb"(%b) (?:L (%b)|([DRSICB]) (\d+) ([0-7]+) (\d+) (\d+) ?(.*))\n" % (_NAME, _NAME), re.DOTALL)
_UNFINISHED = re.compile(rb"(?:%b L )?(?:%b)?\\\n" % (_NAME, _NAME), re.DOTALL)  # a name with a line break in it
_DATA = b"# START OF DATA - DO NOT MODIFY\n"
_KINDS = {b"D": tarfile.DIRTYPE, b"R": tarfile.REGTYPE, b"S": tarfile.SYMTYPE, b"I": tarfile.FIFOTYPE}


@frozen
class Layout:
    """An OCI folder with one image."""

    folder: Path
    manifest: oci.Descriptor
    config: oci.Descriptor
    layer: oci.Descriptor

    def path(self, blob: oci.Descriptor) -> Path:
        return self.folder / _blob_name(blob)


def write_layout(image: Image, folder: Path, unsquashfs: Path, *, compress: bool) -> Layout:
    """The same image always gives the same bytes."""
    (folder / "blobs/sha256").mkdir(parents=True)
    draft = folder / "draft"

    def add(document: Json | None = None) -> oci.Descriptor:
        if document:
            draft.write_text(json.dumps(document))
        with draft.open("rb") as file:
            blob = oci.Descriptor(digest=f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", size=file.tell())
        draft.rename(folder / _blob_name(blob))
        return blob

    with draft.open("wb") as file, gzip.GzipFile("", "wb", 3, file, 0) if compress else file as out:
        hashed = _Hashing(cast(IO[bytes], out))
        _write_tar(image, unsquashfs, cast(IO[bytes], hashed))
    layer = add()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashed.hash.hexdigest()}"]}
    platform = {"os": "linux", "architecture": image.architecture or this_architecture()}
    created = {"created": timestamp(Path(image.path).stat().st_mtime)}
    config = add(platform | created | {"config": _run_config(image), "rootfs": rootfs, "history": [created]})
    layers = [_described(layer, "layer.v1.tar+gzip" if compress else "layer.v1.tar")]
    parts = {"config": _described(config, "config.v1+json"), "layers": layers}
    layout = Layout(folder, add({"schemaVersion": 2, "mediaType": oci.MANIFEST} | parts), config, layer)
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    _write_index(layout, {})
    return layout


def write_archive(layout: Layout, name: Reference | None, out: IO[bytes]) -> None:
    """The archive has Docker's manifest too, as those of `docker save` do, so that every tool can load it."""
    tags = [str(name)] if name and not name.pinned else []
    _write_index(layout, dict.fromkeys(_NAME_ANNOTATIONS, tags[0]) if tags else {})
    saved = {"Config": _blob_name(layout.config), "RepoTags": tags, "Layers": [_blob_name(layout.layer)]}
    (layout.folder / "manifest.json").write_text(json.dumps([saved]))
    with tarfile.open(fileobj=out, mode="w|", bufsize=2**16) as archive:
        for path in sorted(layout.folder.iterdir()):
            archive.add(path, path.name)


def _write_index(layout: Layout, annotations: dict[str, str]) -> None:
    entry = _described(layout.manifest, "manifest.v1+json") | {"annotations": annotations}
    (layout.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))


def _described(blob: oci.Descriptor, kind: str) -> Json:
    return {"mediaType": f"{_TYPE}.{kind}", "digest": blob.digest, "size": blob.size}


def _blob_name(blob: oci.Descriptor) -> str:
    return "blobs/" + blob.digest.replace(":", "/")


def _run_config(image: Image) -> Json:
    """The file has what hpk does not use, such as labels. The record has what a definition file's scripts add."""
    stored = json.loads(sif.read(Path(image.path)).config or b"{}")
    used = {field.alias: getattr(image, name) for name, field in oci.RunConfig.model_fields.items()}
    return {key: value for key, value in (stored | used).items() if value}


class _Hashing:
    def __init__(self, out: IO[bytes]) -> None:
        self._out, self.hash = out, hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._out.write(data)


def _write_tar(image: Image, unsquashfs: Path, out: IO[bytes]) -> None:
    options = "-offset", str(image.offset), "-no-xattrs", "-processors", "2", "-mem", "64M", "-pf", "-"
    with subprocess.Popen([unsquashfs, *options, image.path], stdout=subprocess.PIPE, env={}) as reader:
        assert reader.stdout
        try:
            with tarfile.open(fileobj=out, mode="w|", bufsize=2**16, encoding="utf-8") as archive:
                for entry in list(_entries(reader.stdout)):
                    archive.addfile(entry, reader.stdout if entry.isreg() else None)
            reader.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                reader.kill()
    if reader.returncode:
        raise PullError(f"unsquashfs could not read {image.path}")


def _entries(source: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Reads up to the content, which follows in the same order. Devices and sockets are left out."""
    entry = None
    seen: dict[str, tarfile.TarInfo] = {}
    while (line := source.readline()) not in (_DATA, b""):
        while _UNFINISHED.fullmatch(line) and (rest := source.readline()):
            line += rest
        if found := _ENTRY.fullmatch(line):
            name, link, *fields = found.groups(b"")
            if entry := _hard_link(name, seen.get(_path(link))) if link else _entry(name, *fields):
                seen[entry.name] = entry
                yield entry
        elif (
            entry and entry.issym() and line != b"#\n"
        ):  # A link's target is not escaped, so it may take several lines.
            entry.linkname += "\n" + _text(line[:-1])
    source.readline()


def _hard_link(name: bytes, target: tarfile.TarInfo | None) -> tarfile.TarInfo | None:
    """It repeats its target's mode and owner, since container tools apply the link's to the file."""
    if entry := copy.copy(target):
        entry.name, entry.linkname, entry.type, entry.size = _path(name), entry.name, tarfile.LNKTYPE, 0
    return entry


def _entry(
    name: bytes, kind: bytes, mtime: bytes, mode: bytes, uid: bytes, gid: bytes, rest: bytes
) -> tarfile.TarInfo | None:
    entry = tarfile.TarInfo(_path(name))
    if kind not in _KINDS or (kind == b"I" and rest != b"f"):
        return None
    entry.type, entry.mtime, entry.mode, entry.uid, entry.gid = (
        _KINDS[kind],
        int(mtime),
        int(mode, 8),
        int(uid),
        int(gid),
    )
    if entry.isreg():
        entry.size = int(rest.split()[0])
    elif entry.issym():
        entry.linkname = _text(rest)
    return entry


def _path(escaped: bytes) -> str:
    return _text(re.sub(rb"\\(.)", rb"\1", escaped, flags=re.DOTALL)).lstrip("/") or "."


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
