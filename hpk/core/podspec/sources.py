"""The things outside a pod that its plan is made from."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.model.cause import Cause
from hpk.model.plan import Image, Role

Reference = tuple[str, str]  # "configmaps" or "secrets", and a name
TokenKey = tuple[str, int]  # audience, lifetime


class BlockedError(Exception):
    """Something is missing or wrong that may yet be mended, so the pod or the container waits."""


@frozen
class Sources:
    objects: Mapping[Reference, Json] = field(default_factory=dict)
    claims: Mapping[str, tuple[Json, Json | None]] = field(default_factory=dict)  # by name: the claim, its volume
    tokens: Mapping[TokenKey, str] = field(default_factory=dict)
    images: Mapping[str, Image | Cause] = field(default_factory=dict)  # by container, or by `volume_key`
    services: Sequence[Json] = ()  # of the pod's namespace
    api_address: tuple[str, int] = ("10.96.0.1", 443)
    allocation: Mapping[str, int] = field(default_factory=dict)  # stands in for limits that a container does not set
    extra_env: Mapping[str, str] = field(default_factory=dict)
    many_users: bool = False
    home: str = ""  # the user's, for a hostPath that begins with ~

    def data(self, resource: str, name: str, *, optional: bool, binary: bool = True) -> dict[str, bytes]:
        """The keys of a ConfigMap or a Secret."""
        source = self.objects.get((resource, name))
        if source is None:
            if optional:
                return {}
            raise BlockedError(f'{resource.removesuffix("s")} "{name}" not found')
        if resource == "secrets":
            return _decoded(source.get("data"))
        text = {key: value.encode() for key, value in (source.get("data") or {}).items()}
        return text | _decoded(source.get("binaryData")) if binary else text


def digest(pod: Json, sources: Sources) -> str:
    """It changes with whatever a user might change to mend the pod. Tokens and Services change by themselves."""
    objects = [(*key, item["metadata"].get("resourceVersion")) for key, item in sorted(sources.objects.items())]
    images = {name: image.id for name, image in sources.images.items() if isinstance(image, Image)}
    return hashlib.sha256(json.dumps([pod["spec"], objects, images], sort_keys=True).encode()).hexdigest()[:16]


def _decoded(data: Mapping[str, str | None] | None) -> dict[str, bytes]:
    return {key: base64.b64decode(value or "") for key, value in (data or {}).items()}


def containers_of(pod: Json) -> Iterator[tuple[Role, Json]]:
    spec = pod["spec"]
    for container in spec.get("initContainers", ()):
        yield "sidecar" if container.get("restartPolicy") == "Always" else "init", container
    for container in spec["containers"]:
        yield "main", container
    for container in spec.get("ephemeralContainers", ()):
        yield "ephemeral", container


def main_container(pod: Json) -> str:
    """The one that kubectl picks by annotation, else the one called main, else the first."""
    names: list[str] = [container["name"] for container in pod["spec"]["containers"]]
    default = pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container", "").strip()
    return next((name for name in (default, "main") if name in names), names[0])


def mounted_volumes(pod: Json) -> list[Json]:
    """A volume that no container mounts is never set up, so it cannot hold up the pod."""
    used = {mount["name"] for _, container in containers_of(pod) for mount in container.get("volumeMounts", ())}
    return [volume for volume in pod["spec"].get("volumes", ()) if volume["name"] in used]


def volume_key(name: str) -> str:
    """What stands for an image volume among the names of containers, none of which can hold a colon."""
    return f"volume:{name}"


def image_users(pod: Json) -> Iterator[Json]:
    """The containers, and then the image volumes in the same form: name, image and imagePullPolicy."""
    yield from (spec for _, spec in containers_of(pod))
    for volume in mounted_volumes(pod):
        if source := volume.get("image"):
            name, policy = volume_key(volume["name"]), source.get("pullPolicy")
            yield {"name": name, "image": source.get("reference", ""), "imagePullPolicy": policy}


def projections(volume: Json) -> list[Json]:
    """The sources of a volume of files, in the form of a projected volume's."""
    if "projected" in volume:
        return list(volume["projected"].get("sources") or ())
    if "secret" in volume:
        return [{"secret": {"name": volume["secret"].get("secretName", ""), **volume["secret"]}}]
    return [{kind: volume[kind]} for kind in ("configMap", "downwardAPI") if kind in volume]


def references(pod: Json) -> set[Reference]:
    holders = [source for volume in mounted_volumes(pod) for source in projections(volume)]
    for _, container in containers_of(pod):
        holders += container.get("envFrom", ())
        holders += [variable["valueFrom"] for variable in container.get("env", ()) if variable.get("valueFrom")]
    holders += [{"secret": secret} for secret in pod["spec"].get("imagePullSecrets", ())]
    return {
        (resource, reference["name"])
        for holder in holders
        for key, reference in holder.items()
        for prefix, resource in (("configMap", "configmaps"), ("secret", "secrets"))
        if key.startswith(prefix) and reference.get("name")
    }


def reads_own_annotations(pod: Json) -> bool:
    """Whether a volume or a variable shows the pod one of its annotations, through the downward API."""
    sources = (source for volume in mounted_volumes(pod) for source in projections(volume))
    holders = [item for source in sources for item in source.get("downwardAPI", {}).get("items", ())]
    holders += [entry.get("valueFrom") or {} for _, spec in containers_of(pod) for entry in spec.get("env", ())]
    return any(holder.get("fieldRef", {}).get("fieldPath", "").startswith("metadata.annotations") for holder in holders)


def token_key(projection: Json) -> TokenKey:
    return projection.get("audience", ""), projection.get("expirationSeconds", 3600)


def token_keys(pod: Json) -> set[TokenKey]:
    sources = (source for volume in mounted_volumes(pod) for source in projections(volume))
    return {token_key(source["serviceAccountToken"]) for source in sources if "serviceAccountToken" in source}


def is_anothers_claim(pod: Json, claim: Json) -> bool:
    """Whether it has the name of one of the pod's ephemeral claims, but was made for an earlier pod or by hand."""
    about, volumes = claim["metadata"], pod["spec"].get("volumes", ())
    if not any("ephemeral" in volume and claim_name(pod, volume) == about["name"] for volume in volumes):
        return False
    return all(owner["uid"] != pod["metadata"]["uid"] for owner in about.get("ownerReferences", ()))


def claim_name(pod: Json, volume: Json) -> str | None:
    if "ephemeral" in volume:
        return f"{pod['metadata']['name']}-{volume['name']}"
    return str(volume["persistentVolumeClaim"]["claimName"]) if "persistentVolumeClaim" in volume else None
