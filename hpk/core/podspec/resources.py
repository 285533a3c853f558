"""What a pod needs of a node, summed as Kubernetes sums it."""

import math
from collections.abc import Callable
from fractions import Fraction

from hpk.base.records import Json
from hpk.base.units import parse_quantity
from hpk.model.plan import Resources
from hpk.model.site import AMD, MIG, NVIDIA

GPU_RESOURCES = (NVIDIA, AMD)
AGENT_MEMORY = 64 << 20


def millicores(spec: Json) -> int:
    """The pod's effective CPU request, which may be 0."""

    def request(holder: Json) -> Fraction | None:
        requested = _amount(holder, "requests", "cpu")
        return _amount(holder, "limits", "cpu") if requested is None else requested

    total = request(spec) or _effective(spec, lambda container: request(container) or Fraction(0))
    return math.ceil(1000 * (total + _overhead(spec, "cpu")))


def memory(spec: Json, default: int) -> int:
    """Bytes, with the agent's share. Each container counts its limit, or else its request or `default` if larger."""

    def need(container: Json) -> Fraction:
        requested = _amount(container, "requests", "memory") or Fraction(0)
        return _amount(container, "limits", "memory") or max(requested, Fraction(default))

    total = _amount(spec, "limits", "memory") or max(_amount(spec, "requests", "memory") or 0, _effective(spec, need))
    return math.ceil(total + _overhead(spec, "memory")) + AGENT_MEMORY


def gpus(spec: Json) -> dict[str, int]:
    def count(name: str) -> int:
        return math.ceil(_effective(spec, lambda container: Fraction(container_gpus(container).get(name, 0))))

    return {name: number for name in GPU_RESOURCES if (number := count(name))}


def container_resources(container: Json) -> Resources:
    given = container.get("resources") or {}
    return Resources(given.get("requests") or {}, given.get("limits") or {})


def container_gpus(container: Json) -> dict[str, int]:
    """Slurm and the driver treat a MIG slice as a GPU of a type of its own."""
    found: dict[str, int] = {}
    for name in (container.get("resources") or {}).get("limits") or ():
        if (name in GPU_RESOURCES or name.startswith(MIG)) and (amount := _amount(container, "limits", name)):
            resource = NVIDIA if name.startswith(MIG) else name
            found[resource] = found.get(resource, 0) + math.ceil(amount)
    return found


def gpu_limit_names(spec: Json) -> set[str]:
    return {
        name
        for container in (*(spec.get("initContainers") or ()), *spec["containers"])
        for name in (container.get("resources") or {}).get("limits") or ()
        if (name in GPU_RESOURCES or name.startswith(MIG)) and _amount(container, "limits", name)
    }


def mig_profiles(spec: Json) -> set[str]:
    return {name.removeprefix(MIG) for name in gpu_limit_names(spec) if name.startswith(MIG)}


def _effective(spec: Json, need: Callable[[Json], Fraction]) -> Fraction:
    """The peak: each init container runs beside the sidecars before it, and the main ones beside them all."""
    sidecars = peak = Fraction(0)
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars += need(container)
        else:
            peak = max(peak, sidecars + need(container))
    return max(peak, sidecars + sum(need(container) for container in spec["containers"]))


def _amount(holder: Json, kind: str, name: str) -> Fraction | None:
    text = ((holder.get("resources") or {}).get(kind) or {}).get(name)
    return None if text is None else parse_quantity(text)


def _overhead(spec: Json, name: str) -> Fraction:
    return parse_quantity((spec.get("overhead") or {}).get(name, 0))
