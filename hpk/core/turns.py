"""Decides whether a pod may stop now in order to continue in another job, so that replicas do not stop together."""

from collections.abc import Iterable, Sequence

from hpk.base.records import Json
from hpk.core.facts import PodFacts
from hpk.core.request.time_limits import controller_of
from hpk.core.terms import may_continue
from hpk.model.selectors import selects

_AT_ONCE = 0.25  # of a controller's pods, where no budget says otherwise; a Deployment's rollout has the same default


def may_stop(facts: PodFacts, everyone: Iterable[PodFacts], budgets: Iterable[Json]) -> bool:
    """A pod whose successor does not stand by yet may stop only if other replicas go on serving."""
    assert facts.pod
    about, has_successor = facts.pod["metadata"], _has_successor(facts)
    if not _serves(facts):
        return has_successor
    neighbours = [each for each in everyone if _is_alive(each) and _about(each)["namespace"] == about["namespace"]]
    own = [each for each in budgets if each["metadata"]["namespace"] == about["namespace"] and _covers(each, facts)]
    if own:
        return all(_allows(budget, neighbours, has_successor=has_successor) for budget in own)
    owner = controller_of(facts.pod).get("uid")
    replicas = [each for each in neighbours if owner and each.pod and controller_of(each.pod).get("uid") == owner]
    away = sum(each.leaving or (each.history.after is not None and not _serves(each)) for each in replicas)
    return away < max(int(len(replicas) * _AT_ONCE), 1) and (has_successor or sum(map(_serves, replicas)) > 1)


def gang_of(facts: PodFacts, everyone: Iterable[PodFacts]) -> list[PodFacts]:
    """The members that still run in the pod's allocation and would continue, the pod included if it does."""
    gang = facts.plan.gang if facts.plan else ""
    return [
        each
        for each in everyone
        if each.plan and each.plan.gang == gang and each.allocation == facts.allocation
        if not (each.outcome or each.deleted) and may_continue(each.plan, each.history)
    ]


def gang_may_stop(members: Sequence[PodFacts]) -> bool:
    return all(each.leaving or _has_successor(each) for each in members)


def _allows(budget: Json, neighbours: Sequence[PodFacts], *, has_successor: bool) -> bool:
    """The budget's own count lags behind the turns, and this kubelet's misses the pods of other Nodes."""
    status, covered = budget.get("status", {}), [each for each in neighbours if _covers(budget, each)]
    expected = max(status.get("expectedPods", 0), len(covered))
    healthy = min(status.get("currentHealthy", 0), expected - sum(not _serves(each) for each in covered))
    # No wait can satisfy a budget that spares no pod at all, since the limit will stop each of them.
    spare = healthy > status.get("desiredHealthy", expected)
    return (spare or healthy == expected) if has_successor else (spare and healthy > 1)


def _covers(budget: Json, facts: PodFacts) -> bool:
    selector = budget["spec"].get("selector")
    return selector is not None and selects(selector, _about(facts).get("labels", {}))


def _has_successor(facts: PodFacts) -> bool:
    return facts.handover.successor is not None and facts.handover.successor.stands_by


def _is_alive(facts: PodFacts) -> bool:
    return facts.pod is not None and not (facts.deleted or facts.final)


def _serves(facts: PodFacts) -> bool:
    conditions = facts.pod.get("status", {}).get("conditions", ()) if facts.pod else ()
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and facts.report is not None and not (facts.leaving or facts.stop or facts.outcome)


def _about(facts: PodFacts) -> Json:
    return facts.pod["metadata"] if facts.pod else {}
