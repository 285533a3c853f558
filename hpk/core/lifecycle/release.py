"""Decides whether a pod does useful work, so that one which does not can give its allocation back."""

from collections.abc import Collection, Iterator, Mapping

from hpk.core.lifecycle.actions import Observed
from hpk.model.plan import Container, Plan

USEFUL_RUN = 60  # A run that must be repeated counts as work only if it has lasted this long.


def is_busy(plan: Plan, observed: Mapping[str, Observed]) -> bool:
    """A run is never cut short for a release, since only its end tells whether it is part of a crash loop."""
    return any(observed[each.name].running or observed[each.name].starting for each in _workers(plan))


def last_work(plan: Plan, observed: Mapping[str, Observed], due: Collection[str]) -> float:
    """When the newest useful run has ended, or 0 if there is none. `due` are the containers that must run again."""
    runs = ((each.name, observed[each.name].run) for each in _workers(plan))
    enough = min(USEFUL_RUN, plan.release_after)
    return max(
        (
            run.finished_at
            for name, run in runs
            if run and run.finished_at and (name not in due or run.finished_at - run.started_at >= enough)
        ),
        default=0,
    )


def _workers(plan: Plan) -> Iterator[Container]:
    """Sidecars only serve the others. So does the container in which Argo waits for a step's own."""
    return (each for each in plan.containers if each.role != "sidecar" and each.argv[:2] != ("argoexec", "wait"))
