"""A pod's status, as a pure function of what is known of it."""

import math
from collections.abc import Mapping
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.core.podspec.resources import container_resources
from hpk.core.podspec.sources import containers_of
from hpk.core.status.containers import container_status, ended, has_ended_for_good, suspended
from hpk.core.status.outcome import AGENT_LOST, Outcome
from hpk.model.cause import Cause
from hpk.model.plan import Role
from hpk.model.report import DEADLINE, SCRATCH_PURGED, SHUTDOWN, TERMINATED, TIME_LIMIT, ContainerReport, Report

FINAL_PHASES = ("Succeeded", "Failed")
_LISTS: dict[Role, str] = {
    "init": "initContainerStatuses",
    "sidecar": "initContainerStatuses",
    "main": "containerStatuses",
    "ephemeral": "ephemeralContainerStatuses",
}
# Failures that were not the pod's doing, with the reason that Kubernetes gives the nearest case of its own.
_DISRUPTIONS = {
    "Preempted": "PreemptionByScheduler",
    "NodeFailure": "DeletionByTaintManager",
    **dict.fromkeys(
        (TIME_LIMIT, TERMINATED, SHUTDOWN, AGENT_LOST, SCRATCH_PURGED, "Cancelled", "BudgetExhausted"),
        "TerminationByKubelet",
    ),
}
QUEUED = "Queued"
ORDINARY_WAITS = ("SlurmPending", "JobCap", "SubmissionPaced", "PoolFull", "PoolStarting")  # These need no action.
_AS_A_KUBELET = (
    DEADLINE.reason,
    "Evicted",
)  # failures that a kubelet has too, and does not show in a container's state
_INITIALIZING = "PodInitializing"
_RESIZE_PENDING, _RESIZING = "PodResizePending", "PodResizeInProgress"
_DERIVED = ("reason", "message", *_LISTS.values())


@frozen
class StatusFacts:
    host_ip: str  # until the pod has a node
    report: Report | None = None
    blocked: Mapping[str, Cause] = field(default_factory=dict)  # by container, for the time before a report
    waiting: Cause | None = None  # why the pod as a whole has not begun
    outcome: Outcome | None = None
    resumes: bool = False  # its job is over, but it will get another
    seen_at: float = math.inf  # when the kubelet took the pod on, which can be well before its first status
    paused: Cause | None = None  # Slurm has stopped its processes, so they answer neither probes nor clients
    queued: bool = False  # It has a job that has not begun.
    resize: Cause | None = None  # why the pod has not been granted the resources of its spec: Infeasible or Deferred
    leaving: Cause | None = None  # Its containers are being stopped, or have been, to run again in another job.
    uncounted: int = 0  # restarts that the restart counts leave out


def pod_status(pod: Json, facts: StatusFacts, now: float) -> Json:
    """The whole status. What others own, such as the QoS class and their conditions, is kept."""
    before, report = pod.get("status", {}), facts.report
    entries = _entries(pod, facts, now)
    phase = _phase(entries, facts, before.get("phase", ""))
    status = {key: value for key, value in before.items() if key not in _DERIVED}
    start = min(now, facts.seen_at, report.started_at if report else now)
    status |= {"phase": phase, "startTime": before.get("startTime") or timestamp(start)}
    if generation := pod["metadata"].get("generation"):
        status["observedGeneration"] = generation
    for role, entry in entries:
        status.setdefault(_LISTS[role], []).append(entry)
    # kubectl shows "Init:0/1" in the place of any reason while an init container has an entry.
    if _slurm_reason(facts) and all(map(_is_blank, status.get(_LISTS["init"], ()))):
        status.pop(_LISTS["init"], None)
    for key in {_LISTS["main"], _LISTS["ephemeral"]} & status.keys():  # a kubelet keeps only init containers in order
        status[key].sort(key=lambda entry: entry["name"])

    host_ip = (report and report.host_ip) or facts.host_ip
    status |= {"hostIP": host_ip, "hostIPs": [{"ip": host_ip}]}
    if facts.resumes and not facts.leaving:
        status = {key: value for key, value in status.items() if key not in ("podIP", "podIPs")}
    elif report and report.pod_ip:
        status |= {"podIP": report.pod_ip, "podIPs": [{"ip": report.pod_ip}]}

    if cause := facts.outcome.failure if facts.outcome else facts.waiting:
        status |= {key: text for key, text in (("reason", cause.reason), ("message", cause.message)) if text}
    ours = _conditions(pod, entries, phase, facts) + _resize_conditions(pod, facts)
    if generation:
        ours = [condition | {"observedGeneration": generation} for condition in ours]
    status["conditions"] = _merged(before.get("conditions", []), ours, now)
    return status


