"""What a kubelet checks of a pod that was put on its Node by name, and so has passed no scheduler."""

from hpk.base.records import Json
from hpk.core.request.selectors import ComputeNodes, node_terms, select
from hpk.model.cause import RefusedError

REJECTIONS = {
    "NodeAffinity": "node(s) didn't match Pod's node affinity/selector",
    "TaintToleration": "node(s) had taints that the pod didn't tolerate",
}


def admit(pod: Json, node: Json, nodes: ComputeNodes) -> None:
    """Raises RefusedError. Of the taints only NoExecute counts, since the others speak to schedulers."""
    spec, about = pod["spec"], node["metadata"]
    selection = select(node_terms(spec), nodes, about["name"], about.get("labels", {}))
    if selection and not selection.kinds:
        raise _rejection("NodeAffinity")
    if any(taint["effect"] == "NoExecute" and not tolerates(spec, taint) for taint in node["spec"].get("taints", ())):
        raise _rejection("TaintToleration")


def tolerates(spec: Json, taint: Json) -> bool:
    return any(
        entry.get("effect", taint["effect"]) == taint["effect"]
        and entry.get("key", taint["key"]) == taint["key"]
        and (entry.get("operator") == "Exists" or entry.get("value", "") == taint.get("value", ""))
        for entry in spec.get("tolerations", ())
    )


def _rejection(reason: str) -> RefusedError:
    return RefusedError(reason, f"Pod was rejected: Predicate {reason} failed: {REJECTIONS[reason]}")
