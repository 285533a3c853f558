"""The JSON documents of an OCI or Docker image: indexes, manifests and configurations."""

import hashlib
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from hpk.base.machine import architecture_name
from hpk.images.errors import PullError
from hpk.images.names import DIGEST

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
MAX_DOCUMENT = 8 * 2**20
MAX_INDEX_DEPTH = 4
_BASELINE_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}

Digest = Annotated[str, Field(pattern=f"^(?:{DIGEST.pattern})$")]


class Document(BaseModel, frozen=True):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Go writes an empty list or map as null."""
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Platform(Document, frozen=True):
    os: str = "linux"
    architecture: str = ""
    variant: str = ""

    def suits(self, architecture: str) -> bool:
        return self.os in ("linux", "") and architecture_name(self.architecture) in (architecture, "")

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


class Descriptor(Document, frozen=True):
    digest: Digest
    size: int = Field(ge=0)
    platform: Platform = Platform()
    annotations: dict[str, str] = Field(default_factory=dict)


class Manifest(Document, frozen=True):
    """An image's manifest, or an index of `manifests`."""

    schema_version: int = Field(2, alias="schemaVersion")
    manifests: tuple[Descriptor, ...] = ()
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] = ()


def _keys(value: Any) -> Any:
    """Go writes a set as a map of empty objects."""
    return tuple(value) if isinstance(value, dict) else value


class RunConfig(Document, frozen=True):
    entrypoint: tuple[str, ...] = Field((), alias="Entrypoint")
    cmd: tuple[str, ...] = Field((), alias="Cmd")
    env: tuple[str, ...] = Field((), alias="Env")
    working_dir: str = Field("", alias="WorkingDir")
    user: str = Field("", alias="User")
    stop_signal: str = Field("", alias="StopSignal")
    volumes: Annotated[tuple[str, ...], BeforeValidator(_keys)] = Field((), alias="Volumes")


class RootFs(Document, frozen=True):
    diff_ids: tuple[Digest, ...] = ()


class Config(Platform, frozen=True):
    config: RunConfig = RunConfig()
    rootfs: RootFs


D = TypeVar("D", bound=BaseModel)


def read(kind: type[D], data: bytes, what: str) -> D:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise PullError(f"{what} is not valid: {place}{': ' if place else ''}{first['msg']}") from None


def digest_of(data: bytes, like: str = "sha256:") -> str:
    algorithm = like.partition(":")[0]
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def verified(data: bytes, digest: str) -> bytes:
    if digest_of(data, digest) != digest:
        raise PullError(f"the content of {digest} does not match its digest")
    return data


def choose(index: Manifest, architecture: str) -> Descriptor:
    """The index's entry for `architecture`, in the variant that every such processor can run."""
    if index.schema_version == 1:
        raise PullError("it has Docker's retired schema 1 format; push it again with a current tool")
    suitable = [entry for entry in index.manifests if entry.platform.suits(architecture)]
    if not suitable:
        offered = sorted({str(entry.platform) for entry in index.manifests} - {"unknown/unknown"})
        raise wrong_platform(", ".join(offered) or "no platform", architecture)
    baseline = ("", _BASELINE_VARIANTS.get(architecture))
    return min(suitable, key=lambda entry: (not entry.platform.architecture, entry.platform.variant not in baseline))


def read_config(data: bytes, layers: int, architecture: str) -> Config:
    config = read(Config, data, "the image's configuration (is this a container image?)")
    if not config.suits(architecture):
        raise wrong_platform(str(config), architecture)
    if len(config.rootfs.diff_ids) != layers:
        raise PullError(f"it has {layers} layers, but its configuration lists {len(config.rootfs.diff_ids)}")
    return config


def wrong_platform(offered: str, architecture: str) -> PullError:
    return PullError(f"it is built for {offered}, but the nodes need linux/{architecture} (see images.architecture)")
