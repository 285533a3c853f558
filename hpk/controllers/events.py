"""Events about objects that the controllers look after."""

import contextlib
import hashlib
import time

from hpk.kube.api import Api, ApiError, path_of
from hpk.records import Json
from hpk.status.times import timestamp


async def post(api: Api, kind: str, subject: Json, reason: str, message: str, *, warning: bool = True) -> None:
    """An Event's name comes from its content, so saying a thing twice leaves one Event."""
    meta, now = subject["metadata"], timestamp(time.time())
    namespace = meta.get("namespace") or "default"
    digest = hashlib.sha256(f"{meta['uid']} {reason} {message}".encode()).hexdigest()[:16]
    event = {
        "metadata": {"name": f"{meta['name'][:200].rstrip('.-')}.{digest}"},
        "involvedObject": {"apiVersion": "v1", "kind": kind}
        | {key: meta.get(key) for key in ("namespace", "name", "uid")},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "default-scheduler" if kind == "Pod" else "hpk-provisioner"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    with contextlib.suppress(ApiError):
        await api.request("POST", path_of("events", namespace), event)
