"""metrics.k8s.io, for `kubectl top` and the HorizontalPodAutoscaler. The API server passes these requests on.

An APIService whose server is away makes discovery fail and namespaces wait to be deleted. So this one is registered
only while the kubelet runs.
"""

import asyncio
import base64
import contextlib
import logging
import time

from aiohttp import web

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.request import failure
from hpk.kubelet.server.usage import LEAST_WINDOW, Reading, UsageMeter, Used

log = logging.getLogger(__name__)

GROUP, VERSION = "metrics.k8s.io", "v1beta1"
_NAMESPACE, _SERVICE = "kube-system", "hpk-metrics"  # The kubelet's certificate has this Service's name.

_API_SERVICE = path_of("apiregistration.k8s.io/v1/apiservices", name=f"{VERSION}.{GROUP}")
_API = f"{GROUP}/{VERSION}"


class MetricsApi:
    def __init__(self, deps: Dependencies, meter: UsageMeter) -> None:
        self._deps, self._meter = deps, meter

    def routes(self) -> list[web.RouteDef]:
        handlers = {
            "": self._discovery,
            "/nodes": self._nodes,
            "/nodes/{name}": self._nodes,
            "/pods": self._pods,
            "/namespaces/{namespace}/pods": self._pods,
            "/namespaces/{namespace}/pods/{name}": self._pods,
        }
        return [web.get(f"/apis/{_API}{path}", handler) for path, handler in handlers.items()]

    async def _discovery(self, _: web.Request) -> web.Response:
        resources = [
            {"name": name, "singularName": "", "namespaced": name == "pods", "kind": kind, "verbs": ["get", "list"]}
            for name, kind in (("nodes", "NodeMetrics"), ("pods", "PodMetrics"))
        ]
        return web.json_response(
            {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": _API, "resources": resources}
        )

    async def _nodes(self, request: web.Request) -> web.Response:
        """The Node stands for no one machine, so its usage is that of its pods."""
        items = []
        for node in await self._selected(request, "nodes"):
            if node["metadata"]["name"] == self._deps.info.settings.node.name:
                used, readings = await self._meter.read_node()
                window = min((reading.window for reading in readings), default=LEAST_WINDOW)
                items.append({**_header(node, time.time(), window), "usage": _usage(used)})
        return _answer(request, "NodeMetrics", items)

    async def _pods(self, request: web.Request) -> web.Response:
        uids = [pod["metadata"]["uid"] for pod in await self._selected(request, "pods")]
        readings = await self._meter.read(self._deps.known[uid] for uid in uids if uid in self._deps.known)
        return _answer(request, "PodMetrics", [_pod_metrics(reading) for reading in readings])

    async def _selected(self, request: web.Request, resource: str) -> list[Json]:
        """The API server applies the selectors, so they mean here just what they mean there."""
        if request.query.get("watch", "false") not in ("false", "0"):
            raise failure(web.HTTPBadRequest, "BadRequest", f"{resource}.{GROUP} cannot be watched")
        namespace, name = request.match_info.get("namespace", ""), request.match_info.get("name")
        selectors = {key: request.query[key] for key in ("labelSelector", "fieldSelector") if request.query.get(key)}
        if resource == "pods" and not selectors:
            items = [pod for key, pod in sorted(self._deps.pods.objects.items()) if namespace in ("", key[0])]
        else:
            try:
                items = (await self._deps.api.request("GET", path_of(resource, namespace), params=selectors))["items"]
            except ApiError as error:
                if error.status == 400:
                    raise failure(web.HTTPBadRequest, "BadRequest", str(error)) from error
                raise failure(web.HTTPServiceUnavailable, "ServiceUnavailable", str(error)) from error
        return [item for item in items if name in (None, item["metadata"]["name"])]


def _pod_metrics(reading: Reading) -> Json:
    containers = [{"name": name, "usage": _usage(used)} for name, used in reading.containers.items()]
    return {**_header(reading.known.pod, reading.time, reading.window), "containers": containers}


def _header(subject: Json, when: float, window: float) -> Json:
    metadata = {key: value for key, value in subject["metadata"].items() if key in ("name", "namespace", "labels")}
    metadata["creationTimestamp"] = timestamp(when)
    return {"metadata": metadata, "timestamp": timestamp(when), "window": f"{window:.3f}s"}


def _usage(used: Used) -> Json:
    return {"cpu": f"{round(used.cores * 1e9)}n", "memory": f"{used.memory >> 10}Ki"}


def _answer(request: web.Request, kind: str, items: list[Json]) -> web.Response:
    if "name" not in request.match_info:
        return web.json_response({"kind": f"{kind}List", "apiVersion": _API, "metadata": {}, "items": items})
    if not items:
        raise failure(web.HTTPNotFound, "NotFound", f'{kind.lower()}.{GROUP} "{request.match_info["name"]}" not found')
    return web.json_response({"kind": kind, "apiVersion": _API, **items[0]})


async def keep_registered(deps: Dependencies, authority: bytes) -> None:
    """`authority` is the certificate of the cluster's CA."""
    try:
        await _register_when_possible(deps, authority)
        await asyncio.Event().wait()
    finally:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                await _withdraw(deps)


async def _register_when_possible(deps: Dependencies, authority: bytes) -> None:
    backoff = Backoff(0.1, 30)
    while True:
        try:
            # Replace an APIService that a crash left behind, since the API server is slow to try it again.
            if await _withdraw(deps):
                await _register(deps, authority)
            return
        except ApiError as error:
            log.warning("cannot register the metrics API yet: %s", error)
        await asyncio.sleep(backoff.next())


async def _withdraw(deps: Dependencies) -> bool:
    """Returns False if the user has put a metrics server of their own in its place."""
    if found := await deps.api.get(_API_SERVICE):
        if (found["spec"].get("service") or {}).get("name") != _SERVICE:
            return False
        await deps.api.request("DELETE", _API_SERVICE)
    return True


async def _register(deps: Dependencies, authority: bytes) -> None:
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
            "caBundle": base64.b64encode(authority).decode(),
        },
    }
    for path, body in (path_of("services", _NAMESPACE, _SERVICE), service), (_API_SERVICE, api_service):
        params = {"fieldManager": "hpk", "force": "true"}
        await deps.api.request("PATCH", path, body, params=params, content_type="application/apply-patch+yaml")
