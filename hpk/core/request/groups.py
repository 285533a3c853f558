"""Which pods belong together, as their controllers and labels say. gangs.py makes one job of such a group.

A pod alone tells where to look: `clues` lists the objects that may define its group. Given such an object, `group_of`
lists the group's places, and `place_of` says which of them a pod has.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.request.annotations import PREFIX
from hpk.core.request.time_limits import controller_of
from hpk.model.cause import RefusedError

MAX_MEMBERS = 10_000
ANY = ""  # the place of a pod that is as good as any other of its group
_INDEX = "batch.kubernetes.io/job-completion-index"
_JOBSET, _KUBEFLOW, _LWS = "jobset.sigs.k8s.io/", "training.kubeflow.org/", "leaderworkerset.sigs.k8s.io/"
_VOLCANO_SIZE = "scheduling.volcano.sh/group-min-member"
VOLCANO_GROUPS = "scheduling.volcano.sh/v1beta1/podgroups"
COSCHEDULING_GROUPS = "scheduling.x-k8s.io/v1alpha1/podgroups"
# Keys that name a pod's group, each with the key of its size, or else with the PodGroups that have the size.
_SIZE_KEYS = {
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
    "pod-group.scheduling.sigs.k8s.io/name": "pod-group.scheduling.sigs.k8s.io/min-available",
    "scheduling.k8s.io/group-name": _VOLCANO_SIZE,
    "scheduling.volcano.sh/group-name": _VOLCANO_SIZE,
}
_POD_GROUPS = {
    "scheduling.k8s.io/group-name": VOLCANO_GROUPS,
    "scheduling.volcano.sh/group-name": VOLCANO_GROUPS,
    "scheduling.x-k8s.io/pod-group": COSCHEDULING_GROUPS,
    "pod-group.scheduling.sigs.k8s.io": "scheduling.sigs.k8s.io/v1alpha1/podgroups",
}
_ENDED = ("Complete", "Completed", "Succeeded", "SuccessCriteriaMet", "Failed", "FailureTarget")


@frozen
class Clue:
    """A sign that a pod is in a group. All pods of one group give the same."""

    form: Literal["jobset", "kubeflow", "leader", "labels", "controller"]
    namespace: str
    kind: str  # for messages
    name: str
    resource: str = ""  # of the object with that name that defines the group, if there is one
    part: str = ""  # which of the object's groups it is
    size: int = 0  # if the pod itself says so


@frozen
class Group:
    identity: str  # It is the same for as long as the group lives, and no other has it.
    title: str
    places: tuple[str, ...]  # one for each pod that has yet to succeed, in the order of their ranks
    # The pod templates of the places whose pods are only created once others run.
    late: Mapping[str, Json]


def clues(pod: Json, choice: bool | None) -> list[Clue]:
    """The first that leads to a group counts. `choice` is what the annotation `gang` says. Raises RefusedError."""
    return [] if choice is False else list(_clues(pod, bool(choice)))


def _clues(pod: Json, asked: bool) -> Iterator[Clue]:
    marks, namespace, owner = _marks(pod), pod["metadata"]["namespace"], controller_clue(pod)
    if name := marks.get(f"{_JOBSET}jobset-name"):
        yield Clue("jobset", namespace, "JobSet", name, "jobset.x-k8s.io/v1alpha2/jobsets")
    if name := marks.get(f"{_KUBEFLOW}job-name"):
        if owner and owner.resource.startswith("kubeflow.org/"):
            yield Clue("kubeflow", namespace, owner.kind, name, owner.resource)
        elif marks.get(f"{_KUBEFLOW}operator-name") == "mpi-operator":  # Its launcher belongs to a Job.
            yield Clue("kubeflow", namespace, "MPIJob", name, "kubeflow.org/v2beta1/mpijobs")
    if (name := marks.get(f"{_LWS}name")) and (index := marks.get(f"{_LWS}group-index")):
        yield Clue("leader", namespace, "LeaderWorkerSet", name, "leaderworkerset.x-k8s.io/v1/leaderworkersets", index)
    for key, size_key in _SIZE_KEYS.items():
        if marks.get(key) and size_key in marks:
            yield Clue("labels", namespace, "pod group", marks[key], size=_size(marks[size_key], size_key))
    for key, resource in _POD_GROUPS.items():
        if marks.get(key):
            yield Clue("labels", namespace, "PodGroup", marks[key], resource)
    is_indexed = _INDEX in marks and pod["spec"].get("subdomain")
    if owner and (asked or is_indexed or pod["spec"].get("schedulerName") == "volcano"):
        yield owner


def controller_clue(pod: Json) -> Clue | None:
    if not (owner := controller_of(pod)):
        return None
    resource = f"{owner.get('apiVersion', 'v1')}/{owner['kind'].lower()}s".removeprefix("v1/")
    return Clue("controller", pod["metadata"]["namespace"], owner["kind"], owner["name"], resource, owner["uid"])


def names_a_pod_group(pod: Json) -> bool:
    return any(key in _SIZE_KEYS or key in _POD_GROUPS for key in _marks(pod))


def group_of(clue: Clue, source: Json, pod: Json, choice: bool | None, succeeded: Sequence[Json]) -> Group | None:
    """None if the pod has no company. `source` is the clue's object, and `succeeded` are pods with the same clue.

    Raises RefusedError.
    """
    done = Counter(place_of(clue, source, each) for each in succeeded)
    title, part, late = f"{clue.kind} {clue.name}", clue.part, dict[str, Json]()
    match clue.form:
        case "jobset":
            part, places = _jobset(source, _marks(pod).get(f"{_JOBSET}replicatedjob-name", ""), done, late)
        case "kubeflow":
            places = _kubeflow(source, late)
        case "leader":
            title, places = f"group {part} of {title}", _leader_and_workers(source, f"{clue.name}-{part}", late)
        case "labels":
            places = [ANY] * (clue.size or _size(source["spec"].get("minMember", 0), f"minMember of {title}"))
            # A name can be used again, as by each run of a CronJob. The runs that are complete do not count.
            own = sum(controller_clue(each) == controller_clue(pod) is not None for each in succeeded)
            done[ANY] = own + (len(succeeded) - own) % max(len(places), 1)
        case "controller":
            places = _controller(clue, source, pod, bool(choice), done, late)
    if not 1 < len(places) <= MAX_MEMBERS:
        return None
    identity = "/".join((clue.namespace, clue.kind, clue.name, source.get("metadata", {}).get("uid", ""), part))
    return Group(identity, title, tuple((Counter(places) - done).elements()), late)


def place_of(clue: Clue, source: Json, pod: Json) -> str:
    """A replacement has the place of the pod that it replaces. A place is named as its pods are, less random parts."""
    marks, name = _marks(pod), str(pod["metadata"]["name"])
    match clue.form:
        case "jobset":
            role = marks.get(f"{_JOBSET}replicatedjob-name")
            job = f"{clue.name}-{role}-{marks.get(f'{_JOBSET}job-index')}"
            specs = (each["template"]["spec"] for each in source["spec"]["replicatedJobs"] if each["name"] == role)
            return f"{job}-{marks.get(_INDEX)}" if _runs_at_once(next(specs, {})) else job
        case "kubeflow":
            role = (marks.get(f"{_KUBEFLOW}replica-type") or marks.get(f"{_KUBEFLOW}job-role", "")).lower()
            return f"{clue.name}-launcher" if role == "launcher" else name
        case "leader":
            return name
        case "controller" if _VOLCANO_SIZE not in _marks(source):
            if clue.kind == "Job" and _runs_at_once(source["spec"]):
                return f"{clue.name}-{marks.get(_INDEX)}"
            return name if clue.kind == "StatefulSet" else ANY
    return ANY


def makes_more_pods(owner: Json | None, pod: Json) -> bool:
    """Whether a controller or an operator's object may yet replace this pod, which has ended."""
    if not owner or "deletionTimestamp" in owner["metadata"]:
        return False
    spec, conditions = owner.get("spec", {}), owner.get("status", {}).get("conditions") or ()
    if spec.get("suspend") or spec.get("runPolicy", {}).get("suspend"):
        return False
    marks = _marks(pod)
    index = marks.get(f"{_LWS}group-index") or marks.get("apps.kubernetes.io/pod-index", "0")
    if "replicas" in spec and index.isdecimal() and int(index) >= spec["replicas"] + _first_ordinal(spec):
        return False
    return not any(each["type"] in _ENDED and each["status"] == "True" for each in conditions)


