"""Required pod affinity and anti-affinity between compute nodes.

Slurm picks a job's node only when it starts the job. So a pod that depends on where another one goes is held until
that one has a node, and replicas that repel each other pass through Slurm's queue one at a time.
"""

from collections.abc import Callable, Iterable, Mapping

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.request.selectors import HOSTNAME
from hpk.model.selectors import selects

_WAITING = "waiting for Slurm to give another pod its node, because of pod {}"
NamespaceLabels = Callable[[str], Mapping[str, str]]


class NoNodeError(HpkError):
    """The pod must wait for other pods. The message says why."""


@frozen
class Neighbour:
    """Another pod that has a job, or is about to."""

    pod: Json
    hosts: frozenset[str]  # empty while the job waits


@frozen
class Hosts:
    only: frozenset[str] = frozenset()  # if empty, any will do
    avoid: frozenset[str] = frozenset()


def required_terms(pod: Json, kind: str) -> list[Json]:
    """`kind` is podAffinity or podAntiAffinity."""
    terms = pod["spec"].get("affinity", {}).get(kind, {}).get("requiredDuringSchedulingIgnoredDuringExecution", ())
    return [term for term in terms if term["topologyKey"] == HOSTNAME]


def hosts_for(pod: Json, neighbours: Iterable[Neighbour], labels_of: NamespaceLabels) -> Hosts:
    """Raises NoNodeError."""
    only: set[str] = set()
    avoid: set[str] = set()
    has_company = False
    for other in neighbours:
        if repels(pod, other.pod, labels_of) or repels(other.pod, pod, labels_of):
            if not other.hosts:
                raise NoNodeError(_WAITING.format("anti-affinity"))
            avoid |= other.hosts
        elif attracts(pod, other.pod, labels_of):
            only |= other.hosts
            has_company = True
    # As in kube-scheduler, the first pod of a group that attracts its own kind may go anywhere.
    if required_terms(pod, "podAffinity") and not only - avoid:
        if has_company and not only:
            raise NoNodeError(_WAITING.format("affinity"))
        if only or not attracts(pod, pod, labels_of):
            raise NoNodeError("no compute node matches the pod's affinity rules")
    return Hosts(frozenset(only - avoid), frozenset(avoid))


def attracts(pod: Json, other: Json, labels_of: NamespaceLabels | None) -> bool:
    """Without `labels_of`, a namespace selector is taken to match."""
    terms = required_terms(pod, "podAffinity")
    return bool(terms) and all(_matches(term, pod, other, labels_of) for term in terms)


def repels(pod: Json, other: Json, labels_of: NamespaceLabels) -> bool:
    return any(_matches(term, pod, other, labels_of) for term in required_terms(pod, "podAntiAffinity"))


def _matches(term: Json, owner: Json, other: Json, labels_of: NamespaceLabels | None) -> bool:
    namespace, selector = other["metadata"]["namespace"], term.get("namespaceSelector")
    listed = term.get("namespaces") or ([] if selector is not None else [owner["metadata"]["namespace"]])
    if namespace not in listed and (selector is None or (labels_of and not selects(selector, labels_of(namespace)))):
        return False
    return "labelSelector" in term and selects(term["labelSelector"], other["metadata"].get("labels", {}))
