"""Where a pod may go, and which volume a claim may take. A pod's size is left to Slurm."""

from collections.abc import Iterable

from hpk.base.records import Json
from hpk.base.units import parse_quantity
from hpk.core.podspec.sources import claim_name
from hpk.core.request.admission import tolerates
from hpk.core.request.selectors import node_terms, posted_compute_nodes, select
from hpk.model.selectors import meets, selects

CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def objection(pod: Json, node: Json, volumes: Iterable[Json] = ()) -> str:
    """Why the pod, with these PersistentVolumes, cannot go to the node; in kube-scheduler's words."""
    spec, labels = pod["spec"], node["metadata"].get("labels", {})
    if node["spec"].get("unschedulable") and not tolerates(spec, CORDON):
        return "node(s) were unschedulable"
    for taint in node["spec"].get("taints", ()):
        if taint["effect"] != "PreferNoSchedule" and not tolerates(spec, taint):
            return f"node(s) had untolerated taint {{{taint['key']}: {taint.get('value', '')}}}"
    selection = select(node_terms(spec), posted_compute_nodes(node), node["metadata"]["name"], labels)
    if selection and not selection.kinds:
        return "node(s) didn't match Pod's node affinity/selector"
    if not all(_reaches(node, volume) for volume in volumes):
        return "node(s) didn't match PersistentVolume's node affinity"
    return ""


def claim_names(pod: Json) -> list[str]:
    return [name for volume in pod["spec"].get("volumes", ()) if (name := claim_name(pod, volume))]


def best_volume(claim: Json, volumes: Iterable[Json], node: Json) -> Json | None:
    """The volume that is reserved for the claim, or else the smallest free one that serves."""
    fitting = []
    for volume in volumes:
        if holder := volume["spec"].get("claimRef"):
            if all(
                holder.get(key, claim["metadata"][key]) == claim["metadata"][key]
                for key in ("namespace", "name", "uid")
            ):
                return volume
        elif _serves(volume, claim["spec"]) and _reaches(node, volume):
            fitting.append(volume)
    return min(fitting, key=lambda volume: parse_quantity(volume["spec"]["capacity"]["storage"]), default=None)


def _serves(volume: Json, wanted: Json) -> bool:
    spec, labels, selector = volume["spec"], volume["metadata"].get("labels", {}), wanted.get("selector", {})
    return (
        not volume["metadata"].get("deletionTimestamp")
        and all(spec.get(key) == wanted.get(key) for key in ("storageClassName", "volumeMode"))
        and set(wanted["accessModes"]) <= set(spec["accessModes"])
        and parse_quantity(spec["capacity"]["storage"]) >= parse_quantity(wanted["resources"]["requests"]["storage"])
        and selects(selector, labels)
    )


def _reaches(node: Json, volume: Json) -> bool:
    return _selects_node(volume["spec"].get("nodeAffinity", {}).get("required"), node)


def _selects_node(selector: Json | None, node: Json) -> bool:
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": node["metadata"]["name"]}
    return selector is None or any(
        any(term.values())  # an empty term matches no node
        and all(meets(entry, labels) for entry in term.get("matchExpressions", ()))
        and all(meets(entry, fields) for entry in term.get("matchFields", ()))
        for term in selector.get("nodeSelectorTerms") or ()
    )
