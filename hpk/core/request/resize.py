"""A pod's share of its job, and whether a resize stays within it. A job cannot grow."""

import math

from hpk.base.records import Json
from hpk.core.podspec import resources as needs
from hpk.core.podspec.sources import containers_of
from hpk.core.request.job import JobRequest
from hpk.model.cause import RefusedError
from hpk.model.plan import Plan, Share

INFEASIBLE, DEFERRED = "Infeasible", "Deferred"


def share_of(request: JobRequest) -> Share:
    """What the pod has on a node. In a pool it is shown the same, although the pool counts less for it."""
    asked = request.resources
    tasks = math.ceil(asked.tasks / asked.nodes)
    return Share(0 if "exclusive" in request.flags else 1000 * asked.cpus * tasks, asked.memory * tasks)


def has_sizes(plan: Plan) -> bool:
    """A plan from before hpk could resize pods has neither the containers' resources nor a share."""
    return plan.containers[0].resources is not None


def as_granted(pod: Json, plan: Plan) -> Json:
    """The pod with the resources that its plan has. This is the very same object unless it has been resized."""
    granted = {container.name: container.resources for container in plan.containers if container.resources}
    if all(granted.get(spec["name"]) in (None, needs.container_resources(spec)) for _, spec in containers_of(pod)):
        return pod
    lists = {
        key: [each | {"resources": vars(granted[each["name"]])} for each in pod["spec"][key]]
        for key in ("initContainers", "containers")
        if key in pod["spec"]
    }
    return pod | {"spec": pod["spec"] | lists}


def check_fits(wanted: Json, granted: Json, share: Share) -> None:
    """Raises RefusedError. Only growth counts, since flags may have given the job less than its containers ask for."""
    for resource, capacity, (new, old) in (
        ("cpu", share.millicores, [needs.millicores(pod["spec"]) for pod in (wanted, granted)]),
        ("memory", share.memory, [needs.memory(pod["spec"], 0) for pod in (wanted, granted)]),
    ):
        if capacity and new > max(capacity, old):
            raise too_large("job", resource, new, capacity)


def too_large(holder: str, resource: str, requested: int, capacity: int, reason: str = INFEASIBLE) -> RefusedError:
    """Amounts are in millicores or bytes, and memory includes the agent's."""
    amounts = (
        f"{amount}m" if resource == "cpu" else f"{math.ceil(amount / (1 << 20))}Mi" for amount in (requested, capacity)
    )
    message = "The pod's {} didn't have enough capacity: {}, requested: {}, capacity: {}"
    return RefusedError(reason, message.format(holder, resource, *amounts))
