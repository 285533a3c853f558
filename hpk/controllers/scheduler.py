"""The pass-through scheduler.

Until a pod has a pod affinity or a ReadWriteOncePod claim, it watches only unbound pods, so its cost does not grow with
those that run or queue.
"""

import asyncio
import collections
import contextlib
import logging
import time

from hpk.backends.pacing import Bucket
from hpk.base.records import Json
from hpk.base.tasks import now
from hpk.base.times import timestamp
from hpk.controllers import events
from hpk.controllers.placement import best_volume, claim_names, objection
from hpk.core.podspec.sources import is_anothers_claim
from hpk.core.request.affinity import attracts, required_terms
from hpk.core.request.groups import names_a_pod_group
from hpk.kube.api import MERGE, STRATEGIC, Api, ApiError, path_of
from hpk.kube.informer import Informer, Key

log = logging.getLogger(__name__)

WORKERS = 8
EVENT_GAP, EVENTS_AT_ONCE, EVENTS_QUEUED = 0.25, 30, 2000
_NAMING = "namespace", "name", "uid"
PROMISE_SECONDS = 30  # for a pod that was bound to show among the bound ones
# Gangs do the work of Volcano and of the coscheduling plugin, so their pods are this scheduler's too.
NAMES = ("default-scheduler", "volcano", "scheduler-plugins-scheduler")
SELECTED_NODE = "volume.kubernetes.io/selected-node"


class UnschedulableError(Exception):
    """The message says why."""


