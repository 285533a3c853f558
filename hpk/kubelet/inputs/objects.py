"""The ConfigMaps and Secrets that pods refer to, kept current by watches."""

import asyncio
from collections.abc import Collection

from hpk.base.records import Json
from hpk.core.podspec.sources import Reference
from hpk.kube.api import path_of
from hpk.kube.informer import Informer
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.inputs import triggers

_Key = tuple[str, str, str]  # resource, namespace, name


class Objects:
    """It has one watch for each resource. In a joined cluster it has one for each object, to see no other Secret."""

    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._watches: dict[_Key, tuple[Informer, asyncio.Task[None]]] = {}
        self._users: dict[_Key, set[str]] = {}
        self._used: dict[str, set[_Key]] = {}

    async def fetch(self, uid: str, namespace: str, references: Collection[Reference]) -> dict[Reference, Json]:
        """Those that exist. The pod is planned again when one changes. Raises ApiError."""
        found = {}
        for resource, name in references:
            key = resource, namespace, name
            informer = self._informer(key)
            is_new_user = uid not in self._users.setdefault(key, set())
            self._users[key].add(uid)
            self._used.setdefault(uid, set()).add(key)
            item = informer.get(namespace, name)
            if item is None and (is_new_user or not informer.synced.is_set()):
                item = await self._deps.api.get(path_of(*key))  # It may be newer than the watch's last event.
            if item:
                found[resource, name] = item
        return found

    def release(self, uid: str) -> None:
        for key in self._used.pop(uid, ()):
            self._users[key].discard(uid)
            if not self._users[key]:
                del self._users[key]
                if key in self._watches:
                    _, task = self._watches.pop(key)
                    task.cancel()

    def _informer(self, key: _Key) -> Informer:
        resource, namespace, name = scope = key if self._deps.info.joined else (key[0], "", "")
        if scope not in self._watches:
            informer = Informer(self._deps.api, path_of(resource, namespace), fields=name and f"metadata.name={name}")
            informer.listen(lambda old, new: self._changed(resource, new or old or {}))
            self._watches[scope] = informer, self._deps.spawn(informer.run())
        return self._watches[scope][0]

    def _changed(self, resource: str, item: Json) -> None:
        key = resource, item["metadata"]["namespace"], item["metadata"]["name"]
        triggers.inputs_changed(self._deps, self._users.get(key, ()))
