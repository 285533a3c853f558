"""Decides what an agent must do next from the plan, the containers' states and the time, and judges probes."""

from collections.abc import Mapping
from dataclasses import replace

from hpk.base.backoff import longer
from hpk.base.frozen import frozen
from hpk.model.plan import Container, Plan, Probe
from hpk.model.report import Run

FIRST_BACKOFF = 10
LONGEST_BACKOFF = 300
BACKOFF_RESET = 600  # a run this long clears the back-off


@frozen
class Observed:
    run: Run | None = None
    starting: bool = False  # from the decision to start until the postStart hook has ended
    has_started: bool = False  # a run of it has passed its startup probe
    replaced: bool = False  # its run was stopped for a new image or size, so it restarts whatever its policy says
    unhealthy: bool = False  # its run was stopped by a probe, which is a failure whatever its exit code
    not_before: float = 0  # when its back-off ends

    @property
    def running(self) -> bool:
        return self.run is not None and self.run.finished_at is None

    @property
    def succeeded(self) -> bool:
        return self.run is not None and not self.running and self.run.exit_code == 0 and not self.replaced


@frozen
class Actions:
    start: str | None = None  # one at a time, since a postStart hook holds up the next container
    replace: tuple[str, ...] = ()  # running from an image that the plan no longer names
    due: tuple[str, ...] = ()  # all that should run, including those that are blocked or backing off
    initialized: bool = False
    complete: bool = False  # the pod has its result; stop what still runs
    wake_at: float | None = None


def next_actions(plan: Plan, observed: Mapping[str, Observed], now: float) -> Actions:
    main = [container for container in plan.containers if container.role == "main"]
    reached, initialized = _reached(plan, observed)
    failed_init = any(
        container.role == "init"
        and _is_done(container, observed[container.name])
        and not observed[container.name].succeeded
        for container in reached
    )
    if failed_init or all(_is_done(container, observed[container.name]) for container in main):
        return Actions(initialized=initialized, complete=True)

    due = [container for container in reached if _is_due(container, observed[container.name])]
    free = [container.name for container in due if container.blocked is None]
    busy = any(state.starting for state in observed.values())
    return Actions(
        start=None if busy else next((name for name in free if observed[name].not_before <= now), None),
        replace=tuple(container.name for container in reached if _is_outdated(container, observed[container.name])),
        due=tuple(container.name for container in due),
        initialized=initialized,
        wake_at=min((observed[name].not_before for name in free if observed[name].not_before > now), default=None),
    )


def must_end_first(plan: Plan, name: str) -> list[str]:
    """When a pod stops, a sidecar outlives the main containers and the sidecars that started after it."""
    container = plan.container(name)
    if container.role != "sidecar":
        return []
    later = plan.containers[plan.containers.index(container) + 1 :]
    return [other.name for other in later if other.role != "ephemeral"]


def restarts_regardless(container: Container, state: Observed) -> bool:
    """Whether its run is followed by another whatever the exit code, because the agent stopped it."""
    return state.replaced or (state.unhealthy and container.restart != "Never")


def needs_restart(running: Container, resized: Container) -> bool:
    """Whether a resource has changed whose resizePolicy is RestartContainer."""
    old, new = running.resources, resized.resources
    return any(
        old and new and (old.requests.get(name), old.limits.get(name)) != (new.requests.get(name), new.limits.get(name))
        for name in resized.restart_to_resize
    )


def next_backoff(previous: float | None, ran_for: float) -> float:
    """The wait before a restart: none after the first run, then 10 s, doubling to 5 min."""
    if previous is None or ran_for >= BACKOFF_RESET:
        return 0
    return longer(previous, FIRST_BACKOFF, LONGEST_BACKOFF)


def _reached(plan: Plan, observed: Mapping[str, Observed]) -> tuple[list[Container], bool]:
    """Return the containers whose turn has come, and whether the main ones are among them."""
    for index, container in enumerate(plan.containers):
        state = observed[container.name]
        if (container.role == "init" and not state.succeeded) or (
            container.role == "sidecar" and not state.has_started
        ):
            ephemeral = [other for other in plan.containers if other.role == "ephemeral"]
            return [*plan.containers[: index + 1], *ephemeral], False
    return list(plan.containers), True


def _is_due(container: Container, state: Observed) -> bool:
    if state.starting or state.running:
        return False
    if state.run is None or restarts_regardless(container, state) or container.restart == "Always":
        return True
    return container.restart == "OnFailure" and state.run.exit_code != 0


def _is_done(container: Container, state: Observed) -> bool:
    return not (state.starting or state.running or _is_due(container, state))


def _is_outdated(container: Container, state: Observed) -> bool:
    changed = state.run is not None and state.run.image_name != container.image_name
    return changed and state.running and not state.replaced


@frozen
class Tally:
    verdict: bool | None  # None until a threshold is reached
    last: bool | None = None
    streak: int = 0


def count(tally: Tally, probe: Probe, passed: bool) -> Tally:
    """Add one result of a probe. Its verdict changes once enough equal results have come in a row."""
    tally = replace(tally, last=passed, streak=tally.streak + 1 if passed == tally.last else 1)
    threshold = probe.success_threshold if passed else probe.failure_threshold
    return replace(tally, verdict=passed) if tally.streak >= threshold else tally
