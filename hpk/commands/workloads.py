"""What `hpk up`, `hpk run` and `hpk status` read from pods and from the workloads that own them."""

import asyncio
from collections.abc import Collection

from hpk.base.records import Json
from hpk.core.request.time_limits import controller_of
from hpk.kube.api import Api, path_of

STARTING = ("ContainerCreating", "PodInitializing")  # These reasons have a message only if something is missing.
KINDS = {
    "Deployment": "apps/v1/deployments",
    "StatefulSet": "apps/v1/statefulsets",
    "DaemonSet": "apps/v1/daemonsets",
    "ReplicaSet": "apps/v1/replicasets",
    "ReplicationController": "replicationcontrollers",
    "Job": "batch/v1/jobs",
    "CronJob": "batch/v1/cronjobs",
    "Pod": "pods",
}


async def to_resubmit(api: Api, adopted: Collection[str]) -> list[str]:
    """A line for each workload that wants more pods than those whose jobs are adopted."""
    lists = await asyncio.gather(*(api.request("GET", path_of(resource)) for resource in KINDS.values()))
    objects = [(kind, item) for kind, found in zip(KINDS, lists, strict=True) for item in found["items"]]
    parents = {item["metadata"]["uid"]: controller_of(item).get("uid", "") for _, item in objects}
    covered = dict.fromkeys(parents, 0)
    for uid in adopted:
        for holder in (uid, parents.get(uid, ""), parents.get(parents.get(uid, ""), "")):
            covered[holder] = covered.get(holder, 0) + 1
    lines = []
    for kind, item in objects:
        meta, missing = item["metadata"], _wanted(kind, item) - covered[item["metadata"]["uid"]]
        if missing > 0 and parents[meta["uid"]] not in parents and "deletionTimestamp" not in meta:
            detail = f"on the schedule {item['spec']['schedule']}" if kind == "CronJob" else f"{missing} pod(s)"
            lines.append(f"{kind} {meta['namespace']}/{meta['name']}: {detail}")
    return lines


def _wanted(kind: str, item: Json) -> int:
    spec, status = item["spec"], item.get("status", {})
    if kind == "Pod":
        return int(status.get("phase") == "Pending")
    if spec.get("suspend") or (kind == "Job" and job_outcome(item)):
        return 0
    if kind == "Job":
        return int(spec.get("completions", spec.get("parallelism", 1)) - status.get("succeeded", 0))
    return int(spec.get("replicas", 1))


def job_outcome(job: Json) -> str:
    """Complete or Failed, or an empty text if the Job has not ended."""
    reached = {entry["type"] for entry in job.get("status", {}).get("conditions", ()) if entry["status"] == "True"}
    return next((outcome for outcome in ("Complete", "Failed") if outcome in reached), "")


def why(pod: Json) -> tuple[str, str]:
    """The reason and the message that best explain a pod that is not simply running."""
    status = pod["status"]
    states = [entry["state"] for key in ("initContainerStatuses", "containerStatuses") for entry in status.get(key, ())]
    sources = [
        status,
        *(entry for entry in status.get("conditions", ()) if entry["type"] == "PodScheduled"),
        *(state["terminated"] for state in states if state.get("terminated", {}).get("exitCode")),
        *(state["waiting"] for state in states if "waiting" in state),
    ]
    return next(((source["reason"], source.get("message", "")) for source in sources if source.get("reason")), ("", ""))
