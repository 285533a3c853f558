"""Pulls an image: tries the registry or its mirrors, downloads the layers, has them converted, records the name."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import aiohttp
from yarl import URL

from hpk.base.threads import in_thread
from hpk.config.settings import ImageSettings
from hpk.images import credentials, describe, oci, unpack
from hpk.images.builder import Builder
from hpk.images.catalog import Catalog
from hpk.images.credentials import Login
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.images.names import Reference
from hpk.images.registry import Repository, Transport, is_loopback
from hpk.model.plan import Image

Progress = Callable[[int, int], None]  # bytes downloaded, of how many
_DOWNLOADS = 4


class _ConversionError(PullError):
    """The image arrived, so asking elsewhere would not help."""


class Puller:
    def __init__(self, catalog: Catalog, builder: Builder, settings: ImageSettings) -> None:
        self._catalog, self._builder, self._settings = catalog, builder, settings
        self._transport = Transport(settings.ca_file)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)

    async def pull(self, reference: Reference, logins: Sequence[Login], progress: Progress) -> Image:
        logins, failures = (*logins, *await in_thread(credentials.from_home)), []
        async with self._transport.session() as session:
            for base in self._endpoints(reference.registry):
                hosts = dict.fromkeys((base.raw_authority, reference.registry))
                own = [login for host in hosts for login in credentials.matching(logins, host, reference.repository)]
                repository = Repository(self._transport, session, base / "v2", reference.repository, own)
                try:
                    return await self._pull_from(repository, reference, progress)
                except _ConversionError:
                    raise
                except (PullError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                    failures.append(f"{base}: {_explain(error, base)}")
        raise PullError("; ".join(failures))

    def _endpoints(self, registry: str) -> list[URL]:
        if mirrors := self._settings.mirrors.get(registry) or self._settings.mirrors.get("*"):
            return [URL(mirror) for mirror in mirrors.split(",")]
        try:
            origin = URL("https://" + ("registry-1.docker.io" if registry == "docker.io" else registry))
        except ValueError as error:
            raise PullError(f"{registry} is not an address: {error}") from None
        return [origin, origin.with_scheme("http")] if is_loopback(origin) else [origin]

    async def _pull_from(self, repository: Repository, reference: Reference, progress: Progress) -> Image:
        known = await in_thread(self._catalog.find, reference)
        digest = await repository.current_digest(reference.version) if known else None
        if known and digest and self._is_current(known.image, reference.at(digest)):
            await in_thread(self._catalog.mark_used, known.image.path)
            return known.image
        data = await repository.manifest(reference.version)
        image_id = str(reference if reference.pinned else reference.at(oci.digest_of(data)))
        config_blob, layers = await self._resolve(repository, data)
        text = await repository.document(config_blob.digest)
        config = oci.read_config(text, len(layers), self._settings.wanted_architecture)
        if sum(layer.size for layer in layers) > self._settings.max_size:
            raise unpack.too_large()
        key = self._builder.key(text)
        await in_thread(self._catalog.prepare)
        async with self._catalog.workshop(key) as workshop:
            if not await in_thread(self._builder.has, key):
                await self._download(repository, layers, workshop, progress)
                parts = zip(layers, config.rootfs.diff_ids, strict=True)
                files = [Layer(str(_place(workshop, blob)), 0, blob.size, diff_id) for blob, diff_id in parts]
                try:
                    await self._builder.build(text, files, workshop)
                except PullError as error:
                    raise _ConversionError(str(error)) from None
        image = describe.converted(self._catalog.file(key), image_id, config)
        imported = bool(known and known.imported and known.image.path == image.path)
        return (await in_thread(self._catalog.record, reference, image, imported=imported)).image

    def _is_current(self, image: Image, latest: Reference) -> bool:
        return image.id == str(latest) and image.architecture in (self._settings.wanted_architecture, "")

    async def _resolve(self, repository: Repository, data: bytes) -> tuple[oci.Descriptor, Sequence[oci.Descriptor]]:
        for _ in range(oci.MAX_INDEX_DEPTH):
            manifest = oci.read(oci.Manifest, data, "its manifest")
            if manifest.config:
                return manifest.config, manifest.layers
            data = await repository.manifest(oci.choose(manifest, self._settings.wanted_architecture).digest)
        raise PullError("its indexes are nested too deeply")

    async def _download(
        self, repository: Repository, layers: Sequence[oci.Descriptor], workshop: Path, progress: Progress
    ) -> None:
        missing = await in_thread(
            lambda: {path: blob for blob in layers if not (path := _place(workshop, blob)).exists()}
        )
        done, total = 0, sum(blob.size for blob in missing.values())

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, total)

        async def fetch(blob: oci.Descriptor, path: Path) -> None:
            async with self._downloads:
                await repository.download(blob, path, advance)

        # One failure does not stop the others: what they finish is kept for the next attempt.
        fetches = (fetch(blob, path) for path, blob in missing.items())
        for error in filter(None, await asyncio.gather(*fetches, return_exceptions=True)):
            raise error


def _place(workshop: Path, blob: oci.Descriptor) -> Path:
    return workshop / blob.digest.replace(":", "-")


def _explain(error: Exception, base: URL) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.certificate_error} (name the site's authority in images.ca_file)"
    if isinstance(error, aiohttp.ClientSSLError):
        return f'no TLS there (for plain HTTP, set images.mirrors={{"{base.authority}": "http://{base.authority}"}})'
    if isinstance(error, aiohttp.ClientResponseError):  # its own text would show a proxy's password
        return f"{error.status} {error.message}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect to {error.host}:{error.port}: {error.os_error.strerror or error.os_error}"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)
