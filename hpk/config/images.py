"""Settings for images."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from hpk.base.machine import architecture_name, this_architecture
from hpk.config.base import Duration, Section, Size
from hpk.config.slurm import Flags

_DOCKER_HUB = ("index.docker.io", "registry-1.docker.io")


def registry_name(host: str) -> str:
    host = host.strip().lower().removeprefix("https://").removeprefix("http://").rstrip("/")
    return "docker.io" if host in _DOCKER_HUB else host


class ImageSettings(Section):
    folder: Path | None = None
    """Where images are kept, on the shared filesystem. Empty: `$HPK_HOME/images`."""
    mirrors: dict[str, str] = Field(default_factory=dict)
    """For each registry (or `*`), a URL to ask in its place, such as `{docker.io: "http://login:5000"}`.
    Several, separated by commas, are tried in order."""
    ca_file: Path | None = None
    """A PEM file with certificate authorities to trust for registries, besides the system's."""
    architecture: str = ""
    """The architecture to pull images for, such as `amd64` or `arm64`. Empty: this machine's."""
    compression: Literal["zstd", "lz4", "gzip"] = "zstd"
    """How new images are compressed. A setuid Apptainer on an old kernel reads only `gzip`."""
    max_size: Size = 200 * 2**30
    """The most that an image's layers may hold when unpacked."""
    keep_unused: Duration = 7 * 86400
    """How long a pulled image stays after its last use. Imported images stay until they are removed."""
    convert_as_job: bool = False
    """Convert images in a Slurm job, for login nodes that limit memory or CPU time."""
    convert_flags: Flags = ""
    """More sbatch flags for that job, such as `--partition=debug --time=30`."""

    @field_validator("mirrors")
    @classmethod
    def _tidy_mirrors(cls, mirrors: dict[str, str]) -> dict[str, str]:
        return {
            registry_name(registry): ",".join(map(_mirror_url, urls.split(","))) for registry, urls in mirrors.items()
        }

    @field_validator("architecture")
    @classmethod
    def _tidy_architecture(cls, name: str) -> str:
        return architecture_name(name)

    @property
    def wanted_architecture(self) -> str:
        return self.architecture or this_architecture()


def _mirror_url(text: str) -> str:
    text = text.strip()
    url = urlsplit(text if "://" in text else f"https://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or " " in text:
        raise ValueError(f"{text!r} is not a URL such as https://mirror.example.org or http://login:5000")
    if url.username is not None:
        raise ValueError("a mirror's URL cannot hold a password: use imagePullSecrets or ~/.docker/config.json")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v2')}"
