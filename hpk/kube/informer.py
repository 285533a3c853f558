"""A local copy of a resource, kept by list and watch."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.kube.api import Api, ApiError

log = logging.getLogger(__name__)

Key = tuple[str, str]  # namespace (empty if the resource has none), name
Listener = Callable[[Json | None, Json | None], None]  # old, new


class Informer:
    """Listeners see every deletion, even one between two lists. A new UID counts as a deletion and a creation."""

    def __init__(self, api: Api, path: str, *, fields: str = "") -> None:
        self.objects: dict[Key, Json] = {}
        self.synced = asyncio.Event()
        self.error = ""  # why the newest list or watch failed
        self._api, self._path = api, path
        self._params = {"fieldSelector": fields} if fields else {}
        self._listeners: list[Listener] = []

    def listen(self, listener: Listener) -> None:
        """The listener first hears of the objects that are already known."""
        self._listeners.append(listener)
        for known in list(self.objects.values()):
            listener(None, known)

    def get(self, namespace: str, name: str) -> Json | None:
        return self.objects.get((namespace, name))

    async def run(self) -> None:
        version, backoff = "", Backoff(0.1, 3)
        while True:
            try:
                version = version or await self._list()
                self.error = ""
                async for event in self._api.watch(self._path, {**self._params, "resourceVersion": version}):
                    item = event["object"]
                    backoff.reset()
                    version = item["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._store(_key(item), None if event["type"] == "DELETED" else item)
            except ApiError as error:
                if error.status:
                    version = ""
                if error.status != 410 and str(error) != self.error:
                    log.warning("watching %s: %s", self._path, error)
                    self.error = str(error)
            await asyncio.sleep(backoff.next())

    async def _list(self) -> str:
        seen: set[Key] = set()
        params = {**self._params, "limit": "500"}
        while True:
            page = await self._api.request("GET", self._path, params=params)
            for item in page["items"] or ():
                seen.add(_key(item))
                self._store(_key(item), item)
            if not page["metadata"].get("continue"):
                break
            params["continue"] = page["metadata"]["continue"]
        for key in self.objects.keys() - seen:
            self._store(key, None)
        self.synced.set()
        return str(page["metadata"]["resourceVersion"])

    def _store(self, key: Key, new: Json | None) -> None:
        old = self.objects.get(key)
        if old and new:
            if old["metadata"]["resourceVersion"] == new["metadata"]["resourceVersion"]:
                return
            if old["metadata"]["uid"] != new["metadata"]["uid"]:
                self._store(key, None)
                old = None
        if new:
            new["metadata"].pop("managedFields", None)  # Nobody reads them, and they are often half of the object.
            self.objects[key] = new = _compact(new)
        elif not self.objects.pop(key, None):
            return
        for listener in self._listeners:
            try:
                listener(old, new)
            except Exception:
                log.exception("handling a change of %s %s", self._path, "/".join(key))


@functools.lru_cache(4096)  # sys.intern will not do, because Python 3.12 never frees its texts.
def _shared(text: str) -> str:
    return text


def _compact(value: Any) -> Any:
    """Returns a copy that shares its keys and short texts with other objects. They are half of a cached pod."""
    if isinstance(value, str):
        return _shared(value) if len(value) <= 100 else value
    if isinstance(value, dict):
        return {_shared(key): _compact(item) for key, item in value.items()}
    return [_compact(item) for item in value] if isinstance(value, list) else value


def _key(item: Json) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
