"""Finds the gang of a pod in the API server, and tells the back end when a gang is over.

The object that defines a group can be of any kind, so it is read and not watched: once for each new pod, and then only
while the object is missing or wrong, the group waits for a pod, or it may have ended.
"""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from hpk.base.records import Json
from hpk.base.tasks import Alarm, now
from hpk.core.request import groups
from hpk.core.request.affinity import attracts, repels, required_terms
from hpk.core.request.annotations import PREFIX
from hpk.core.request.gangs import INCOMPLETE, SPLIT, gang_choice
from hpk.core.request.groups import Clue, Group
from hpk.core.request.job import Gang, JobRequest
from hpk.core.status.pod import FINAL_PHASES
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.inputs import triggers
from hpk.model.cause import Cause, RefusedError

CHECK_EVERY = 2.0
_CHECKS = 10  # groups in one round
_ForTemplate = Callable[[Json], JobRequest]  # makes the request of a pod that is yet to be created


class NoPodGroupError(Exception):
    """The pod names a PodGroup that does not exist. The message says so."""


@dataclass
class _Watched:
    """What is known of the pods that give one clue."""

    clue: Clue
    source: Json | None = None  # the clue's object, if it exists
    read_at: float = -math.inf
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    live: dict[str, float] = field(default_factory=dict)  # when each pod was first seen, or last turned away
    succeeded: dict[str, Json] = field(default_factory=dict)
    # For each name of a gang: its newest definition, and the members that are not over.
    gangs: dict[str, tuple[Group, set[str]]] = field(default_factory=dict)
    last: dict[str, tuple[Json, float]] = field(default_factory=dict)  # for each, the pod that ended last, and when
    changed: bool = False  # A pod has ended since the object was read.