class PodScheduler:
    def __init__(self, api: Api, node_name: str) -> None:
        self._api, self._node_name = api, node_name
        self._pods = Informer(api, path_of("pods"), fields="spec.nodeName=")
        self._nodes = Informer(api, path_of("nodes"))
        self._claims = Informer(api, path_of("persistentvolumeclaims"))
        self._volumes = Informer(api, path_of("persistentvolumes"))
        self._classes = Informer(api, path_of("storage.k8s.io/v1/storageclasses"))
        self._bound: Informer | None = None  # It starts with the first pod that depends on others.
        self._lonely: set[Key] = set()  # those that must be near another, while there is no other
        self._promised: dict[Key, str] = {}  # by ReadWriteOncePod claim, the UID of a pod that is being bound
        self._tasks = asyncio.TaskGroup()
        self._queue: asyncio.Queue[Key] = asyncio.Queue()
        self._scheduled: asyncio.Queue[tuple[Json, str]] = asyncio.Queue(EVENTS_QUEUED)
        self._queued: set[Key] = set()
        self._users: dict[Key, set[Key]] = collections.defaultdict(set)  # the unbound pods that name each claim

    async def run(self) -> None:
        informers = (self._pods, self._nodes, self._claims, self._volumes, self._classes)
        self._pods.listen(self._pod_changed)
        self._nodes.listen(self._node_changed)
        self._claims.listen(self._claim_changed)
        self._volumes.listen(self._storage_changed)
        self._classes.listen(self._storage_changed)
        async with self._tasks as tasks:
            for informer in informers:
                tasks.create_task(informer.run())
            for informer in informers:
                await informer.synced.wait()
            tasks.create_task(self._announce())
            for _ in range(WORKERS):
                tasks.create_task(self._work())

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        pod = new or old or {}
        key = _key(pod)
        for claim in ((key[0], name) for name in claim_names(pod)):
            self._users[claim].add(key) if new else self._users[claim].discard(key)
            if not self._users[claim]:
                del self._users[claim]
        if new:
            self._enqueue(key)
        else:
            self._lonely.discard(key)

    def _bound_pod_changed(self, old: Json | None, new: Json | None) -> None:
        if not (old and new):
            self._release_claims(new or old or {})
        if new and (not old or old["metadata"].get("labels") != new["metadata"].get("labels")):
            pods = ((key, self._pods.get(*key)) for key in self._lonely)
            self._enqueue(*(key for key, pod in pods if pod and attracts(pod, new, None)))

    def _release_claims(self, pod: Json) -> None:
        """The pod needs no promise any more, since it shows among the bound pods, has gone, or was never bound."""
        for claim in ((pod["metadata"]["namespace"], name) for name in claim_names(pod)):
            if self._promised.get(claim) == pod["metadata"]["uid"]:
                del self._promised[claim]
            self._enqueue(*self._users.get(claim, ()))

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        before, after = (
            node and (node["spec"], *map(node["metadata"].get, ("labels", "annotations"))) for node in (old, new)
        )
        if before != after:
            self._enqueue(*self._pods.objects)

    def _claim_changed(self, old: Json | None, new: Json | None) -> None:
        self._enqueue(*self._users.get(_key(new or old or {}), ()))

    def _storage_changed(self, old: Json | None, new: Json | None) -> None:
        holder = (new or {}).get("spec", {}).get("claimRef")
        claims = [(holder.get("namespace", ""), holder.get("name", ""))] if holder else self._users
        self._enqueue(*(pod for claim in claims for pod in self._users.get(claim, ())))

    def _enqueue(self, *keys: Key) -> None:
        for key in keys:
            if key not in self._queued:
                self._queued.add(key)
                self._queue.put_nowait(key)

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._queued.discard(key)
            pod = self._pods.get(*key)
            if not pod or pod["spec"].get("schedulingGates") or pod["metadata"].get("deletionTimestamp"):
                continue
            if pod["spec"]["schedulerName"] not in NAMES and not names_a_pod_group(pod):
                continue
            try:
                await self._schedule(pod)
            except ApiError as error:
                if error.status not in (404, 409) and "is being terminated" not in str(error):
                    log.warning("scheduling %s: %s", "/".join(key), error)
                asyncio.get_running_loop().call_later(1, self._enqueue, key)

    async def _schedule(self, pod: Json) -> None:
        namespace, name = _key(pod)
        try:
            bound, waiting = self._storage(pod)
            node = self._choose(pod, bound)
            await self._find_company(pod)
            for claim in waiting:
                await self._find_volume(claim, node)
            if not waiting:
                await self._take_claims(pod)
        except UnschedulableError as reason:
            await self._explain(pod, f"0/{len(self._nodes.objects)} nodes are available: {reason}.")
            return
        if not waiting:
            target = node["metadata"]["name"]
            binding = {"metadata": {"name": name, "uid": pod["metadata"]["uid"]}, "target": {"name": target}}
            await self._api.request("POST", path_of("pods", namespace, name) + "/binding", binding)
            message = f"Successfully assigned {namespace}/{name} to {target}"
            with contextlib.suppress(asyncio.QueueFull):
                self._scheduled.put_nowait(({"metadata": {key: pod["metadata"][key] for key in _NAMING}}, message))

    async def _announce(self) -> None:
        """An Event costs the API server as much as a binding, so in a burst they trail the pods."""
        pace = Bucket(EVENT_GAP, EVENTS_AT_ONCE)
        while True:
            pod, message = await self._scheduled.get()
            await asyncio.sleep(max(pace.ready_at - now(), 0))
            pace.take(now())
            await events.emit(self._api, "Pod", pod, "Scheduled", message, warning=False)

    def _storage(self, pod: Json) -> tuple[list[Json], list[Json]]:
        """The pod's bound volumes, and its claims that wait for their first consumer."""
        bound, waiting = [], []
        for name in claim_names(pod):
            claim = self._claims.get(pod["metadata"]["namespace"], name)
            if not claim or claim["metadata"].get("deletionTimestamp"):
                raise UnschedulableError(
                    f'persistentvolumeclaim "{name}" {"is being deleted" if claim else "not found"}'
                )
            if is_anothers_claim(pod, claim):
                raise UnschedulableError(f'persistentvolumeclaim "{name}" was not created for this pod')
            volume = self._volumes.get("", claim["spec"].get("volumeName", ""))
            if volume and claim["status"].get("phase") == "Bound":
                bound.append(volume)
            elif self._class_of(claim).get("volumeBindingMode") == "WaitForFirstConsumer":
                waiting.append(claim)
            else:
                raise UnschedulableError("pod has unbound immediate PersistentVolumeClaims")
        return bound, waiting

    def _choose(self, pod: Json, volumes: list[Json]) -> Json:
        """Prefer hpk's own Node. Others exist only where someone has joined one to this cluster."""
        objections: collections.Counter[str] = collections.Counter()
        for node in sorted(self._nodes.objects.values(), key=lambda node: node["metadata"]["name"] != self._node_name):
            if not (reason := objection(pod, node, volumes)):
                return node
            objections[reason] += 1
        raise UnschedulableError(", ".join(f"{count} {text}" for text, count in objections.items()) or "no Node yet")

    async def _find_company(self, pod: Json) -> None:
        """A required affinity needs a pod to be near. The kubelet sees to it that the two share a compute node."""
        if not required_terms(pod, "podAffinity") or attracts(pod, pod, None):
            return
        if not any(attracts(pod, other, None) for other in await self._bound_pods()):
            self._lonely.add(_key(pod))
            raise UnschedulableError("1 node(s) didn't match pod affinity rules")

    async def _take_claims(self, pod: Json) -> None:
        """A ReadWriteOncePod claim serves one pod until that has ended."""
        namespace, uid = pod["metadata"]["namespace"], pod["metadata"]["uid"]
        specs = {name: (self._claims.get(namespace, name) or {}).get("spec", {}) for name in claim_names(pod)}
        if not (names := {name for name, spec in specs.items() if "ReadWriteOncePod" in spec.get("accessModes", ())}):
            return
        others = (each for each in await self._bound_pods() if each["metadata"]["namespace"] == namespace)
        holders = {each["metadata"]["uid"] for each in others if names.intersection(claim_names(each))}
        if holders.union(self._promised.get((namespace, name), uid) for name in names) != {uid}:
            raise UnschedulableError(
                "1 node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod access mode"
            )
        self._promised |= {(namespace, name): uid for name in names}
        asyncio.get_running_loop().call_later(PROMISE_SECONDS, self._release_claims, pod)

    async def _bound_pods(self) -> list[Json]:
        """Those that have not ended."""
        if not self._bound:
            fields = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
            self._bound = Informer(self._api, path_of("pods"), fields=fields)
            self._bound.listen(self._bound_pod_changed)
            self._tasks.create_task(self._bound.run())
        await self._bound.synced.wait()
        return list(self._bound.objects.values())

    async def _find_volume(self, claim: Json, node: Json) -> None:
        """Reserve a volume, or ask the provisioner for one. The controller manager then binds the claim."""
        meta = claim["metadata"]
        if claim["spec"].get("volumeName") or SELECTED_NODE in meta.get("annotations", {}):
            return
        volume = best_volume(claim, self._volumes.objects.values(), node)
        if volume and "claimRef" not in volume["spec"]:
            holder = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": meta["uid"]}
            spec = {"claimRef": holder | {"namespace": meta["namespace"], "name": meta["name"]}}
            await self._annotate("persistentvolumes", volume, {"pv.kubernetes.io/bound-by-controller": "yes"}, spec)
        elif not volume and self._class_of(claim)["provisioner"] == "kubernetes.io/no-provisioner":
            raise UnschedulableError("1 node(s) didn't find available persistent volumes to bind")
        elif not volume:
            await self._annotate("persistentvolumeclaims", claim, {SELECTED_NODE: node["metadata"]["name"]}, {})

    async def _annotate(self, resource: str, item: Json, annotations: Json, spec: Json) -> None:
        """Fails with a conflict if the object has changed, so that two claims cannot take one volume."""
        meta = {"resourceVersion": item["metadata"]["resourceVersion"], "annotations": annotations}
        await self._api.request(
            "PATCH", path_of(resource, *_key(item)), {"metadata": meta, "spec": spec}, content_type=MERGE
        )

    async def _explain(self, pod: Json, message: str) -> None:
        if any(entry.get("message") == message for entry in pod["status"].get("conditions", ())):
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        patch = {
            "metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]},  # it may be bound by now
            "status": {"conditions": [condition | {"lastTransitionTime": timestamp(time.time())}]},
        }
        await self._api.request("PATCH", path_of("pods", *_key(pod)) + "/status", patch, content_type=STRATEGIC)
        await events.emit(self._api, "Pod", pod, "FailedScheduling", message)

    def _class_of(self, claim: Json) -> Json:
        return self._classes.get("", claim["spec"].get("storageClassName", "")) or {}


def _key(item: Json) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
