"""The pods that Kubernetes' own controllers would make of an object."""

from typing import Any

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.commands.plan.schedule import runs_a_day
from hpk.core.request import groups
from hpk.core.request.affinity import repels
from hpk.core.request.time_limits import with_job_deadline

_GROUPS = {
    **dict.fromkeys(("Pod", "ReplicationController"), ""),
    **dict.fromkeys(("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"), "apps"),
    **dict.fromkeys(("Job", "CronJob"), "batch"),
}
_MOST_PODS = 100_000


@frozen
class Pods:
    pod: Json  # as the kubelet would see one of them
    count: int  # at a time
    controller: Json  # the spec of what makes them
    rounds: float = 1  # how many pods follow one another in each of those places
    deadline: int = 0  # seconds after which their Job ends, whatever is left of those rounds
    runs_a_day: float | None = None  # of a CronJob
    overlaps: bool = True  # A run of that CronJob may begin while the last one goes on.

    @property
    def apart(self) -> bool:
        """Whether each needs a node of its own, by its anti-affinity."""
        return repels(self.pod, self.pod, lambda _: {})


def is_workload(item: Json) -> bool:
    """An operator's kind may have the name of one of Kubernetes' own, as Volcano's Job has."""
    return _GROUPS.get(item["kind"]) == str(item["apiVersion"]).rpartition("/")[0]


def misspelling(item: Json) -> str:
    """What to write instead, if it seems meant as a workload, and the API server would not know it."""
    kind = next((kind for kind in _GROUPS if kind.lower() == item["kind"].lower()), "")
    if not kind or is_workload(item) or is_custom(item):
        return ""
    return f"write `apiVersion: {_GROUPS[kind]}{'/' if _GROUPS[kind] else ''}v1` and `kind: {kind}`"


def is_custom(item: Json) -> bool:
    """Whether an operator might make pods of it."""
    group = item["apiVersion"].rpartition("/")[0]
    return "." in group and not group.endswith(".k8s.io")


def pods_of(item: Json, namespace: str) -> Pods:
    """Raises ValueError, which names the field."""
    kind, spec = item["kind"], _section(item, "spec")
    if kind == "Pod":
        return Pods(_pod(item, item, namespace, ""), 1, {})
    if kind == "CronJob":
        job = _section(_section(spec, "jobTemplate"), "spec")
        runs = 0 if spec.get("suspend") is True else runs_a_day(str(spec.get("schedule", "")))
        return _of_job(item, job, namespace, runs, overlaps=spec.get("concurrencyPolicy", "Allow") == "Allow")
    if kind == "Job":
        return _of_job(item, spec, namespace, None, overlaps=True)
    pod = _pod(item, _section(spec, "template"), namespace, "ReplicaSet" if kind == "Deployment" else kind)
    count = 1 if kind == "DaemonSet" else _number(spec, "replicas", 1)  # The cluster has one Node.
    return Pods(pod, count, spec)


def _of_job(item: Json, spec: Json, namespace: str, runs: float | None, *, overlaps: bool) -> Pods:
    parallelism = _number(spec, "parallelism", 1)
    completions = _number(spec, "completions", parallelism, 1 << 31)
    count = 0 if spec.get("suspend") is True else min(parallelism, completions)
    deadline = _number(spec, "activeDeadlineSeconds", 0, 1 << 40)
    pod = with_job_deadline(_pod(item, _section(spec, "template"), namespace, "Job"), {"spec": spec})
    if spec.get("completionMode") == "Indexed":
        pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = "0"
    return Pods(pod, count, spec, completions / max(count, 1), deadline, runs, overlaps)


def _pod(item: Json, template: Json, namespace: str, controller: str) -> Json:
    spec, about = _section(template, "spec"), _section(template, "metadata")
    containers = spec.get("containers")
    if not containers or not isinstance(containers, list):
        raise ValueError("its pod has no containers")
    for name in ("activeDeadlineSeconds", "terminationGracePeriodSeconds"):
        _number(spec, name, 0, 1 << 40)
    texts = {
        name: {key: _text(value) for key, value in _section(about, name).items()} for name in ("labels", "annotations")
    }
    owners = [{"kind": controller, "uid": "", "name": name_of(item), "controller": True}] if controller else []
    metadata = {"name": name_of(item), "namespace": namespace, "uid": "", "ownerReferences": owners, **texts}
    selector = {key: _text(value) for key, value in _section(spec, "nodeSelector").items()}
    return {"metadata": metadata, "spec": spec | {"nodeSelector": selector}}


def is_gang(pods: Pods, choice: bool | None) -> bool:
    """Whether these pods are a whole gang. `choice` is what their annotation says. Raises RefusedError."""
    found = (clue for clue in groups.clues(pods.pod, choice) if clue.form == "controller" or clue.size)
    source = {"metadata": {}, "spec": pods.controller}
    group = next(filter(None, (groups.group_of(clue, source, pods.pod, choice, ()) for clue in found)), None)
    return group is not None and len(group.places) == pods.count


def name_of(item: Json) -> str:
    about = metadata_of(item)
    return str(about.get("name") or about.get("generateName") or "(no name)")


def metadata_of(item: Json) -> Json:
    about = item.get("metadata")
    return about if isinstance(about, dict) else {}


def annotations_of(item: Json) -> dict[str, str]:
    found = metadata_of(item).get("annotations")
    return {key: _text(value) for key, value in found.items()} if isinstance(found, dict) else {}


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _section(holder: Json, name: str) -> Json:
    found = holder.get(name, {})
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be a map, not {found!r:.60}")
    return found


def _number(holder: Json, name: str, default: int, most: int = _MOST_PODS) -> int:
    value = holder.get(name, default)
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 0 to {most}, not {value!r:.60}")
    return value