class Groups:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._watched: dict[Clue, _Watched] = {}
        self._busy: dict[Clue, None] = {}  # those that define a gang, with the next to be checked first
        self._split: dict[str, Cause] = {}  # the pods that have left their gangs, and why
        self._alarm = Alarm()

    def start(self) -> None:
        self._deps.pods.listen(self._on_pod)
        self._deps.spawn(self._check())

    async def with_gang(
        self, pod: Json, request: JobRequest, for_template: _ForTemplate, *, submitted: bool
    ) -> JobRequest:
        """The pod's request, as that of a member if it is one.

        Raises ApiError. Until the pod is `submitted`, it also raises NoPodGroupError and RefusedError.
        """
        try:
            return await self._with_gang(pod, request, for_template)
        except (NoPodGroupError, RefusedError):
            self._ask_again(pod)
            if submitted:
                return request
            raise

    async def _with_gang(self, pod: Json, request: JobRequest, for_template: _ForTemplate) -> JobRequest:
        uid, choice = pod["metadata"]["uid"], gang_choice(request.annotations)
        # In a joined cluster, some pods of a group may go to other Nodes, and the gang would wait for them for ever.
        if self._deps.info.backend != "slurm" or choice is False or (self._deps.info.joined and not choice):
            return request
        if (job := self._deps.known[uid].job) and job.cause and job.cause.reason == SPLIT:
            self._split[uid] = job.cause
        for clue in groups.clues(pod, choice):
            if not self._is_live(pod):
                break
            watched = self._watched.setdefault(clue, _Watched(clue))
            try:
                await self._read(watched, since=watched.live.setdefault(uid, now()))
            except ApiError as error:
                if error.status != 403:
                    raise
                return _warned(request, Cause(SPLIT, f"the pod gets a job of its own, for lack of a right: {error}"))
            if watched.source is None and clue.form == "labels":
                raise NoPodGroupError(f"waiting for PodGroup {clue.name}, which has the size of the pod's gang")
            if self._is_live(pod) and (group := self._group(watched, pod, choice)):
                member = self._as_member(watched, group, pod, request, for_template)
                return _warned(request, self._split[uid]) if uid in self._split else member
        if choice and not groups.clues(pod, choice):
            message = f"annotation {PREFIX}gang is ignored: the pod has no controller, and no label names its group"
            return _warned(request, Cause("IgnoredAnnotation", message))
        return request

    def _ask_again(self, pod: Json) -> None:
        """The group's object may yet be created or mended, so the pod's next try needs a newer reading."""
        uid = pod["metadata"]["uid"]
        with contextlib.suppress(RefusedError):
            for clue in groups.clues(pod, True):
                if (watched := self._watched.get(clue)) and uid in watched.live:
                    watched.live[uid] = now()

    def mates(self, uid: str) -> Collection[str]:
        """The members of the pod's gang, with the pod itself. Empty if it is in none."""
        gangs = (gang for clue in self._busy for gang in self._watched[clue].gangs.values())
        return () if uid in self._split else next((members for _, members in gangs if uid in members), ())

    def _group(self, watched: _Watched, pod: Json, choice: bool | None) -> Group | None:
        if watched.source is None:
            return None
        try:
            return groups.group_of(watched.clue, watched.source, pod, choice, list(watched.succeeded.values()))
        except (KeyError, TypeError, AttributeError) as error:  # A custom resource may have any shape.
            raise RefusedError(
                "InvalidGang", f"cannot read {watched.clue.kind} {watched.clue.name}: {error!r}"
            ) from None

    def _as_member(
        self, watched: _Watched, group: Group, pod: Json, request: JobRequest, for_template: _ForTemplate
    ) -> JobRequest:
        assert watched.source is not None
        name = f"gang.{hashlib.sha256(group.identity.encode()).hexdigest()[:16]}"
        if name not in watched.gangs:  # Pods that were alone until their controller grew are members too.
            triggers.inputs_changed(self._deps, watched.live.keys() - {pod["metadata"]["uid"]})
        known, members = watched.gangs.get(name, (group, set()))
        group = known if known == group else group  # The members of a large gang share one list of places.
        watched.gangs[name] = group, members
        members.add(pod["metadata"]["uid"])
        self._busy[watched.clue] = None
        self._alarm.ring()

        def member(place: str, of: Json, request: JobRequest, late: dict[str, JobRequest]) -> JobRequest:
            others = (self._deps.known[uid].pod for uid in members) if required_terms(of, "podAffinity") else ()
            apart, together = repels(of, of, lambda _: {}), any(attracts(of, each, None) for each in (of, *others))
            return replace(request, group=name, gang=Gang(group.title, group.places, place, late, apart, together))

        made: dict[int, JobRequest] = {}  # Many places have one template.
        for place, template in group.late.items():
            if id(template) not in made:
                about = template.get("metadata", {}) | {"name": place, "namespace": watched.clue.namespace}
                future = {"metadata": about, "spec": template["spec"]}
                made[id(template)] = member(place, future, for_template(future), {})
        late = {place: made[id(template)] for place, template in group.late.items()}
        return member(groups.place_of(watched.clue, watched.source, pod), pod, request, late)

    def _is_live(self, pod: Json) -> bool:
        """A pod can end while it is being planned, and nothing would then take it out of its gang."""
        about = pod["metadata"]
        newest = self._deps.pods.get(about["namespace"], about["name"])
        return bool(newest and newest["metadata"]["uid"] == about["uid"] and _phase(newest) not in FINAL_PHASES)

    async def _read(self, watched: _Watched, since: float) -> None:
        """A pod that is newer than the last reading may belong to a newer object."""
        async with watched.reading:
            if watched.read_at <= since:
                began = now()
                watched.source, watched.read_at = await self._get(watched.clue), began

    async def _get(self, clue: Clue) -> Json | None:
        if not clue.resource:
            return {}
        found = await self._deps.api.get(path_of(clue.resource, clue.namespace, clue.name))
        return None if found and clue.form == "controller" and found["metadata"]["uid"] != clue.part else found

    def _on_pod(self, old: Json | None, new: Json | None) -> None:
        pod = new or old or {}
        uid, phase = pod["metadata"]["uid"], _phase(pod)
        if new and phase not in FINAL_PHASES:
            return
        self._split.pop(uid, None)
        is_done = new and phase == "Succeeded" and "deletionTimestamp" not in pod["metadata"]
        with contextlib.suppress(RefusedError):
            for clue in groups.clues(pod, True):
                # A controller counts its own successes, and most of them have no gang.
                if is_done and (clue.form != "controller" or clue in self._busy):
                    self._watched.setdefault(clue, _Watched(clue)).succeeded[uid] = pod
                if watched := self._watched.get(clue):
                    self._leave(watched, pod, is_done=bool(is_done))

    def _leave(self, watched: _Watched, pod: Json, *, is_done: bool) -> None:
        uid = pod["metadata"]["uid"]
        watched.live.pop(uid, None)
        watched.changed = True
        if not is_done:
            watched.succeeded.pop(uid, None)
        for name, (_, members) in watched.gangs.items():
            if uid in members:
                members.remove(uid)
                watched.last[name] = pod, now()
        self._drop_if_unused(watched)

    def _drop_if_unused(self, watched: _Watched) -> None:
        if not watched.gangs:
            self._busy.pop(watched.clue, None)
            if not (watched.live or watched.succeeded):
                self._watched.pop(watched.clue, None)

    async def _check(self) -> None:
        while True:
            due = [self._watched[clue] for clue in self._busy if self._is_due(self._watched[clue])]
            for watched in due[:_CHECKS]:
                self._busy[watched.clue] = self._busy.pop(watched.clue)
                with contextlib.suppress(ApiError, RefusedError):
                    await self._refresh(watched)
            await (asyncio.sleep(CHECK_EVERY) if self._busy else self._alarm.wait())

    def _is_due(self, watched: _Watched) -> bool:
        for _, members in watched.gangs.values():
            jobs = (known.job for uid in members if (known := self._deps.known.get(uid)))
            if not members or any(job and job.cause and job.cause.reason == INCOMPLETE for job in jobs):
                return True
        return watched.changed

    async def _refresh(self, watched: _Watched) -> None:
        ended, watched.changed = watched.changed, False
        try:
            await self._read(watched, since=now())
        except ApiError:
            watched.changed |= ended
            raise
        for name, (group, members) in list(watched.gangs.items()):
            if known := next(filter(None, map(self._deps.known.get, members)), None):
                if self._group(watched, known.pod, True) != group:
                    triggers.inputs_changed(self._deps, members)
            elif not await self._expects_more(watched, *watched.last[name]) and not watched.gangs[name][1]:
                del watched.gangs[name], watched.last[name]
                self._deps.backend.disband(name)
        self._drop_if_unused(watched)

    async def _expects_more(self, watched: _Watched, last: Json, ended_at: float) -> bool:
        """Whether a pod may yet come to a gang that has none."""
        if now() > ended_at + self._deps.info.settings.pools.gang_wait:
            return False
        if watched.clue.form != "labels":
            # The next stage of a JobSet is another gang.
            group = self._group(watched, last, True)
            return bool(group and group.places) and groups.makes_more_pods(watched.source, last)
        if owner := groups.controller_clue(last):
            return groups.makes_more_pods(await self._get(owner), last)
        return _phase(last) == "Failed" and "deletionTimestamp" not in last["metadata"]


def _phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", ""))


def _warned(request: JobRequest, warning: Cause) -> JobRequest:
    return replace(request, warnings=(*request.warnings, warning))
