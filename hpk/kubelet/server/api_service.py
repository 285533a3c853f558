"""Tells the API server that this kubelet serves metrics.k8s.io.

An APIService whose server is away makes discovery fail and namespaces wait to be deleted. So it exists only
while the kubelet runs.
"""

import asyncio
import base64
import contextlib
import logging

from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies

log = logging.getLogger(__name__)

GROUP, VERSION = "metrics.k8s.io", "v1beta1"
_NAMESPACE, _SERVICE = "kube-system", "hpk-metrics"  # the kubelet's certificate has this Service's name

_API_SERVICE = path_of("apiregistration.k8s.io/v1/apiservices", name=f"{VERSION}.{GROUP}")


async def keep_registered(deps: Dependencies) -> None:
    try:
        await _register_when_possible(deps)
        await asyncio.Event().wait()
    finally:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                await _withdraw(deps)


async def _register_when_possible(deps: Dependencies) -> None:
    delay = 0.1
    while True:
        try:
            # One that a crash left behind has been found unavailable, and is tried again only after a back-off.
            if await _withdraw(deps):
                await _register(deps)
            return
        except ApiError as error:
            log.warning("cannot register the metrics API yet: %s", error)
        await asyncio.sleep(delay)
        delay = min(delay * 2, 30)


async def _withdraw(deps: Dependencies) -> bool:
    """False if the user has put a metrics server of their own in its place."""
    if found := await deps.api.get(_API_SERVICE):
        if (found["spec"].get("service") or {}).get("name") != _SERVICE:
            return False
        await deps.api.request("DELETE", _API_SERVICE)
    return True


async def _register(deps: Dependencies) -> None:
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": _SERVICE},
        "spec": {"type": "ExternalName", "externalName": "localhost"},
    }
    api_service = {
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": f"{VERSION}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "version": VERSION,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": _NAMESPACE, "name": _SERVICE, "port": deps.info.ports.kubelet},
            "caBundle": base64.b64encode(deps.folder.certificate("ca").read_bytes()).decode(),
        },
    }
    for path, body in (path_of("services", _NAMESPACE, _SERVICE), service), (_API_SERVICE, api_service):
        params = {"fieldManager": "hpk", "force": "true"}
        await deps.api.request("PATCH", path, body, params=params, content_type="application/apply-patch+yaml")
