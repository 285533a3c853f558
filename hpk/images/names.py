"""Image names, by the grammar that Kubernetes uses, and the two forms that Apptainer's users write."""

import os
import re
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.config.settings import registry_name
from hpk.images.errors import InvalidNameError

DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_MAX_REPOSITORY = 255
_MAX_NAME = 1024


@frozen
class Reference:
    registry: str
    repository: str
    version: str  # a tag, or a digest

    @property
    def pinned(self) -> bool:
        return ":" in self.version

    def at(self, digest: str) -> "Reference":
        return Reference(self.registry, self.repository, digest)

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.pinned else ':'}{self.version}"


def sif_path(name: str) -> Path | None:
    """The file that `name` stands for, if it is a path and not the name of an image in a registry."""
    name = name.strip().removeprefix("file://")
    return Path(os.path.expanduser(name)) if name.startswith(("/", "~/")) and "\0" not in name else None


def parse(name: str) -> Reference:
    text = name.strip().removeprefix("docker://")
    if len(text) > _MAX_NAME:
        raise _invalid(name[:80] + "...", "it is too long")
    if "://" in text:
        raise _invalid(name, "only docker:// is supported; fetch others with `apptainer pull` and name the SIF file")
    if text.startswith("."):
        raise _invalid(name, "the path of a SIF file must be absolute")
    text, at, digest = text.partition("@")
    if at and not DIGEST.fullmatch(digest):
        raise _invalid(name, "a digest is sha256: and 64 lower-case hexadecimal digits")
    registry, rest = _split_registry(text)
    repository, colon, tag = rest.partition(":")
    if not _REGISTRY.fullmatch(registry):
        raise _invalid(name, f"{registry!r} is not a host name")
    if colon and not _TAG.fullmatch(tag):
        raise _invalid(name, "a tag has up to 128 letters, digits, dots, dashes and underscores")
    if len(repository) > _MAX_REPOSITORY or not all(map(_COMPONENT.fullmatch, repository.split("/"))):
        raise _invalid(name, "a repository has up to 255 lower-case letters, digits and separators")
    registry = registry_name(registry)
    if registry == "docker.io" and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, digest or tag or "latest")


def _split_registry(text: str) -> tuple[str, str]:
    first, slash, rest = text.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost" or first != first.lower()):
        return first, rest
    return "docker.io", text


def _invalid(name: str, reason: str) -> InvalidNameError:
    return InvalidNameError(f"{name!r} is not a valid image name: {reason}")
