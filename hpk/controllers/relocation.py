"""Gives PersistentVolumes their new paths after the home was moved or copied.

A volume's path cannot be changed, so the object is replaced by one with the same name and claim. Meanwhile the kubelet
and the controller manager have not yet started, so no pod gets the old path, and no claim sees its volume go.
"""

import asyncio
import contextlib
import copy
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.kube.api import MERGE, Api, ApiError, path_of
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder
from hpk.state.origin import read_origin, rehomed
from hpk.state.volumes import Volumes

log = logging.getLogger(__name__)

VOLUMES = "persistentvolumes"
_KEPT = ("name", "labels", "annotations", "finalizers", "ownerReferences")


async def repoint_volumes(api: Api, folder: ClusterFolder) -> None:
    """This runs at each start of such a home, since a restored backup may bring the old paths back."""
    origin, backoff = read_origin(folder), Backoff(0.05, 5, 1.5)
    while origin and origin.former_homes:
        try:
            await _repoint(api, folder, origin.former_homes)
            return
        except ApiError as error:
            if backoff.delay > 1:
                log.warning("giving the volumes their new paths: %s", error)
        await asyncio.sleep(backoff.next())


async def _repoint(api: Api, folder: ClusterFolder, former_homes: tuple[str, ...]) -> None:
    journal = folder.conf / "replaced-volume.json"  # It has the volume while the API server does not.
    if journal.exists():
        await _replace(api, json.loads(journal.read_bytes()))
        journal.unlink()
    provisioned = {path.name: path for path in Volumes(folder).paths()}
    for volume in (await api.request("GET", path_of(VOLUMES)))["items"]:
        if kind := next((kind for kind in ("hostPath", "local") if kind in volume["spec"]), None):
            old = Path(volume["spec"][kind]["path"])
            new = provisioned.get(old.name) or rehomed(old, former_homes, folder.root.parent)
            if new != old:
                wanted = copy.deepcopy(volume)
                wanted["spec"][kind]["path"] = str(new)
                write_atomically(journal, json.dumps(wanted).encode(), durable=True)
                await _replace(api, wanted)
                journal.unlink()
                log.info("volume %s is now in %s", volume["metadata"]["name"], new)


async def _replace(api: Api, wanted: Json) -> None:
    """May be repeated. `wanted` has the UID of the object that it replaces."""
    meta = wanted["metadata"]
    path = path_of(VOLUMES, name=meta["name"])
    while (current := await api.get(path)) and current["metadata"]["uid"] == meta["uid"]:
        with _if_still_there():
            await api.request("PATCH", path, {"metadata": {"finalizers": None}}, content_type=MERGE)
            await api.request("DELETE", path, {"preconditions": {"uid": meta["uid"]}})
    if not current:
        body = {"metadata": {key: meta[key] for key in _KEPT if key in meta}, "spec": wanted["spec"]}
        await api.request("POST", path_of(VOLUMES), body)
    if "deletionTimestamp" in meta:
        with _if_still_there():
            await api.request("DELETE", path, {})


@contextlib.contextmanager
def _if_still_there() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise
