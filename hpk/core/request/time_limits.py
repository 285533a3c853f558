"""What a pod's annotation and its controller say about its time limit, and about what follows that limit."""

from hpk.base.records import Json
from hpk.base.units import parse_switch
from hpk.core.request.annotations import PREFIX
from hpk.model.cause import RefusedError

CONTINUE = f"{PREFIX}continue"
ANY_NUMBER = 1 << 30  # of jobs
_REPLACERS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


def controller_of(pod: Json) -> Json:
    """The pod's owner reference that is marked as its controller. Empty if it has none."""
    return next((each for each in pod["metadata"].get("ownerReferences", ()) if each.get("controller")), {})


def most_jobs(pod: Json, annotation: str) -> int:
    """In how many jobs the pod may run, one after the other. Raises RefusedError."""
    word = annotation.strip("\ufeff\"' \t\r\n").lower()
    if not word:
        return ANY_NUMBER if controller_of(pod).get("kind") in _REPLACERS else 1
    if word.isascii() and word.isdecimal() and len(word) < 10:
        return max(int(word), 1)
    if (wanted := parse_switch(word)) is not None:
        return ANY_NUMBER if wanted else 1
    problem = f'{annotation[:40]!r} is not "true", "false" or the most jobs that the pod may have, such as "3"'
    raise RefusedError("InvalidFlags", f"annotation {CONTINUE}: {problem}")


def with_job_deadline(pod: Json, job: Json) -> Json:
    """The pod as its request should see it. Its Job's deadline ends it as surely as its own, so the earlier counts."""
    own, of_job = (each.get("spec", {}).get("activeDeadlineSeconds") for each in (pod, job))
    if not of_job or (own and own <= of_job):
        return pod
    return pod | {"spec": pod["spec"] | {"activeDeadlineSeconds": of_job}}
