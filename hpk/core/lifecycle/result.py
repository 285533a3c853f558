"""The status with which a pod's job ends, so that Slurm's records and dependencies agree with the pod's phase."""

from hpk.model.plan import Plan
from hpk.model.report import CONTINUING, Report


def job_status(plan: Plan, report: Report) -> int:
    """0 if the pod has succeeded. Else the code of its first container that failed, or 1 if it failed otherwise."""
    if report.failure and report.failure.reason == CONTINUING:
        return 0  # Nothing has gone wrong, and Slurm should not mail the user that it has.
    succeeded = report.failure is None
    for container in plan.containers:
        if container.role in ("init", "main"):
            run = report.container(container.name).run
            if run is None or run.finished_at is None:
                succeeded = False
            elif run.exit_code:
                return run.exit_code if 0 < run.exit_code < 256 else 1
    return 0 if succeeded else 1
