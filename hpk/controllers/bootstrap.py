"""The objects that every cluster starts with."""

import asyncio
import base64
import contextlib
import logging

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.controllers import provisioner
from hpk.controllers.admission import PROVISIONED_BY
from hpk.core.request.groups import COSCHEDULING_GROUPS, VOLCANO_GROUPS
from hpk.kube.api import Api, ApiError, path_of
from hpk.model.network import NetworkPlan
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

CLASSES = "storage.k8s.io/v1/storageclasses"
DEFINITIONS = "apiextensions.k8s.io/v1/customresourcedefinitions"
DEFAULT = {"storageclass.kubernetes.io/is-default-class": "true"}


async def install(api: Api, folder: ClusterFolder, info: ClusterInfo) -> None:
    """StorageClasses and definitions are only created, so that a user's changes to them stay."""
    webhooks = {"kind": "MutatingWebhookConfiguration", "webhooks": _webhooks(folder, info)}
    authority = {"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": folder.certificate("ca").read_text()}}
    await asyncio.gather(
        # A first pod needs these two, and the controller manager would make them a second later.
        _create(api, "serviceaccounts", "default", {"metadata": {"name": "default"}}),
        _create(api, "configmaps", "default", authority),
        _apply(api, "admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", "", "hpk", webhooks),
        _create(api, CLASSES, "", _storage_class("standard", "Delete", DEFAULT)),
        _create(api, CLASSES, "", _storage_class("openebs-hostpath", "Delete", {})),
        _create(api, CLASSES, "", _storage_class("retained", "Retain", {})),
        *(_create(api, DEFINITIONS, "", _pod_groups(each)) for each in (VOLCANO_GROUPS, COSCHEDULING_GROUPS)),
    )


async def _await_webhook(api: Api) -> None:
    """kopf says that it is ready before it listens, and the API server takes a moment to heed a new webhook."""
    spec = {"capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "persistentVolumeReclaimPolicy": "Delete"}
    probe = {"metadata": {"generateName": "hpk-probe-"}, "spec": spec | {"hostPath": {"path": "/nonexistent"}}}
    while True:
        with contextlib.suppress(ApiError):
            answer = await api.request("POST", path_of("persistentvolumes"), probe, params={"dryRun": "All"})
            if PROVISIONED_BY in answer["metadata"].get("annotations", {}):
                return
        await asyncio.sleep(0.05)


async def announce(api: Api, info: ClusterInfo) -> None:
    """Tells `hpk up` that the controllers of this start are at work."""
    await _await_webhook(api)
    lease = {"kind": "Lease", "spec": {"holderIdentity": str(info.started)}}
    await _apply(api, "coordination.k8s.io/v1/leases", "kube-system", "hpk-controllers", lease)
    if not info.network.headless:
        await _name_dns(api, info)


async def _name_dns(api: Api, info: ClusterInfo) -> None:
    """Charts name this Service as their resolver. It needs no endpoints, since each agent answers at its address."""
    address = NetworkPlan(service_cidr=info.settings.network.service_cidr).dns_ip
    ports = [{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53}]
    meta = {"name": "kube-dns", "labels": {"k8s-app": "kube-dns"}}
    for _ in range(20):  # the address allocator refuses for a moment after a start; a user may also have the address
        with contextlib.suppress(ApiError):
            if not await api.get(path_of("services", "kube-system", "kube-dns")):
                service = {"metadata": meta, "spec": {"clusterIP": address, "ports": ports}}
                await api.request("POST", path_of("services", "kube-system"), service)
            return
        await asyncio.sleep(1)


def _storage_class(name: str, policy: str, annotations: Json) -> Json:
    return {
        "metadata": {"name": name, "annotations": annotations},
        "provisioner": provisioner.NAME,
        "reclaimPolicy": policy,
    }


def _pod_groups(resource: str) -> Json:
    """Manifests for other gang schedulers come with a PodGroup, which kubectl could not apply without this."""
    group, version, plural = resource.split("/")
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    size = {"minMember": {"type": "integer", "minimum": 0}}
    schema = anything | {"properties": {"spec": anything | {"properties": size, "default": {}}}}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": plural, "shortNames": ["pg"]},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def _webhooks(folder: ClusterFolder, info: ClusterInfo) -> list[Json]:
    """They must fail closed, so they are registered here. kopf would take them away when it stops."""
    conditions = {
        "persistentvolumes": "has(object.spec.hostPath) && (object.spec.persistentVolumeReclaimPolicy == 'Recycle' || "
        "object.spec.persistentVolumeReclaimPolicy == 'Delete' && "
        f"!(has(object.metadata.annotations) && '{PROVISIONED_BY}' in object.metadata.annotations))"
    }
    if info.network.headless:
        conditions["services"] = "request.namespace != 'default' || !has(request.name) || request.name != 'kubernetes'"
    authority = base64.b64encode(folder.certificate("ca").read_bytes()).decode()
    return [
        {
            "name": f"{resource}.hpk.io",
            "clientConfig": {"url": f"https://127.0.0.1:{info.ports.webhook}/{resource}", "caBundle": authority},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": [resource]}
            ],
            "matchConditions": [{"name": "concerned", "expression": condition}],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "admissionReviewVersions": ["v1"],
        }
        for resource, condition in conditions.items()
    ]


async def _create(api: Api, resource: str, namespace: str, body: Json) -> None:
    await _insist(api, "POST", path_of(resource, namespace), body, {}, "application/json")


async def _apply(api: Api, resource: str, namespace: str, name: str, body: Json) -> None:
    body = {"apiVersion": resource.rpartition("/")[0], "metadata": {"name": name}, **body}
    params = {"fieldManager": "hpk", "force": "true"}
    await _insist(api, "PATCH", path_of(resource, namespace, name), body, params, "application/apply-patch+yaml")


async def _insist(api: Api, method: str, path: str, body: Json, params: dict[str, str], content_type: str) -> None:
    """Try until it is written, since the API server may be away, or not yet have made its namespaces."""
    backoff = Backoff(0.05, 5, 1.3)
    while True:
        try:
            await api.request(method, path, body, params=params, content_type=content_type)
            return
        except ApiError as error:
            if error.status == 409 and method == "POST":
                return
            if backoff.delay > 1:
                log.warning("writing %s: %s", path, error)
        await asyncio.sleep(backoff.next())
