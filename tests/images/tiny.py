"""Small images made in memory, entry by entry."""

import gzip
import io
import json
import platform
import tarfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpk.base.machine import architecture_name
from hpk.images.oci import digest_of

ARCHITECTURE = architecture_name(platform.machine())
Entry = tuple[tarfile.TarInfo, bytes]


def entry(name: str, kind: bytes, data: bytes = b"", **fields: Any) -> Entry:
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def file(name: str, data: str | bytes = "", **fields: Any) -> Entry:
    return entry(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **fields)


def folder(name: str, mode: int = 0o755) -> Entry:
    return entry(name, tarfile.DIRTYPE, mode=mode)


def symlink(name: str, target: str) -> Entry:
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hardlink(name: str, target: str) -> Entry:
    return entry(name, tarfile.LNKTYPE, linkname=target)


def tar(*entries: Entry) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


class Tiny:
    def __init__(
        self,
        *layers: bytes,
        architecture: str = ARCHITECTURE,
        compress: Callable[[bytes], bytes] = gzip.compress,
        **config: Any,
    ) -> None:
        self.blobs: dict[str, bytes] = {}
        self.layers, self.architecture = layers, architecture
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
        self.config = _json({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs})
        self.layer_blobs = [self._add(compress(layer)) for layer in layers]
        self.top = self._add(_json({"schemaVersion": 2, "config": self._add(self.config), "layers": self.layer_blobs}))

    def beside(self, *others: "Tiny") -> "Tiny":
        """Turns this into an index of the others and, last, itself."""
        entries = [image.top | {"platform": {"architecture": image.architecture}} for image in (*others, self)]
        for image in others:
            self.blobs |= image.blobs
        self.top = self._add(_json({"schemaVersion": 2, "manifests": entries}))
        return self

    def oci_archive(self, annotations: Mapping[str, str] = {}) -> bytes:
        index = _json({"manifests": [self.top | {"annotations": annotations}]})
        blobs = (file(f"blobs/{digest.replace(':', '/')}", data) for digest, data in self.blobs.items())
        return tar(file("index.json", index), *blobs)

    def docker_archive(self, tags: Sequence[str] | None) -> bytes:
        names = [f"{number}/layer.tar" for number in range(len(self.layers))]
        layers = (
            file(name, layer) if (first := self.layers.index(layer)) == number else symlink(name, f"../{names[first]}")
            for number, (name, layer) in enumerate(zip(names, self.layers, strict=True))
        )
        manifest = _json([{"Config": "config.json", "RepoTags": tags, "Layers": names}])
        return tar(*layers, file("config.json", self.config), file("manifest.json", manifest))

    def _add(self, data: bytes) -> dict[str, Any]:
        self.blobs[digest_of(data)] = data
        return {"digest": digest_of(data), "size": len(data)}


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()
