"""All that makes a pod be planned again.

Planning is cheap, and a plan that comes out the same is not written again. A plan that differs is written to the shared
filesystem and sent to the agent, so a trigger names only the pods that the change can matter to. Besides these
triggers there is time: a planner asks to be called again for a token's renewal or after a back-off.
"""

import functools
from collections.abc import Callable, Iterable

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.podspec.sources import containers_of, reads_own_annotations
from hpk.core.request.annotations import JOB_ID
from hpk.core.request.gangs import SPLIT
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.model.job import Job
from hpk.model.plan import ENDS_AT


def pod_changed(old: Json, new: Json) -> bool:
    """Its spec, labels or annotations. Those that hpk itself adds count only if the pod can read them."""
    if old["spec"] != new["spec"] or old["metadata"].get("labels") != new["metadata"].get("labels"):
        return True
    before, after = (pod["metadata"].get("annotations", {}) for pod in (old, new))
    ours = {JOB_ID: "", ENDS_AT: ""}
    return before != after and (before | ours != after | ours or reads_own_annotations(new))


def job_changed(old: Job | None, new: Job | None) -> bool:
    """The job can be asked for anew, and what it is asked with may have changed while it could not.

    Or the pod's gang has no room for it, and it must ask for a job of its own.
    """
    if new and new.cause and new.cause.reason == SPLIT:
        return True
    return new is not None and is_settled(old) and not is_settled(new)


def is_settled(job: Job | None) -> bool:
    """Whether it is too late to change what the job asks of Slurm. It is not for one that Slurm will never start."""
    if job is None or job.phase == "held":
        return False
    return not (job.phase == "queued" and job.cause and job.cause.reason == "SlurmRefused")


def inputs_changed(deps: Dependencies, uids: Iterable[str]) -> None:
    """A ConfigMap or Secret of these pods has changed, a pull has ended, an image is gone, or a neighbour has moved."""
    for uid in uids:
        if known := deps.known.get(uid):
            known.replan()


def site_changed(deps: Dependencies) -> None:
    """Slurm has told its partitions, or they have changed. Pods without a job may belong in another."""
    for known in deps.known.values():
        if not known.over and not is_settled(known.job):
            known.replan()


def _may_start_a_container(known: KnownPod) -> bool:
    """Variables are fixed when a container starts, so a new Service means nothing to one that will not start again."""
    spec, report = known.pod["spec"], known.report
    if not spec.get("enableServiceLinks", True):
        return False
    if not report or spec.get("restartPolicy") != "Never":
        return True
    return any(role == "sidecar" or not report.container(each["name"]).run for role, each in containers_of(known.pod))


@frozen
class _Watched:
    """A resource whose objects matter to the pods of their namespace."""

    resource: str
    part: Callable[[Json], object]  # what planning reads of an object
    concerns: Callable[[KnownPod], bool] = lambda known: True


WATCHED = (
    # A Namespace has the labels that policies select, and annotations that are defaults for its pods' jobs.
    _Watched("namespaces", lambda item: [item["metadata"].get(key) for key in ("uid", "labels", "annotations")]),
    _Watched("networking.k8s.io/v1/networkpolicies", lambda item: item["spec"]),
    _Watched(
        "services", lambda item: [item["spec"].get(key) for key in ("clusterIP", "ports")], _may_start_a_container
    ),
)


def watch(deps: Dependencies) -> None:
    for watched in WATCHED:
        deps.informer(watched.resource).listen(functools.partial(_on_change, deps, watched))


def _on_change(deps: Dependencies, watched: _Watched, old: Json | None, new: Json | None) -> None:
    if old and new and watched.part(old) == watched.part(new):
        return
    about = (new or old or {})["metadata"]
    namespace = about.get("namespace") or about["name"]
    for known in deps.known.values():
        if not known.over and known.pod["metadata"]["namespace"] == namespace and watched.concerns(known):
            known.replan()
