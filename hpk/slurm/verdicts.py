"""Why Slurm ended a job, or keeps it waiting."""

import re

from hpk.model.cause import Cause

_BY_STATE = {
    "TIMEOUT": "TimeLimit",
    "DEADLINE": "TimeLimit",
    "CANCELLED": "Cancelled",
    "PREEMPTED": "Preempted",
    "NODE_FAIL": "NodeFailure",
    "BOOT_FAIL": "NodeFailure",
    "OUT_OF_MEMORY": "OutOfMemory",
}
_MESSAGES = {
    "TimeLimit": "Slurm job {} reached its time limit",
    "Cancelled": "Slurm job {} was cancelled",
    "Preempted": "Slurm job {} was preempted",
    "NodeFailure": "a node of Slurm job {} failed",
    "OutOfMemory": "Slurm job {} exceeded its memory limit",
}
# What slurmstepd writes to the job's output. It is all that is left of a job that slurmctld has forgotten.
_OVER_MEMORY = re.compile(r"exceeded (?:virtual )?memory limit \(|Exceeded job memory limit")
_BY_OUTPUT = (
    (re.compile(r"\*\*\* .* DUE TO TIME LIMIT"), "TimeLimit"),
    (re.compile(r"\*\*\* .* DUE TO (?:PREEMPTION|JOB REQUEUE)"), "Preempted"),
    (re.compile(r"\*\*\* .* DUE TO NODE FAILURE|srun: error: Node failure on"), "NodeFailure"),
    (re.compile(r"Detected \d+ oom.kill event"), "OutOfMemory"),
    (re.compile(r"\*\*\* .* CANCELLED AT"), "Cancelled"),
)
_NEVER = re.compile(
    r"Partition(?:TimeLimit|NodeLimit|Config)|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit|QOSMin\w+"
    r"|(?:Account|QOS)NotAllowed|(?:Assoc|QOS)Max\w+Per(?:Job|Node)(?:Limit)?|launch.failed.requeued.held"
    r"|Job's (?:account|QOS) not permitted to use this partition.*"
)


def verdict(job_id: str, state: str, output: str) -> Cause | None:
    """None if the job ended by itself. `state` is empty if Slurm no longer knows it."""
    reason = _BY_STATE.get(state)
    if job_id:  # A twin writes to the same output, so its notices are dropped.
        output = re.sub(rf"\*\*\* (?:JOB|STEP) (?!{re.escape(job_id)} ).*", "", output)
    if state in ("", "CANCELLED", "FAILED") and _OVER_MEMORY.search(output):
        reason = "OutOfMemory"  # without cgroups, Slurm enforces the limit by cancelling the job
    elif not state:
        reason = next((reason for pattern, reason in _BY_OUTPUT if pattern.search(output)), None)
    return Cause(reason, _MESSAGES[reason].format(job_id)) if reason else None


def never_starts(reason: str) -> bool:
    """Whether a job that waits for this reason would wait for ever."""
    return bool(_NEVER.fullmatch(reason))


def lacks_nodes(reason: str) -> bool:
    """Whether a job waits because the nodes that could run it are down, drained or reserved."""
    return reason.startswith(("ReqNodeNotAvail", "Nodes required for job are", "NodeDown"))


def with_advice(message: str) -> str:
    """Adds to Slurm's message the setting that most often causes it."""
    if "MaxWall" in message:
        return f"{message}; ask for less time, with slurm.time or the pod's annotations"
    if "Invalid account" in message or ("accounting/QOS policy" in message and "QOSM" not in message):
        return f"{message}; a missing or wrong slurm.account can cause this"
    return message
