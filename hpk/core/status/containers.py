"""One container's entry in a pod's status."""

from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.model.cause import Cause
from hpk.model.plan import Role
from hpk.model.report import ContainerReport, Run

_UNKNOWN = "ContainerStatusUnknown"


def container_status(uid: str, role: Role, spec: Json, report: ContainerReport, idle: Cause, before: Json) -> Json:
    """`idle` is why it waits if the report gives no reason, and `before` is its entry in the pod's present status."""
    run, waiting = report.run, report.waiting
    status: Json = {"name": spec["name"], "ready": False, "started": False}
    if mounts := spec.get("volumeMounts"):
        status["volumeMounts"] = [_mount(mount) for mount in mounts]
    if run is None:
        return status | {
            "image": spec["image"],
            "imageID": "",
            "restartCount": before.get("restartCount", 0),
            "state": _waiting(waiting or idle),
            "lastState": before.get("lastState", {}),
        }
    identity = f"hpk://{uid}-{spec['name']}"
    status |= {
        "image": run.image_name,
        "imageID": run.image_id,
        "containerID": f"{identity}-{run.attempt}",
        "restartCount": run.attempt,
        "state": _state(identity, run),
        "lastState": _state(identity, report.previous) if report.previous else {},
    }
    if report.resources:
        status["resources"] = {key: amounts for key, amounts in vars(report.resources).items() if amounts}
        if report.resources.requests:
            status["allocatedResources"] = report.resources.requests
    if not report.previous and run.attempt:  # its earlier runs were in another job
        status["lastState"] = before.get("lastState", {})
    if run.finished_at is None:
        status |= {"started": report.started, "ready": report.ready and role in ("main", "sidecar")}
    elif waiting:
        status |= {"state": _waiting(waiting), "lastState": status["state"]}
    else:
        status["ready"] = role == "init" and run.exit_code == 0
    return status


def ended(status: Json, reason: str, now: float, *, reached: bool, stopped: bool = False) -> Json:
    """The entry once the pod is over. Only a container whose turn to start was never `reached` still waits.

    kubectl shows a container's reason in the place of the pod's. So the pod's `reason`, if there is one, goes to each
    container that was `stopped`, was killed or never ran.
    """
    state = status["state"]
    if reason and (run := state.get("terminated")) and run["reason"] in ("Completed", "Error"):
        cut_short = stopped or run["exitCode"] in (137, 143)
        return status | {"state": {"terminated": run | {"reason": reason}}} if cut_short else status
    if "terminated" in state or not (reached or "running" in state):
        return status
    if "waiting" in state and status["lastState"]:
        return ended(status | {"state": status["lastState"], "lastState": {}}, reason, now, reached=True, stopped=True)
    out_of_memory = "running" in state and reason == "OutOfMemory"
    terminated: Json = {"exitCode": 137, "reason": "OOMKilled" if out_of_memory else reason or _UNKNOWN}
    if "running" in state:
        terminated |= {"message": "The job ended while the container was running", "finishedAt": timestamp(now)}
        terminated |= state["running"]
    else:
        terminated["message"] = "The container had not started when the pod ended"
    return status | {"state": {"terminated": terminated}, "ready": False, "started": False}


def suspended(status: Json, cause: Cause | None, now: float) -> Json:
    """The entry of a container that will run again in another job."""
    has_run = "waiting" not in status["state"]
    last = ended(status, "", now, reached=True)["state"] if has_run else status["lastState"]
    state = _waiting(cause or Cause("ContainerCreating"))
    return status | {"state": state, "lastState": last, "ready": False, "started": False}


def has_ended_for_good(status: Json, role: Role, policy: str) -> bool:
    """If the API server has seen such an entry, it refuses any later one in which the container is not terminated."""
    run = status.get("state", {}).get("terminated")
    if not run or role == "sidecar":
        return False
    return role == "ephemeral" or policy == "Never" or (policy == "OnFailure" and run["exitCode"] == 0)


def _mount(mount: Json) -> Json:
    read_only = {"readOnly": True, "recursiveReadOnly": "Disabled"} if mount.get("readOnly") else {}
    return {"name": mount["name"], "mountPath": mount["mountPath"]} | read_only


def _waiting(cause: Cause) -> Json:
    return {"waiting": {"reason": cause.reason} | ({"message": cause.message} if cause.message else {})}


def _state(identity: str, run: Run) -> Json:
    if run.finished_at is None:
        return {"running": {"startedAt": timestamp(run.started_at)}}
    terminated = {
        "exitCode": run.exit_code,
        "reason": run.reason,
        "startedAt": timestamp(run.started_at),
        "finishedAt": timestamp(run.finished_at),
        "containerID": f"{identity}-{run.attempt}",
    }
    return {"terminated": terminated | ({"message": run.message} if run.message else {})}