def _slurm_reason(facts: StatusFacts) -> str:
    """What kubectl should show, if the pod waits or has failed for a reason that a kubelet would not have."""
    if cause := facts.outcome.failure if facts.outcome else facts.waiting:
        return QUEUED if cause.reason in ORDINARY_WAITS else "" if cause.reason in _AS_A_KUBELET else cause.reason
    return QUEUED if facts.queued and not facts.outcome else ""


def _is_blank(entry: Json) -> bool:
    """Whether a container's entry says only that it has not begun."""
    return entry["state"].get("waiting", {}).get("reason") == _INITIALIZING and not entry["lastState"]


def has_run(pod: Json) -> bool:
    """Whether the status in the API shows that a container is running or has ended."""
    status = pod.get("status", {})
    return any("waiting" not in entry["state"] for key in set(_LISTS.values()) for entry in status.get(key, ()))


def _entries(pod: Json, facts: StatusFacts, now: float) -> list[tuple[Role, Json]]:
    report, status = facts.report, pod.get("status", {})
    before = {entry["name"]: entry for key in set(_LISTS.values()) for entry in status.get(key, ())}
    has_init = bool(pod["spec"].get("initContainers"))
    usual, shown = _INITIALIZING if has_init else "ContainerCreating", _slurm_reason(facts)
    message = facts.waiting.message if facts.waiting else ""
    entries: list[tuple[Role, Json]] = []
    for role, spec in containers_of(pod):
        name = spec["name"]
        known = _known(name, facts, has_turn=not (has_init and entries))
        # An init container that has run keeps its entry, so the reason must show there.
        tells = role == "main" or bool(before.get(name, {}).get("lastState"))
        idle = Cause(shown if shown and tells else usual, message)
        entry = container_status(pod["metadata"]["uid"], role, spec, known, idle, before.get(name, {}))
        if known.run is None and "waiting" not in before.get(name, {}).get("state", {"waiting": None}):
            entry = before[name]  # The report is lost or late, and the status that was made from it still holds.
        if (facts.paused or facts.leaving) and role != "init":
            entry = entry | {"ready": False}
        if facts.uncounted and known.run:
            counted = max(known.run.attempt - facts.uncounted, before.get(name, {}).get("restartCount", 0))
            entry = entry | {"restartCount": counted}
        if has_ended_for_good(before.get(name, {}), role, pod["spec"].get("restartPolicy", "Always")):
            entry = entry if "terminated" in entry["state"] else before[name]  # An init container runs in each job.
        elif _waits_for_next_job(entry, role, facts):
            entry = suspended(entry, facts.leaving, now)
        if facts.outcome:
            reached = bool(entry["lastState"]) or (
                role == "main" and (not has_init or bool(report and report.initialized))
            )
            entry = ended(entry, shown, now, reached=reached, stopped=bool(known.run and known.run.stopped))
        entries.append((role, entry))
    return entries


def _waits_for_next_job(entry: Json, role: Role, facts: StatusFacts) -> bool:
    run = entry["state"].get("terminated")
    if not facts.leaving:
        return facts.resumes
    if run and (role == "ephemeral" or (role == "init" and run["exitCode"] == 0)):
        return False
    return facts.resumes or run is not None


def _known(name: str, facts: StatusFacts, *, has_turn: bool) -> ContainerReport:
    """The container's report. Before there is one, only those that start first (`has_turn`) show what blocks them."""
    if not facts.report:
        return ContainerReport(name, waiting=facts.blocked.get(name) if has_turn else None)
    known = facts.report.container(name)
    # A container is not running, for Kubernetes, until its postStart hook has ended.
    return ContainerReport(name) if known.in_hook and not (known.previous or facts.outcome) else known


