"""Pulls an image: tries the registry or its mirrors, downloads the layers, has them converted, records the name."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.base.threads import in_thread
from hpk.config.settings import ImageSettings
from hpk.images import describe, endpoints, oci, pieces, registry, space, unpack
from hpk.images.builder import Builder
from hpk.images.catalog import Catalog
from hpk.images.credentials import Login
from hpk.images.download import Download
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.images.names import Reference
from hpk.images.registry import Repository, Transport
from hpk.model.plan import Image

Progress = Callable[[int, int], None]  # bytes downloaded, of how many
_DOWNLOADS = 4
_GROWTH = 1.05  # an image's file is about this much larger than its compressed layers
_MORE_CAUTION = 1.25  # each time that it has proved to be too large all the same


class _LocalError(PullError):
    """The fault is on this side, so asking elsewhere would not help."""


class Puller:
    def __init__(self, catalog: Catalog, builder: Builder, settings: ImageSettings) -> None:
        self._catalog, self._builder, self._settings = catalog, builder, settings
        self._transport = Transport(settings.ca_file)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)
        self._overflows = Counter[str]()  # how often each image has filled the disk

    async def pull(self, reference: Reference, secrets: Sequence[Login], progress: Progress) -> Image:
        failures = []
        async with self._transport.session() as session:
            for endpoint in endpoints.for_pull(reference, self._settings):
                logins, remark = await registry.logins_for(endpoint, reference, secrets)
                repository = Repository(self._transport, session, endpoint, logins)
                try:
                    return await self._pull_from(repository, reference, progress)
                except (_LocalError, space.TooLittleRoomError):
                    raise
                except registry.FAILURES as error:
                    failures.append(f"{endpoint}: {registry.explain(error, endpoint)}{remark}")
        raise PullError("; ".join(failures))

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
                size = pieces.piece_size(sum(blob.size for blob in layers))
                parts = zip(layers, config.rootfs.diff_ids, strict=True)
                files = [Layer(str(_place(workshop, blob)), 0, blob.size, diff_id, size) for blob, diff_id in parts]
                wanted = {blob.digest: file.pieces for blob, file in zip(layers, files, strict=True)}
                try:
                    await self._download(repository, wanted, workshop, self._overflows[key], progress)
                    await self._convert(text, files, workshop)
                except (PullError, OSError) as error:
                    if space.is_full(error) and not isinstance(error, space.TooLittleRoomError):
                        self._overflows[key] += 1
                    raise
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

    async def _convert(self, config: bytes, layers: Sequence[Layer], workshop: Path) -> None:
        try:
            await self._builder.build(config, layers, workshop)
        except PullError as error:
            raise _LocalError(str(error)) from None

    async def _download(
        self,
        repository: Repository,
        blobs: dict[str, pieces.Pieces],
        workshop: Path,
        overflows: int,
        progress: Progress,
    ) -> None:
        total = sum(blob.size for blob in blobs.values())
        done = await in_thread(lambda: sum(blob.held() for blob in blobs.values()))
        needed = int(total * _GROWTH * _MORE_CAUTION**overflows) - done
        await in_thread(space.check, workshop, needed, thorough=overflows > 0)
        progress(done, total)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, total)

        async def fetch(digest: str, blob: pieces.Pieces) -> None:
            async with self._downloads:
                await Download(repository, digest, blob, advance).run()

        # One failure does not stop the others: what they get is kept for the next attempt.
        fetches = (fetch(digest, blob) for digest, blob in blobs.items())
        for error in filter(None, await asyncio.gather(*fetches, return_exceptions=True)):
            raise error


def _place(workshop: Path, blob: oci.Descriptor) -> Path:
    return workshop / blob.digest.replace(":", "-")
