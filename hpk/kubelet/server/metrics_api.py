"""metrics.k8s.io, for `kubectl top` and the HorizontalPodAutoscaler. The API server passes these requests on."""

import time

from aiohttp import web

from hpk.base.records import Json
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.api_service import GROUP, VERSION
from hpk.kubelet.server.lookup import failure
from hpk.kubelet.server.usage import LEAST_WINDOW, Meter, Reading, Used

_API = f"{GROUP}/{VERSION}"


class MetricsApi:
    def __init__(self, deps: Dependencies, meter: Meter) -> None:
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


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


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
