"""Knows on which compute nodes the pods are, for pod affinity, and wakes the pods that wait for others."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from hpk.base.records import Json
from hpk.core.request.affinity import Hosts, Neighbour, attracts, hosts_for, required_terms
from hpk.core.request.gangs import SPLIT
from hpk.core.request.job import JobRequest
from hpk.core.request.parallel import is_parallel
from hpk.core.request.placement import DOES_NOT_FIT
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.kubelet.inputs import triggers
from hpk.model.site import host_set

CHECK_EVERY = 0.5
CHECKS = 10  # waiting pods in one round, since each check walks over all pods


def _awaits_node(known: KnownPod) -> bool:
    """One that will get no node as it stands must hold up neither its mended replacement nor the rest of its gang."""
    if not (job := known.job):
        return not known.backs_off
    return job.phase != "ended" and not (job.cause and job.cause.reason in ("SlurmRefused", DOES_NOT_FIT, SPLIT))


class Neighbours:
    def __init__(self, deps: Dependencies, mates: Callable[[str], Collection[str]]) -> None:
        """`mates` gives the members of a pod's gang. The gang's one job sees to their affinity to each other."""
        self._deps, self._mates = deps, mates
        self._repelling: set[str] = set()  # pods with an anti-affinity, which binds the other pods too
        self._admitted: dict[str, JobRequest] = {}
        self._waiting: dict[str, Callable[[], bool]] = {}  # each with a test of whether to plan it again
        self._checking = False

    def start(self) -> None:
        self._deps.pods.listen(self._on_pod)

    def hosts(self, pod: Json) -> Hosts:
        """Raises NoNodeError. Nothing may be awaited between this and `admit`, or two pods could pass each other."""
        if self._deps.info.backend == "local":
            return Hosts()
        has_rules = required_terms(pod, "podAffinity") or required_terms(pod, "podAntiAffinity")
        uids = self._deps.known if has_rules else self._repelling
        mates = self._mates(pod["metadata"]["uid"]) if uids else ()
        if has_rules and any(attracts(pod, self._deps.known[uid].pod, None) for uid in mates):
            pod = pod | {"spec": pod["spec"] | {"affinity": pod["spec"]["affinity"] | {"podAffinity": {}}}}
        others = (uid for uid in uids if uid not in mates)
        return hosts_for(pod, self._neighbours(others, pod["metadata"]["uid"]), self._labels_of)

    def admit(self, uid: str, request: JobRequest) -> None:
        """The pod is about to get a job."""
        self._admitted[uid] = request
        self._waiting.pop(uid, None)

    def hold(self, uid: str, has_news: Callable[[], bool]) -> None:
        self._waiting[uid] = has_news
        if not self._checking:
            self._checking = True
            self._deps.spawn(self._check())

    def release(self, uid: str) -> None:
        self._admitted.pop(uid, None)
        self._waiting.pop(uid, None)

    async def _check(self) -> None:
        while self._waiting:
            await asyncio.sleep(CHECK_EVERY)
            for uid in list(self._waiting)[:CHECKS]:
                has_news = self._waiting.pop(uid)
                if has_news():
                    triggers.inputs_changed(self._deps, [uid])
                else:
                    self._waiting[uid] = has_news
        self._checking = False

    def _neighbours(self, uids: Iterable[str], own: str) -> Iterator[Neighbour]:
        for uid in uids:
            known, request = self._deps.known.get(uid), self._admitted.get(uid)
            if uid == own or not known or known.over or not (request or known.job):
                continue
            job, report = known.job, known.report
            if known.successor:
                yield Neighbour(known.pod, host_set(known.successor.node))
            hosts = host_set(job.node) if job else frozenset()
            # The report comes before the next poll of Slurm, but names only the first node.
            if not hosts and report and not (request and is_parallel(request)):
                hosts = frozenset([report.node])
            if not hosts and request and len(request.only_hosts) == 1:
                hosts = frozenset(request.only_hosts)
            if hosts or _awaits_node(known):
                yield Neighbour(known.pod, hosts)

    def _labels_of(self, name: str) -> Mapping[str, str]:
        namespace = self._deps.informer("namespaces").get("", name)
        return namespace["metadata"].get("labels", {}) if namespace else {}

    def _on_pod(self, old: Json | None, new: Json | None) -> None:
        if new and required_terms(new, "podAntiAffinity"):
            self._repelling.add(new["metadata"]["uid"])
        elif old and not new:
            self._repelling.discard(old["metadata"]["uid"])
