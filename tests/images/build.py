"""Builds test images as OCI archives, once for each machine, and loads them into clusters.

@image("hello:1", Cmd=["hello"])
def hello(root: Root) -> None:
    root.debian("hello")

name = hello.load(cluster)
"""

import fcntl
import hashlib
import inspect
import json
import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpk.base.machine import architecture_name
from hpk.images.names import parse
from tests.harness.cluster import Cluster
from tests.images.root import CONSTRAINTS, Root, run

CACHE = Path(os.environ.get("HPK_LAB_BASE", "/var/tmp/hpk-lab"), "images")  # the labs' nodes see it too
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/busybox"
_LEFT_OUT = ("usr/share/doc", "usr/share/man", "usr/share/locale", "usr/share/info", "usr/include", "dev/*")
_OCI = "application/vnd.oci.image"


@dataclass(frozen=True)
class Recipe:
    name: str
    fill: Callable[[Root], None]
    config: dict[str, Any]
    inputs: Sequence[Path]

    def load(self, cluster: Cluster) -> str:
        """Imports the image, and returns its name."""
        if f'"{parse(self.name)}"' not in cluster.hpk("image", "list", "--json").stdout:
            cluster.hpk("image", "import", self.archive(), timeout=600)
        return self.name

    def archive(self) -> Path:
        """Built again only when the file that holds the recipe, or one of its inputs, has changed."""
        sources = [Path(inspect.getfile(code)) for code in (self.fill, Root, Recipe)] + [CONSTRAINTS, *self.inputs]
        version = hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in sources)).hexdigest()
        stem = self.name.rpartition("/")[2].replace(":", "_")
        path = CACHE / f"{stem}.{version[:12]}.tar"
        CACHE.mkdir(parents=True, exist_ok=True)
        CACHE.chmod(0o755)
        with (CACHE / f"{stem}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                for old in CACHE.glob(f"{stem}.*.tar"):
                    old.unlink()
                self._build(path)
        return path

    def _build(self, path: Path) -> None:
        umask = os.umask(0o022)
        try:
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                root, layout = Path(work, "root"), Path(work, "layout")
                self.fill(Root(root, CACHE))
                self._lay_out(root, layout)
                run("tar", "-C", layout, "-cf", Path(work, "archive"), ".")
                Path(work, "archive").rename(path)
        finally:
            os.umask(umask)

    def _lay_out(self, root: Path, layout: Path) -> None:
        blobs = layout / "blobs/sha256"
        blobs.mkdir(parents=True)
        draft = layout / "draft"

        def add(kind: str, document: object = None) -> dict[str, Any]:
            if document:
                draft.write_text(json.dumps(document))
            with draft.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            size = draft.rename(blobs / digest).stat().st_size
            return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": size}

        run("tar", "-C", root, "-cf", draft, *(f"--exclude=./{name}" for name in _LEFT_OUT), ".")
        layer = add("layer.v1.tar")
        config = {
            "architecture": architecture_name(platform.machine()),
            "os": "linux",
            "config": self.config | {"Env": [PATH, *self.config.get("Env", [])]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        manifest = {"schemaVersion": 2, "config": add("config.v1+json", config), "layers": [layer]}
        entry = add("manifest.v1+json", manifest) | {"annotations": {"io.containerd.image.name": self.name}}
        (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
        (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


def image(name: str, *inputs: Path, **config: Any) -> Callable[[Callable[[Root], None]], Recipe]:
    """`inputs` are the files that the recipe reads, and `config` has the OCI fields, such as Entrypoint and Env."""
    return lambda fill: Recipe(name, fill, config, inputs)
