"""The addresses at which a repository may be found: at its registry, or at the mirrors that replace it."""

from yarl import URL

from hpk.base.frozen import frozen
from hpk.config.settings import ImageSettings
from hpk.images.errors import PullError
from hpk.images.names import Reference


@frozen
class Endpoint:
    api: URL  # ends in /v2
    repository: str
    mirrored: str = ""  # the registry that a mirror stands for, which containerd tells it in the parameter ns

    def __str__(self) -> str:
        return str(self.api).removesuffix("/v2")


def for_pull(reference: Reference, settings: ImageSettings) -> list[Endpoint]:
    mirrors = _mirrors(reference, settings)
    return [endpoint for mirror in mirrors for endpoint in _at(mirror, reference)] or _direct(reference)


def for_push(reference: Reference, settings: ImageSettings) -> list[Endpoint]:
    """A mirror counts only if it is the registry itself, which is how a user allows plain HTTP."""
    own = [mirror for mirror in _mirrors(reference, settings) if mirror.raw_authority == reference.registry]
    return [Endpoint(mirror.origin() / "v2", reference.repository) for mirror in own] or _direct(reference)


def is_loopback(url: URL) -> bool:
    return url.host in ("localhost", "127.0.0.1", "::1")


def _mirrors(reference: Reference, settings: ImageSettings) -> list[URL]:
    urls = settings.mirrors.get(reference.registry) or settings.mirrors.get("*")
    return [URL(url) for url in urls.split(",")] if urls else []


def _at(mirror: URL, reference: Reference) -> list[Endpoint]:
    """A mirror's path goes before /v2 (Artifactory) or after it (Harbor). Unless it says which, both are tried."""
    before, v2, after = f"{mirror.path}/".partition("/v2/")
    forms = [(before, after)] if v2 else dict.fromkeys([(before, ""), ("", before.lstrip("/"))])
    mirrored = "" if mirror.raw_authority == reference.registry else reference.registry
    endpoints = (
        Endpoint(mirror.with_path(f"{root.rstrip('/')}/v2"), project + reference.repository, mirrored)
        for root, project in forms
    )
    return list(dict.fromkeys(endpoints))


def _direct(reference: Reference) -> list[Endpoint]:
    host = "registry-1.docker.io" if reference.registry == "docker.io" else reference.registry
    try:
        api = URL(f"https://{host}/v2")
    except ValueError as error:
        raise PullError(f"{reference.registry} is not an address: {error}") from None
    schemes = ("https", "http") if is_loopback(api) else ("https",)
    return [Endpoint(api.with_scheme(scheme), reference.repository) for scheme in schemes]
