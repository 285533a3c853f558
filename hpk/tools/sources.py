"""Where each entry of a lock file comes from, and which hash it must have."""

import fnmatch
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import zstandard

from hpk.base.errors import HpkError
from hpk.tools import conda
from hpk.tools.download import Server
from hpk.tools.lock import Package, Pin, Release

_CHECKSUM = re.compile(r"^([0-9a-f]{64})(?:[ \t]+\*?(?:\S*/)?(\S+))?\s*$", re.MULTILINE | re.IGNORECASE)


class Sources:
    """Downloads into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _channel(self) -> Server:
        return Server(os.environ.get("HPK_CHANNEL", "").strip() or conda.ask("channel"), "HPK_CHANNEL")

    def resolve(self, pins: Sequence[Pin]) -> list[Pin]:
        """Gives each package that has no hash the file and the hash from the channel's index."""
        packages = [pin for pin in pins if isinstance(pin, Package)]
        channel = self._channel if packages else None  # found here once, and not by each thread that downloads
        if not channel or not (unpinned := [package for package in packages if not package.sha256]):
            return list(pins)
        records = self._records(channel, unpinned)
        return [_from_index(pin, records, channel) if isinstance(pin, Package) else pin for pin in pins]

    def fetch(self, pin: Pin) -> Path:
        """The checked file."""
        if isinstance(pin, Release):
            return self._fetch_release(pin)
        return self._channel.fetch(f"{pin.subdir}/{pin.filename}", self._folder / pin.filename, pin.sha256, pin.size)

    def _records(self, channel: Server, packages: Sequence[Package]) -> dict[str, tuple[int, str]]:
        subdir, index = packages[0].subdir, self._folder / "repodata.json"
        packed = channel.fetch_anew(f"{subdir}/repodata.json.zst", self._folder / "repodata.json.zst")
        try:
            with zstandard.open(packed) as source, index.open("wb") as file:
                shutil.copyfileobj(source, file)
            return dict(json.loads(conda.ask("records", index, subdir, *(package.name for package in packages))))
        except zstandard.ZstdError as error:
            raise HpkError(f"the index of {channel.url}/{subdir} is damaged: {error}") from error
        finally:
            index.unlink(missing_ok=True)

    def _fetch_release(self, release: Release) -> Path:
        filename = release.url.rpartition("/")[2]
        path = self._folder / f"{release.name}-{release.version}-{filename}"
        server, name = _locate(release.checksums)
        published = server.fetch_anew(name, path.with_name(f"{path.name}.sums")).read_text(errors="replace")
        lines = _CHECKSUM.findall(published)
        # A file with a single hash may leave out the name.
        sha256 = next((digest for digest, of in lines if of == filename or (not of and len(lines) == 1)), None)
        if not sha256:
            raise HpkError(f"{server.url}/{name} has no checksum for {filename}")
        server, name = _locate(release.url)
        return server.fetch(name, path, sha256.lower())


def _from_index(package: Package, records: dict[str, tuple[int, str]], channel: Server) -> Package:
    if package.sha256:
        return package
    stem = f"{package.name}-{package.version}-"
    for suffix in ("conda", "tar.bz2"):
        if filename := max(fnmatch.filter(records, f"{stem}{package.build}.{suffix}"), default=None):
            build, (size, sha256) = filename.removeprefix(stem).removesuffix(f".{suffix}"), records[filename]
            return replace(package, build=build, format=suffix, size=size, sha256=sha256)
    cure = "; name your own build in the setting tools.programs" if package.programs else ""
    raise HpkError(f"{channel.url}/{package.subdir} has no {stem}{package.build}{cure}")


def _locate(url: str) -> tuple[Server, str]:
    """A mirror of the makers' sites holds each file under its host's name and its path."""
    parts = urlsplit(url)
    if mirror := os.environ.get("HPK_RELEASES", "").strip():
        return Server(mirror, "HPK_RELEASES"), parts.netloc + parts.path
    return Server(f"{parts.scheme}://{parts.netloc}", "HPK_RELEASES"), parts.path.lstrip("/")
