"""Keeps a worker for each pod, passes news to it, and has it sync when something happens or its time comes."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import time
from dataclasses import dataclass, field

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.base.tasks import Alarm
from hpk.base.threads import in_thread
from hpk.kube.api import ApiError
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.inputs.planner import Planner
from hpk.kubelet.pods.turns import Turns
from hpk.kubelet.pods.worker import Worker
from hpk.model.messages import Connected, Disconnected, Message, ReportMessage
from hpk.model.network import NetworkPlan
from hpk.model.plan import Plan
from hpk.state import spared
from hpk.state.files import remove_tree
from hpk.state.layout import pod_of, term_of

log = logging.getLogger(__name__)

AT_ONCE = 8  # requests to the API server for new pods; as many again for pods that have a job
_ALIVE = ("queued", "running")


@dataclass(slots=True)
class _Slot:
    worker: Worker
    syncing: bool = False
    again: bool = False  # something happened during the sync
    settled: bool = False  # no job of the pod is left, and the API server knows
    recorded: bool = False  # as a pod that has run and whose folder is gone
    timer: asyncio.TimerHandle | None = None
    backoff: Backoff = field(default_factory=lambda: Backoff(0.1, 10))


class Workers:
    def __init__(self, deps: Dependencies, planner: Planner) -> None:
        self._deps, self._planner = deps, planner
        self._slots: dict[str, _Slot] = {}
        self._turns = {new: asyncio.Semaphore(AT_ONCE) for new in (True, False)}
        self._started = False
        self._shutdown_grace: int | None = None
        self._synced = Alarm()
        self._spared: set[str] = set()  # pods that a restored backup does not know, or until `follow` may not know
        self._spared_changed = Alarm()
        self._turns_to_move = Turns(deps, lambda: (slot.worker.facts for slot in self._slots.values()))
        deps.links.subscribe(self._on_message)

    async def adopt(self) -> None:
        """Take over the pods that have folders. Nothing is done about them until `follow` or `shut_down`."""
        keys, terms = await in_thread(self._list_folders), collections.defaultdict[str, set[int]](set)
        for key in keys:
            terms[pod_of(key)].add(term_of(key))
        self._spared = await in_thread(spared.uids, self._deps.folder)
        await asyncio.gather(*(self._worker(uid).adopt(found) for uid, found in terms.items()))
        await self._deps.backend.start(keys)

    def follow(self) -> None:
        """Call this once the informer has listed the pods, since a folder without a pod then means a deletion.

        The exception is a pod that `hpk restore` has spared. Its worker follows its job, and never hears of a deletion.
        """
        self._deps.pods.listen(self._on_pod)
        self._started = True
        marked, self._spared = self._spared, self._spared & (self._slots.keys() - self._deps.known.keys())
        self._deps.spawn(in_thread(spared.release, self._deps.folder, marked - self._spared))
        self._deps.spawn(self._announce_spared())
        for uid, slot in self._slots.items():
            if uid not in self._deps.known and uid not in self._spared:
                slot.worker.see_deletion()
            self.wake(uid)

    def shut_down(self, grace: int) -> None:
        self._started, self._shutdown_grace = True, grace
        for uid, slot in self._slots.items():
            slot.worker.see_shutdown(grace)
            self.wake(uid)

    async def drained(self) -> None:
        while not all(slot.settled and not slot.syncing for slot in self._slots.values()):
            await self._synced.wait()

    def close(self) -> None:
        self._started = False

    def plans(self) -> dict[str, Plan]:
        return {uid: plan for uid, slot in self._slots.items() if (plan := slot.worker.facts.plan)}

    def networks(self) -> dict[str, NetworkPlan]:
        """With the addresses that the pods have been given, also those of pods that are between two jobs."""
        between = {uid: ips for uid, slot in self._slots.items() if (ips := slot.worker.facts.history.addresses)}
        kept = {uid: NetworkPlan(ip=ips[0], member_ips=ips) for uid, ips in between.items()}
        return kept | {uid: plan.network for uid, plan in self.plans().items()}

    def wake(self, key: str) -> None:
        uid = pod_of(key)
        slot = self._slots.get(uid)
        if slot and self._started:
            slot.again = True
            if not slot.syncing:
                slot.syncing = True
                self._deps.spawn(self._run(uid, slot))

    def _list_folders(self) -> list[str]:
        folder = self._deps.folder
        folder.pods.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(OSError):
            remove_tree(folder.trash)
        with os.scandir(folder.pods) as entries:  # The listing tells the type, so no pod's own folder is touched.
            return [entry.name for entry in entries if entry.is_dir()]

    async def _announce_spared(self) -> None:
        """Say which jobs are left alone, for as long as there are any."""
        folder, ended = self._deps.folder, set[str]()
        while True:
            workers = {uid: self._slots[uid].worker for uid in self._spared - ended if uid in self._slots}
            jobs = {uid: each.job.id for uid, each in workers.items() if each.job and each.job.phase in _ALIVE}
            await in_thread(spared.announce, folder, sorted(jobs.values()), workers.keys() - jobs.keys())
            if not jobs:
                return
            ended = self._spared - jobs.keys()
            await self._spared_changed.wait()

    async def _record_removal(self, uid: str, slot: _Slot) -> None:
        """An older backup may show this pod as not yet run, and its folder can no longer tell."""
        facts = slot.worker.facts
        if facts.removed and not slot.recorded and (facts.report or facts.folder.locked):
            slot.recorded = True
            with contextlib.suppress(OSError):
                await in_thread(spared.record_removal, self._deps.folder, uid)

    def _worker(self, uid: str) -> Worker:
        if uid not in self._slots:
            self._slots[uid] = _Slot(Worker(self._deps, self._planner, self._turns_to_move, uid, self.wake))
            if self._shutdown_grace is not None:
                self._slots[uid].worker.see_shutdown(self._shutdown_grace)
        return self._slots[uid].worker

    def _on_pod(self, old: Json | None, new: Json | None) -> None:
        uid = (new or old or {})["metadata"]["uid"]
        worker = self._worker(uid)
        if self._started and uid in self._spared:  # The backup showed it as not yet bound to the Node.
            self._spared.discard(uid)
            self._spared_changed.ring()
            self._deps.spawn(in_thread(spared.release, self._deps.folder, [uid]))
        if new:
            self._deps.known[uid] = worker
            worker.see_pod(new)
        else:
            worker.see_deletion()
        self.wake(uid)

    def _on_message(self, uid: str, message: Message) -> None:
        if not (slot := self._slots.get(uid)):
            return
        if isinstance(message, ReportMessage):
            slot.worker.see_report(message.report)
            self.wake(uid)
        elif isinstance(message, Connected):
            slot.worker.see_link(up=True)
        elif isinstance(message, Disconnected):
            slot.worker.see_link(up=False)
            self.wake(uid)

    async def _run(self, uid: str, slot: _Slot) -> None:
        due: float | None = math.inf
        while slot.again and due is not None:
            slot.again = False
            due = await self._sync(uid, slot)
            await self._record_removal(uid, slot)
        if uid in self._spared and not slot.worker.facts.has_job:
            self._spared_changed.ring()
        slot.syncing = False
        self._synced.ring()
        if slot.timer:
            slot.timer.cancel()
            slot.timer = None
        if due is None:
            del self._slots[uid]
            self._deps.known.pop(uid, None)
        elif due < math.inf:
            slot.timer = asyncio.get_running_loop().call_later(max(due - time.time(), 0.001), self.wake, uid)

    async def _sync(self, uid: str, slot: _Slot) -> float | None:
        """One pod's failure stays with that pod."""
        worker = slot.worker
        try:
            due = await worker.sync(lambda: self._turns[worker.job is None])
        except ApiError as error:
            if error.status not in (0, 404, 409):  # For these, the watch brings what is needed.
                log.warning("pod %s: %s", uid, error)
        except OSError as error:
            log.warning("pod %s: %s", uid, error)
            slot.settled = worker.facts.settled  # A folder that cannot be removed must not hold up `hpk down`.
        except Exception:
            log.exception("pod %s", uid)
        else:
            slot.settled = worker.facts.settled
            slot.backoff.reset()
            return due
        return time.time() + slot.backoff.next()
