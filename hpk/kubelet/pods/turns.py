"""Gathers what hpk.core.turns needs in order to let one pod after another move to its next job."""

from collections.abc import Callable, Iterable

from hpk.core import turns
from hpk.core.facts import PodFacts
from hpk.kubelet.dependencies import Dependencies


class Turns:
    """No method awaits, so two pods cannot take the same turn. The turns themselves are kept in the pods' facts."""

    def __init__(self, deps: Dependencies, everyone: Callable[[], Iterable[PodFacts]]) -> None:
        self._deps, self._everyone = deps, everyone

    def ask(self, facts: PodFacts) -> list[PodFacts]:
        """The pods that may stop now: none, this one, or its whole gang."""
        if self._deps.unread:  # A pod that is not known yet may be in the middle of its turn.
            return []
        if facts.plan and facts.plan.gang:
            members = turns.gang_of(facts, self._everyone())
            return members if turns.gang_may_stop(members) else []
        budgets = self._deps.informer("policy/v1/poddisruptionbudgets")
        known = budgets.synced.is_set() or budgets.error  # A joined cluster may not let them be read.
        return [facts] if known and turns.may_stop(facts, self._everyone(), budgets.objects.values()) else []

    def gang_runs(self, facts: PodFacts) -> bool:
        return bool(facts.plan and facts.plan.gang and turns.gang_of(facts, self._everyone()))

    def is_routed(self, uid: str) -> bool:
        """Whether a Service still gives new connections to the pod."""
        return any(
            endpoint.get("targetRef", {}).get("uid") == uid and endpoint.get("conditions", {}).get("serving", True)
            for each in self._deps.informer("discovery.k8s.io/v1/endpointslices").objects.values()
            for endpoint in each.get("endpoints") or ()
        )
