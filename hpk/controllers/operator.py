"""The only module that imports kopf. It connects kopf's webhooks and watches to plain functions."""

import asyncio
import logging
import ssl
import sys
from collections.abc import Awaitable, Callable
from typing import Any, cast

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.controllers import admission
from hpk.controllers.provisioner import Provisioner
from hpk.kube.api import MERGE, Api, ApiError, path_of
from hpk.state.layout import ClusterFolder
from hpk.state.volumes import Volumes

# kopf imports these if they are installed, only to borrow their logins. That would cost a second and 40 MB.
for _client in ("kubernetes", "kubernetes_asyncio", "pykube"):
    sys.modules.setdefault(_client, cast(Any, None))
import kopf  # noqa: E402

log = logging.getLogger(__name__)


async def run(api: Api, folder: ClusterFolder, info: ClusterInfo) -> None:
    """Returns after SIGTERM."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        files = folder.certificate("ca"), folder.certificate("service"), folder.key("service")
        authority, certificate, key = map(str, files)
        server = api.credentials.server
        return kopf.ConnectionInfo(server=server, ca_path=authority, certificate_path=certificate, private_key_path=key)

    _admit(registry, "services", admission.make_headless)
    _admit(registry, "persistentvolumes", lambda volume, _: admission.protect_volume(volume))
    provisioner = Provisioner(api, Volumes(folder), info.volumes)
    _watch(registry, api, "persistentvolumeclaims", provisioner.provision)
    _watch(registry, api, "persistentvolumes", provisioner.reclaim)
    _watch(registry, api, "services", lambda service: _publish_address(api, service))
    await kopf.operator(registry=registry, settings=_settings(folder, info), standalone=True, clusterwide=True)


def _settings(folder: ClusterFolder, info: ClusterInfo) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # only built-in resources matter
    settings.watching.server_timeout = 600
    settings.admission.server = kopf.WebhookServer(
        addr="127.0.0.1",
        port=info.ports.webhook,
        certfile=folder.certificate("webhook"),
        pkeyfile=folder.key("webhook"),
        context=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),  # one that trusts none of the system's authorities
        verify_mode=ssl.CERT_REQUIRED,
        verify_cafile=folder.certificate("ca"),
    )
    return settings


def _admit(
    registry: kopf.OperatorRegistry, resource: str, review: Callable[[Json, Json | None], tuple[Json, list[str]]]
) -> None:
    @kopf.on.mutate("", "v1", resource, id=resource, registry=registry)
    async def mutate(**request: Any) -> None:
        patch, warnings = review(dict(request["body"]), dict(request["old"]) if request["old"] else None)
        request["patch"].update(patch)
        request["warnings"].extend(warnings)


def _watch(registry: kopf.OperatorRegistry, api: Api, resource: str, act: Callable[[Json], Awaitable[None]]) -> None:
    """This takes plain events and retries by itself, since kopf's other handlers write into users' objects."""

    @kopf.on.event("", "v1", resource, id=f"watch-{resource}", registry=registry)
    async def changed(**seen: Any) -> None:
        item, backoff = None if seen["type"] == "DELETED" else dict(seen["body"]), Backoff(1, 15, 3)
        path = path_of(resource, seen["namespace"] or "", seen["name"])
        while item:
            try:
                if current := await api.get(path) if backoff.delay else item:
                    await act(current)
                return
            except (ApiError, OSError) as error:
                log.warning("handling %s: %s", path, error)
            await asyncio.sleep(backoff.next())


async def _publish_address(api: Api, service: Json) -> None:
    """A LoadBalancer's address is its ClusterIP. `helm --wait` waits until it has one."""
    spec, meta = service["spec"], service["metadata"]
    has_address = service.get("status", {}).get("loadBalancer", {}).get("ingress")
    if spec.get("type") == "LoadBalancer" and not spec.get("loadBalancerClass") and not has_address:
        status = {"status": {"loadBalancer": {"ingress": [{"ip": spec["clusterIP"]}]}}}
        path = path_of("services", meta["namespace"], meta["name"]) + "/status"
        await api.request("PATCH", path, status, content_type=MERGE)