def _phase(entries: list[tuple[Role, Json]], facts: StatusFacts, before: str) -> str:
    main = [entry for role, entry in entries if role == "main"]
    if facts.resumes and not facts.leaving:
        return "Pending"
    if facts.outcome:
        clean = all(entry["state"].get("terminated", {}).get("exitCode") == 0 for entry in main)
        return "Succeeded" if clean and not facts.outcome.failure else "Failed"
    return "Running" if before == "Running" or all("containerID" in entry for entry in main) else "Pending"


def _conditions(pod: Json, entries: list[tuple[Role, Json]], phase: str, facts: StatusFacts) -> list[Json]:
    report = facts.report
    live = bool(report and report.pod_ip) and not (facts.outcome or facts.resumes)
    sandbox = _condition("PodReadyToStartContainers", live, None if live or facts.outcome else facts.waiting)

    incomplete = [
        entry["name"]
        for role, entry in entries
        if (role == "init" and not entry["ready"]) or (role == "sidecar" and not entry["started"])
    ]
    if phase == "Succeeded":
        initialized = _condition("Initialized", True, Cause("PodCompleted"))
    elif incomplete and (facts.resumes or not (report and report.initialized)):
        cause = Cause("ContainersNotInitialized", f"containers with incomplete status: [{' '.join(incomplete)}]")
        initialized = _condition("Initialized", False, cause)
    else:
        initialized = _condition("Initialized", True)

    unready = facts.paused or facts.leaving or _unready(entries, phase)
    gated = unready or _closed_gates(pod)
    conditions = [
        sandbox,
        initialized,
        _condition("Ready", gated is None, gated),
        _condition("ContainersReady", unready is None, unready),
        _condition("PodScheduled", True),
    ]
    failure = facts.outcome.failure if facts.outcome else None
    if failure and failure.reason in _DISRUPTIONS:
        conditions.append(_condition("DisruptionTarget", True, Cause(_DISRUPTIONS[failure.reason], failure.message)))
    return conditions


def _resize_conditions(pod: Json, facts: StatusFacts) -> list[Json]:
    if facts.outcome or facts.resumes:
        return []
    conditions = [_condition(_RESIZE_PENDING, True, facts.resize)] if facts.resize else []
    known = [(facts.report.container(spec["name"]), spec) for _, spec in containers_of(pod)] if facts.report else []
    if errors := [each.resize_error for each, _ in known if each.resize_error]:
        conditions.append(_condition(_RESIZING, True, Cause("Error", "; ".join(errors))))
    elif not facts.resize and any(each.resources not in (None, container_resources(spec)) for each, spec in known):
        conditions.append(_condition(_RESIZING, True))
    return conditions


def _unready(entries: list[tuple[Role, Json]], phase: str) -> Cause | None:
    if phase in FINAL_PHASES:
        return Cause("PodCompleted" if phase == "Succeeded" else "PodFailed")
    names = [entry["name"] for role, entry in entries if role in ("main", "sidecar") and not entry["ready"]]
    return Cause("ContainersNotReady", f"containers with unready status: [{' '.join(names)}]") if names else None


def _closed_gates(pod: Json) -> Cause | None:
    held = {condition["type"]: condition["status"] for condition in pod.get("status", {}).get("conditions", ())}
    problems = [
        f'the status of pod readiness gate "{gate}" is not "True", but {held[gate]}'
        if gate in held
        else f'corresponding condition of pod readiness gate "{gate}" does not exist.'
        for gate in (entry["conditionType"] for entry in pod["spec"].get("readinessGates", ()))
        if held.get(gate) != "True"
    ]
    return Cause("ReadinessGatesNotReady", ", ".join(problems)) if problems else None


def _condition(kind: str, holds: bool, cause: Cause | None = None) -> Json:
    details = {"reason": cause.reason, "message": cause.message} if cause else {}
    return {"type": kind, "status": str(holds)} | {key: text for key, text in details.items() if text}


def _merged(before: list[Json], ours: list[Json], now: float) -> list[Json]:
    old = {condition["type"]: condition for condition in before}
    merged = []
    for condition in ours:
        last = old.pop(condition["type"], {})
        since = last.get("lastTransitionTime") if last.get("status") == condition["status"] else None
        merged.append(condition | {"lastProbeTime": None, "lastTransitionTime": since or timestamp(now)})
    return [*(each for kind, each in old.items() if kind not in (_RESIZE_PENDING, _RESIZING)), *merged]
