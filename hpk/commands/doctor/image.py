"""The image of the trial pod. It is made of this host's own bash and getent, so that no registry is needed."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.machine import this_architecture

_PROGRAMS = ("bash", "getent")
_LOADED_LATER = ("libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2")  # by a glibc before 2.34, to look up names
_SYSTEM_PATH = "/usr/bin:/bin"


def write_archive(path: Path) -> None:
    """Write the image as `docker save` would."""
    programs = {f"bin/{name}": _find(name) for name in _PROGRAMS}
    libraries = _libraries(list(programs.values()))
    files = {name: source.read_bytes() for name, source in programs.items()}
    files |= {str(source.relative_to("/")): source.read_bytes() for source in libraries}
    layer = _tar(files | {"bin/sh": files["bin/bash"], "etc/nsswitch.conf": b"hosts: files dns\n"})
    folders = ":".join(sorted({str(library.parent) for library in libraries}))
    config = {
        "architecture": this_architecture(),
        "os": "linux",
        "config": {"Env": ["PATH=/bin", f"LD_LIBRARY_PATH={folders}"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": ["hpk-doctor:1"], "Layers": ["layer.tar"]}]
    documents = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    path.write_bytes(_tar(documents | {"layer.tar": layer}))


def _find(program: str) -> Path:
    if found := shutil.which(program, path=_SYSTEM_PATH) or shutil.which(program):
        return Path(found)
    raise HpkError(f"this host has no {program} to make an image of")


def _libraries(programs: list[Path]) -> set[Path]:
    """Without the user's environment, since a module's libraries are not needed and may be large."""
    listing = subprocess.run([_find("ldd"), *programs], capture_output=True, text=True, timeout=60, env={}).stdout
    linked = {Path(os.path.normpath(path)) for path in re.findall(r"(/\S+) \(0x", listing)}
    return linked | {path for each in linked for name in _LOADED_LATER if (path := each.with_name(name)).exists()}


def _tar(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