def _jobset(source: Json, own_role: str, done: Counter[str], late: dict[str, Json]) -> tuple[str, list[str]]:
    """Jobs that wait for others to complete never run beside those, so each such stage is a group of its own."""
    name, spec = source["metadata"]["name"], source["spec"]
    in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    stages: dict[str, int] = {}
    for role in spec["replicatedJobs"]:  # A job can only depend on those before it.
        after = (stages.get(each["name"], 0) + (each["status"] == "Complete") for each in role.get("dependsOn", ()))
        stages[role["name"]] = max(after, default=0)
    stage, places = stages.get(own_role, 0), list[str]()
    roles = [role for role in spec["replicatedJobs"] if stages[role["name"]] == stage]
    for role in roles:
        job_spec, first = role["template"]["spec"], len(places)
        for index in range(_capped(role.get("replicas", 1))):
            if len(places) <= MAX_MEMBERS:
                job = f"{name}-{role['name']}-{index}"
                places += _job(job, job, job_spec, done)
        # Jobs that wait for different others may begin far apart, so only the first of those is waited for.
        if role.get("dependsOn") != roles[0].get("dependsOn") or (in_order and role is not roles[0]):
            late |= dict.fromkeys(places[first:], job_spec["template"])
    return str(stage), places


def _job(name: str, any_place: str, spec: Json, done: Counter[str]) -> list[str]:
    parallelism = _capped(spec.get("parallelism", 1))
    if _runs_at_once(spec):
        return [f"{name}-{index}" for index in range(parallelism)]
    completions = spec.get("completions") or parallelism
    # While enough work is left, the pods that have succeeded are followed by others.
    at_once = min(parallelism, completions)
    done[any_place] = max(done[any_place] - (completions - at_once), 0)
    return [any_place] * at_once


