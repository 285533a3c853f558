"""A pod's volumes, reduced to the four kinds that an agent knows."""

import base64
from collections.abc import Iterator

from hpk.base.records import Json
from hpk.base.units import parse_quantity
from hpk.core.podspec import ownership
from hpk.core.podspec.downward import field_value, resource_value
from hpk.core.podspec.resources import AGENT_MEMORY, memory
from hpk.core.podspec.sources import (
    BlockedError,
    Sources,
    claim_name,
    is_anothers_claim,
    projections,
    token_key,
    volume_key,
)
from hpk.model.plan import File, Image, Volume

FILE_KINDS = ("configMap", "secret", "downwardAPI", "projected")
KINDS = ("emptyDir", "hostPath", "persistentVolumeClaim", "ephemeral", "image", *FILE_KINDS)


def kind_of(volume: Json) -> str:
    return next((key for key in volume if key != "name"), "emptyDir")


def plan_volume(pod: Json, volume: Json, sources: Sources) -> Volume:
    """Raises BlockedError."""
    name, kind = volume["name"], kind_of(volume)
    spec, group = volume.get(kind) or {}, ownership.fs_group(pod)
    if kind == "emptyDir":
        limit = int(parse_quantity(spec.get("sizeLimit", 0))) or None
        if spec.get("medium") != "Memory":
            return Volume(name, "empty", size_limit=limit, group=group)
        limit = min(filter(None, (limit, _memory_limit(pod))), default=None)
        return Volume(name, "empty", memory=True, size_limit=limit, group=group)
    if kind == "hostPath":
        return Volume(name, "host", path=_from_home(spec["path"], sources), path_type=spec.get("type", ""))
    if kind == "image":
        image = sources.images[volume_key(name)]
        return Volume(name, "image", image=image if isinstance(image, Image) else None)
    if claim := claim_name(pod, volume):
        return _claimed(pod, volume, claim, sources)
    if kind not in FILE_KINDS:
        raise BlockedError(f"hpk does not support {kind} volumes")
    default_mode = spec.get("defaultMode", 0o644)
    files = {file.path: file for source in projections(volume) for file in _files(pod, source, default_mode, sources)}
    return Volume(name, "files", files=tuple(files[path] for path in sorted(files)), group=group)


def _files(pod: Json, source: Json, default_mode: int, sources: Sources) -> Iterator[File]:
    owner = ownership.token_owner(pod) if "serviceAccountToken" in source else None
    for path, data, own_mode in _project(pod, source, sources):
        mode = ownership.file_mode(pod, default_mode if own_mode is None else own_mode)
        if "secret" in source and not sources.many_users:
            mode = ownership.one_user_mode(data, mode)
        yield File(path, base64.b64encode(data).decode(), mode, owner or 0)


def _from_home(path: str, sources: Sources) -> str:
    return sources.home + path[1:] if sources.home and path.partition("/")[0] == "~" else path


def _memory_limit(pod: Json) -> int | None:
    """The memory limit of the whole pod. It has one only if it sets one itself, or if each of its containers does."""

    def is_limited(holder: Json) -> bool:
        return bool(parse_quantity(holder.get("resources", {}).get("limits", {}).get("memory", 0)))

    spec = pod["spec"]
    limited = is_limited(spec) or all(map(is_limited, spec.get("initContainers", []) + spec["containers"]))
    return memory(spec, 0) - AGENT_MEMORY if limited else None


def _project(pod: Json, source: Json, sources: Sources) -> Iterator[tuple[str, bytes, int | None]]:
    for kind, spec in source.items():
        if kind in ("configMap", "secret"):
            yield from _keys(kind.lower() + "s", spec, sources)
        elif kind == "serviceAccountToken":
            if token_key(spec) not in sources.tokens:
                raise BlockedError("the API server has not issued the service account's token")
            yield spec["path"], sources.tokens[token_key(spec)].encode(), ownership.token_mode(pod)
        elif kind == "downwardAPI":
            for item in spec.get("items", ()):
                if "fieldRef" in item:
                    text = field_value(pod, item["fieldRef"]["fieldPath"])
                else:
                    text = resource_value(pod, item["resourceFieldRef"], "", sources.allocation)
                yield item["path"], text.encode(), item.get("mode")
        else:
            raise BlockedError(f"hpk does not support projected.sources.{kind}")


def _keys(resource: str, spec: Json, sources: Sources) -> Iterator[tuple[str, bytes, int | None]]:
    optional = spec.get("optional", False)
    data = sources.data(resource, spec.get("name", ""), optional=optional)
    for item in spec.get("items") or [{"key": key, "path": key} for key in data]:
        if item["key"] in data:
            yield item["path"], data[item["key"]], item.get("mode")
        elif not optional:
            noun = "secret" if resource == "secrets" else "config"
            source = f'{resource.removesuffix("s")} "{spec["name"]}"'
            raise BlockedError(f"{source} references non-existent {noun} key: {item['key']}")


def _claimed(pod: Json, volume: Json, name: str, sources: Sources) -> Volume:
    if name not in sources.claims:
        raise BlockedError(f'persistentvolumeclaim "{name}" not found')
    claim, bound = sources.claims[name]
    if is_anothers_claim(pod, claim):
        raise BlockedError(f'persistentvolumeclaim "{name}" was not created for this pod')
    if bound is None:
        raise BlockedError(f'persistentvolumeclaim "{name}" is not bound')
    spec = bound["spec"]
    if spec.get("volumeMode") == "Block":
        raise BlockedError(f'persistentvolumeclaim "{name}" has volumeMode Block, which hpk does not support')
    if "hostPath" in spec:
        path, path_type = _from_home(spec["hostPath"]["path"], sources), spec["hostPath"].get("type", "")
        provisioned = "pv.kubernetes.io/provisioned-by" in bound["metadata"].get("annotations", {})
        return Volume(volume["name"], "host", path=path, path_type=path_type, provisioned=provisioned)
    if "local" in spec:
        return Volume(volume["name"], "host", path=spec["local"]["path"], path_type="Directory")
    kind = next((key for key in ("csi", "nfs", "iscsi", "fc", "rbd", "cephfs") if key in spec), "of another type")
    raise BlockedError(
        f'persistentvolume "{bound["metadata"]["name"]}" is {kind}; hpk mounts only hostPath and local volumes'
    )
