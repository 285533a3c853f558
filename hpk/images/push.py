"""Sends an exported image to a registry, with the logins, proxy and certificate authorities that a pull would use."""

from collections.abc import AsyncIterator, Callable

from hpk.base.threads import in_thread
from hpk.config.settings import ImageSettings
from hpk.images import endpoints, registry
from hpk.images.errors import PullError
from hpk.images.export import Layout
from hpk.images.names import Reference

_CHUNK = 2**20
_PATIENCE = 900  # seconds; a registry answers only once it has checked and stored the whole layer


async def push(layout: Layout, target: Reference, settings: ImageSettings, progress: Callable[[int], None]) -> None:
    """`progress` is told how many bytes of the layer have been sent."""

    async def layer() -> AsyncIterator[bytes]:
        with layout.path(layout.layer).open("rb") as file:
            while data := await in_thread(file.read, _CHUNK):
                yield data
                progress(file.tell())

    transport, failures = registry.Transport(settings.ca_file), []
    async with transport.session(_PATIENCE) as session:
        for endpoint in endpoints.for_push(target, settings):
            logins, remark = await registry.logins_for(endpoint, target, ())
            repository = registry.Repository(transport, session, endpoint, logins, "pull,push")
            try:
                # The small blob goes first, so that the login is settled before the large one.
                await repository.put_blob(layout.config, layout.path(layout.config).read_bytes())
                await repository.put_blob(layout.layer, layer)
                await repository.put_manifest(target.version, layout.path(layout.manifest).read_bytes())
                return
            except registry.FAILURES as error:
                failures.append(f"{endpoint}: {registry.explain(error, endpoint)}{remark}")
    raise PullError(f"cannot push to {target}: {'; '.join(failures)}")
