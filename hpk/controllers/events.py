"""Events about objects that the controllers look after."""

import contextlib
import hashlib
import time

from hpk.base.records import Json
from hpk.kube.api import Api, ApiError, path_of
from hpk.kube.events import event_body

_KINDS = {"Pod": ("v1", "default-scheduler"), "Ingress": ("networking.k8s.io/v1", "hpk-ingress")}


async def emit(api: Api, kind: str, subject: Json, reason: str, message: str, *, warning: bool = True) -> None:
    """An Event's name comes from its content, so emitting it twice leaves one Event."""
    meta = subject["metadata"]
    namespace = meta.get("namespace") or "default"
    digest = hashlib.sha256(f"{meta['uid']} {reason} {message}".encode()).hexdigest()[:16]
    version, component = _KINDS.get(kind, ("v1", "hpk-provisioner"))
    about = {"apiVersion": version, "kind": kind} | {key: meta.get(key) for key in ("namespace", "name", "uid")}
    source = {"component": component}
    event = event_body(about, digest, reason, message, warning=warning, source=source, when=time.time())
    with contextlib.suppress(ApiError):
        await api.request("POST", path_of("events", namespace), event)
