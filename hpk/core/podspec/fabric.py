"""Which containers get the node's InfiniBand or Slingshot devices."""

from collections.abc import Mapping
from dataclasses import replace

from hpk.base.records import Json
from hpk.base.units import parse_quantity, parse_switch
from hpk.core.podspec.sources import containers_of
from hpk.model.cause import RefusedError
from hpk.model.plan import Container, Plan

RDMA = "rdma/"  # how the names of the RDMA device plugin's resources begin


def fabric_choice(annotations: Mapping[str, str]) -> bool | None:
    """`annotations` are by short name. None if they leave it open. Raises RefusedError."""
    text = annotations.get("fabric", "")
    if (choice := parse_switch(text)) is None and text:
        message = f"annotation slurm-job.hpk.io/fabric must be true or false, not {text[:100]!r}"
        raise RefusedError("InvalidFlags", message)
    return choice


def with_fabric(plan: Plan, pod: Json, choice: bool | None, *, for_gpus: bool) -> Plan:
    """A container that asks for itself gets them whatever the `choice`, which its Namespace may have made."""
    asking = {spec["name"] for _, spec in containers_of(pod) if _asks_for_rdma(spec)}
    once = plan.parallel.container if plan.parallel and plan.parallel.launcher == "once" else ""

    def wants(container: Container) -> bool:
        usual = container.name == once or (for_gpus and bool(container.gpus))
        return container.name in asking or container.security.privileged or (usual if choice is None else choice)

    containers = tuple(replace(each, fabric=True) if wants(each) else each for each in plan.containers)
    return replace(plan, containers=containers, needs_fabric=bool(asking or choice))


def _asks_for_rdma(container: Json) -> bool:
    limits = container.get("resources", {}).get("limits", {})
    return any(name.startswith(RDMA) and parse_quantity(amount) for name, amount in limits.items())
