"""The downward API: a pod's own fields and resources, as text."""

import math
import re
from collections.abc import Mapping

from hpk.base.records import Json
from hpk.base.units import parse_quantity
from hpk.core.podspec.sources import BlockedError, containers_of
from hpk.model.plan import HOST_IP, POD_IP

_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
_ADDRESSES = {"status.podIP": POD_IP, "status.podIPs": POD_IP, "status.hostIP": HOST_IP, "status.hostIPs": HOST_IP}
_PLAIN = {"metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName", "spec.serviceAccountName"}
_ESCAPES = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))


def field_value(pod: Json, path: str) -> str:
    if path in _ADDRESSES:
        return _ADDRESSES[path]
    if match := _SUBSCRIPT.fullmatch(path):
        return str(pod["metadata"].get(match[1], {}).get(match[2], ""))
    section, _, key = path.partition(".")
    if path in _PLAIN:
        return str(pod[section].get(key, ""))
    if path in ("metadata.labels", "metadata.annotations"):
        return "\n".join(f"{name}={_quoted(value)}" for name, value in sorted(pod[section].get(key, {}).items()))
    raise BlockedError(f"unsupported fieldPath: {path}")


def resource_value(pod: Json, selector: Json, own_name: str, allocation: Mapping[str, int]) -> str:
    name = selector.get("containerName") or own_name
    container = next((spec for _, spec in containers_of(pod) if spec["name"] == name), None)
    if container is None:
        raise BlockedError(f'resourceFieldRef names container "{name}", which is not in the pod')
    section, _, resource = selector["resource"].partition(".")
    amount = parse_quantity(container.get("resources", {}).get(section, {}).get(resource, 0))
    if section == "limits" and not amount:
        pod_limits = pod["spec"].get("resources", {}).get("limits", {})
        amount = parse_quantity(pod_limits.get(resource) or allocation.get(resource, 0))
    return str(math.ceil(amount / (parse_quantity(selector.get("divisor", 1)) or 1)))


def _quoted(text: str) -> str:
    """As Go's %q."""

    def escape(character: str) -> str:
        if character in _ESCAPES:
            return "\\" + _ESCAPES[character]
        if character.isprintable():
            return character
        code = ord(character)
        return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    return '"' + "".join(map(escape, text)) + '"'