def _runs_at_once(job_spec: Json) -> bool:
    parallelism = job_spec.get("parallelism", 1)
    return job_spec.get("completionMode") == "Indexed" and parallelism == job_spec.get("completions", parallelism)


def _kubeflow(source: Json, late: dict[str, Json]) -> list[str]:
    name, spec, places = source["metadata"]["name"], source["spec"], list[str]()
    roles: Json = next((value for key, value in spec.items() if key.endswith("ReplicaSpecs")), {})
    for role in sorted(roles, key=lambda role: role.lower() == "worker"):
        if role.lower() != "launcher":
            places += (f"{name}-{role.lower()}-{index}" for index in range(_capped(roles[role].get("replicas", 1))))
            continue
        places.append(f"{name}-launcher")
        if spec.get("launcherCreationPolicy") == "WaitForWorkersReady":
            late[places[-1]] = roles[role]["template"]
    return places


def _leader_and_workers(source: Json, leader: str, late: dict[str, Json]) -> list[str]:
    group = source["spec"]["leaderWorkerTemplate"]
    workers = [f"{leader}-{index}" for index in range(1, _capped(group.get("size", 1)))]
    if source["spec"].get("startupPolicy") == "LeaderReady":
        late |= dict.fromkeys(workers, group["workerTemplate"])
    return [leader, *workers]


def _controller(
    clue: Clue, source: Json, pod: Json, asked: bool, done: Counter[str], late: dict[str, Json]
) -> list[str]:
    spec, status = source["spec"], source.get("status", {})
    if size := _marks(source).get(_VOLCANO_SIZE):
        return [ANY] * _size(size, _VOLCANO_SIZE)
    if clue.kind == "Job" and (asked or (_runs_at_once(spec) and pod["spec"].get("subdomain"))):
        # The Job remembers pods that have been deleted since.
        done[ANY] = status.get("succeeded", 0)
        for span in re.findall(r"(\d+)-?(\d*)", f"{status.get('completedIndexes')},{status.get('failedIndexes')}"):
            done.update(f"{clue.name}-{index}" for index in range(int(span[0]), _capped(int(span[1] or span[0])) + 1))
        return _job(clue.name, ANY, spec, done)
    if not asked:
        return []
    if clue.kind != "StatefulSet":
        return [ANY] * _capped(spec.get("replicas", 0))
    places = [f"{clue.name}-{_first_ordinal(spec) + index}" for index in range(_capped(spec.get("replicas", 1)))]
    if spec.get("podManagementPolicy") != "Parallel":
        late |= dict.fromkeys(places[1:], spec["template"])
    return places


def _first_ordinal(spec: Json) -> int:
    return int(spec.get("ordinals", {}).get("start", 0))


def _capped(count: int) -> int:
    """Enough to tell that a group is too large, without listing all of its places."""
    return min(count, MAX_MEMBERS + 1)


def _size(value: str | int, key: str) -> int:
    if not re.fullmatch(r"\d{1,9}", str(value), re.ASCII):
        advice = f'or turn the gang off with {PREFIX}gang: "false"'
        raise RefusedError("InvalidGang", f"{key} is {str(value)[:60]!r}; write a number of pods, {advice}")
    return _capped(int(value))


def _marks(item: Json) -> dict[str, str]:
    """Manifests have the same keys as labels or as annotations."""
    about = item.get("metadata", {})
    both = about.get("annotations", {}) | about.get("labels", {})
    return {key: value.lstrip("\ufeff").strip() for key, value in both.items()}
