"""A container's variables, and their expansion."""

import re
from collections.abc import Mapping

from hpk.base.records import Json
from hpk.core.podspec.downward import field_value, resource_value
from hpk.core.podspec.sources import BlockedError, Sources
from hpk.model.plan import ENDS_AT, HOST_IP, JOB_END, POD_IP

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace $(NAME) and $$. An unknown name stays as it is."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def without_nul(text: str, what: str) -> str:
    if "\0" in text:
        raise BlockedError(f"{what} holds a NUL byte, which no program can be given")
    return text


def pod_variables(pod: Json, container: Json, sources: Sources) -> dict[str, str]:
    """The variables that Kubernetes sets. Only these take part in expansion; the image's do not."""
    variables = _service_variables(pod, sources) | dict(sources.extra_env)
    for entry in container.get("envFrom", ()):
        for key, resource in (("configMapRef", "configmaps"), ("secretRef", "secrets")):
            if key in entry:
                for name, data in _data(sources, resource, entry[key]).items():
                    variables[entry.get("prefix", "") + name] = _text(data, name)
    for entry in container.get("env", ()):
        name = entry["name"]
        if entry.get("value") or not entry.get("valueFrom"):
            variables[name] = expand(without_nul(entry.get("value", ""), f"variable {name}"), variables)
        elif (value := _referenced(pod, container, entry["valueFrom"], sources)) is not None:
            variables[name] = value if value in (POD_IP, HOST_IP, JOB_END) else without_nul(value, f"variable {name}")
    return variables


def _referenced(pod: Json, container: Json, source: Json, sources: Sources) -> str | None:
    if "fieldRef" in source:
        path = source["fieldRef"]["fieldPath"]
        # A variable is fixed when its container starts, and that is before hpk has written this annotation.
        return JOB_END if path == f"metadata.annotations['{ENDS_AT}']" else field_value(pod, path)
    if "resourceFieldRef" in source:
        return resource_value(pod, source["resourceFieldRef"], container["name"], sources.allocation)
    for key, resource, kind in (("configMapKeyRef", "configmaps", "ConfigMap"), ("secretKeyRef", "secrets", "Secret")):
        if reference := source.get(key):
            data = _data(sources, resource, reference)
            if reference["key"] in data:
                return _text(data[reference["key"]], reference["key"])
            if reference.get("optional"):
                return None
            where = f"{pod['metadata']['namespace']}/{reference.get('name', '')}"
            raise BlockedError(f"couldn't find key {reference['key']} in {kind} {where}")
    raise BlockedError(f"hpk does not support env.valueFrom.{', '.join(source)}")


def _data(sources: Sources, resource: str, reference: Json) -> dict[str, bytes]:
    return sources.data(resource, reference.get("name", ""), optional=reference.get("optional", False), binary=False)


def _text(data: bytes, key: str) -> str:
    try:
        return without_nul(data.decode(), f"key {key}")
    except UnicodeDecodeError:
        raise BlockedError(f"key {key} is not UTF-8 text, so it cannot be a variable; mount it as a file") from None


def _service_variables(pod: Json, sources: Sources) -> dict[str, str]:
    host, port = sources.api_address
    variables = _links("kubernetes", host, [{"name": "https", "port": port}])
    for service in sources.services if pod["spec"].get("enableServiceLinks", True) else ():
        name, spec = service["metadata"]["name"], service["spec"]
        is_api = (service["metadata"]["namespace"], name) == ("default", "kubernetes")
        if spec.get("clusterIP") not in (None, "", "None") and spec.get("ports") and not is_api:
            variables |= _links(name, spec["clusterIP"], spec["ports"])
    return variables


def _links(service: str, host: str, ports: list[Json]) -> dict[str, str]:
    prefix = _variable_name(service)
    variables = {f"{prefix}_SERVICE_HOST": host, f"{prefix}_SERVICE_PORT": str(ports[0]["port"])}
    for entry in ports:
        port, protocol = str(entry["port"]), entry.get("protocol", "TCP")
        url = f"{protocol.lower()}://{host}:{port}"
        if entry.get("name"):
            variables[f"{prefix}_SERVICE_PORT_{_variable_name(entry['name'])}"] = port
        variables.setdefault(f"{prefix}_PORT", url)
        stem = f"{prefix}_PORT_{port}_{protocol}"
        variables |= {stem: url, f"{stem}_PROTO": protocol.lower(), f"{stem}_PORT": port, f"{stem}_ADDR": host}
    return variables


def _variable_name(name: str) -> str:
    return name.upper().replace("-", "_")
