"""An API server in memory: lists, watches, versions, patches, bindings and finalizers, with failures on demand."""

import asyncio
import copy
import itertools
import re

from hpk.kube.api import Api, ApiError

PATH = re.compile(r"/(?:api|apis/[^/]+)/v1(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/([^/]+))?")


class MemoryApi(Api):
    """`fault(method, resource)` may say "refused" (nothing is done) or "lost" (it is done, and the reply is lost)."""

    def __init__(self):
        self.objects = {}  # by resource, namespace and name
        self.writes = []  # the method and resource of each write that was attempted
        self.bindings = []
        self.fault = lambda method, resource: None
        self.lag = lambda: 0  # seconds for each request and each change in a watch
        self._history = []
        self._changed = asyncio.Event()
        self._uids = itertools.count()

    def all(self, resource):
        return [item for key, item in self.objects.items() if key[0] == resource]

    def find(self, resource, name):
        return copy.deepcopy(next((item for item in self.all(resource) if item["metadata"]["name"] == name), None))

    def add(self, resource, item):
        meta = {"uid": f"uid-{next(self._uids)}", **item["metadata"]}
        return self._store(resource, {"status": {}, **item, "metadata": meta})

    def change(self, resource, name, patch):
        return self._store(resource, _merged(self.find(resource, name), patch))

    def delete(self, resource, name):
        return self.change(resource, name, {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}})

    def events(self, reason):
        return [event["message"] for event in self.all("events") if event["reason"] == reason]

    async def request(self, method, path, body=None, **options):
        namespace, resource, name, part = PATH.fullmatch(path).groups("")
        if method != "GET":
            self.writes.append((method, part or resource))
        fault = self.fault(method, part or resource)
        await asyncio.sleep(self.lag())
        if fault == "refused":
            raise ApiError(503, "not now")
        if method == "GET" and not name:
            fields = options.get("params", {}).get("fieldSelector")
            items = [item for item in self.all(resource) if _matches(item, fields)]
            reply = {"items": items, "metadata": {"resourceVersion": str(len(self._history))}}
        elif not name:
            if (resource, namespace, body["metadata"]["name"]) in self.objects:
                raise ApiError(409, "already exists")
            reply = self.add(resource, _merged(body, {"metadata": {"namespace": namespace or None}}))
        else:
            reply = self._on_object(method, (resource, namespace, name), part, body or {})
        if fault == "lost":
            raise ApiError(0, "no answer")
        return copy.deepcopy(reply)

    async def watch(self, path, params):
        resource, fields = PATH.fullmatch(path)[2], params.get("fieldSelector")
        for version in itertools.count(int(params["resourceVersion"])):
            while version == len(self._history):
                self._changed.clear()
                await self._changed.wait()
            kind, item, gone = self._history[version]
            if kind == resource:
                await asyncio.sleep(self.lag())
                present = not gone and _matches(item, fields)
                yield {"type": "MODIFIED" if present else "DELETED", "object": copy.deepcopy(item)}

    def _on_object(self, method, key, part, body):
        resource, _, name = key
        if not (item := self.objects.get(key)):
            raise ApiError(404, "not found")
        expected = body.get("preconditions") or body.get("metadata", {})
        if any(expected.get(field) not in (None, item["metadata"][field]) for field in ("uid", "resourceVersion")):
            raise ApiError(409, "the object has changed")
        if part == "binding":
            if item["spec"].get("nodeName"):
                raise ApiError(409, "already assigned")
            self.bindings.append((name, body["target"]["name"]))
            body = {"spec": {"nodeName": body["target"]["name"]}}
        if method == "GET":
            return item
        return self.delete(resource, name) if method == "DELETE" else self.change(resource, name, body)

    def _store(self, resource, item):
        item = _merged(item, {"metadata": {"resourceVersion": str(len(self._history) + 1)}})
        meta = item["metadata"]
        key = resource, meta.get("namespace", ""), meta["name"]
        self.objects[key] = item
        if gone := "deletionTimestamp" in meta and not meta.get("finalizers"):
            del self.objects[key]
        self._history.append((resource, item, gone))
        self._changed.set()
        return copy.deepcopy(item)


def _matches(item, fields):
    terms = re.findall(r"(\w+)\.(\w+)(!?)=([^,]*)", fields or "")
    return all((item[part].get(key, "") == value) != bool(negated) for part, key, negated, value in terms)


def _merged(old, patch):
    new = dict(old)
    for key, value in patch.items():
        directive, _, field = key.partition("/")
        if directive == "$deleteFromPrimitiveList":
            new[field] = [entry for entry in new[field] if entry not in value]
        elif value is None:
            new.pop(key, None)
        else:
            new[key] = _merged(new.get(key, {}), value) if isinstance(value, dict) else value
    return new
