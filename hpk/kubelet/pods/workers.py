"""Keeps the state of each pod, and steps it, one step at a time, when something happens or its time comes."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass

from hpk.base.records import Json
from hpk.kube.api import ApiError
from hpk.kube.informer import Informer
from hpk.kubelet.dependencies import KnownPod
from hpk.kubelet.pods.state import Kit, PodState
from hpk.kubelet.pods.worker import step
from hpk.model.messages import Connected, Disconnected, Message, ReportMessage
from hpk.model.plan import Plan
from hpk.state.files import remove_tree
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

AT_ONCE = 8  # steps, and so requests to the API server, for new pods; as many again for pods that have a job
FIRST_RETRY, LAST_RETRY = 0.05, 10


@dataclass(slots=True)
class _Slot:
    state: PodState
    stepping: bool = False
    again: bool = False  # something happened during the step
    timer: asyncio.TimerHandle | None = None
    retry: float = FIRST_RETRY


class Workers:
    def __init__(self, kit: Kit, folder: ClusterFolder) -> None:
        self.known: dict[str, KnownPod] = {}
        self._kit, self._folder = kit, folder
        self._slots: dict[str, _Slot] = {}
        self._turns = {new: asyncio.Semaphore(AT_ONCE) for new in (True, False)}
        self._started = False
        self._shutdown_grace: int | None = None
        self._stepped = asyncio.Event()
        kit.links.subscribe(self._on_message)

    async def adopt(self) -> None:
        """Take over the pods that have folders. Nothing is done about them until `follow` or `shut_down`."""
        self._folder.pods.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(OSError):
            remove_tree(self._folder.trash)
        uids = [entry.name for entry in self._folder.pods.iterdir() if entry.is_dir()]
        for uid in uids:
            self._slot(uid).state.adopt()
        await self._kit.backend.start(uids)

    def follow(self, pods: Informer) -> None:
        """Call once the informer has listed the pods, since a folder without a pod then means a deletion."""
        pods.listen(self._on_pod)
        self._started = True
        for uid, slot in self._slots.items():
            slot.state.gone = slot.state.publisher is None
            self.wake(uid)

    def shut_down(self, grace: int) -> None:
        self._started, self._shutdown_grace = True, grace
        for uid, slot in self._slots.items():
            slot.state.shutdown_grace = grace
            self.wake(uid)

    async def drained(self) -> None:
        while not all(slot.state.settled and not slot.stepping for slot in self._slots.values()):
            self._stepped.clear()
            await self._stepped.wait()

    def close(self) -> None:
        self._started = False

    def plans(self) -> dict[str, Plan]:
        return {uid: plan for uid, slot in self._slots.items() if (plan := slot.state.record.plan)}

    def replan(self, uid: str) -> None:
        if slot := self._slots.get(uid):
            slot.state.progress.plan_at = 0
            self.wake(uid)

    def wake(self, uid: str) -> None:
        slot = self._slots.get(uid)
        if slot and self._started:
            slot.again = True
            if not slot.stepping:
                slot.stepping = True
                self._kit.spawn(self._run(uid, slot))

    def _slot(self, uid: str) -> _Slot:
        if uid not in self._slots:
            self._slots[uid] = _Slot(PodState(self._kit, self._folder.pod(uid), self._shutdown_grace))
        return self._slots[uid]

    def _on_pod(self, old: Json | None, new: Json | None) -> None:
        uid = (new or old or {})["metadata"]["uid"]
        state = self._slot(uid).state
        if new:
            self.known[uid] = state
            state.see(new)
        else:
            state.gone = True
        self.wake(uid)

    def _on_message(self, uid: str, message: Message) -> None:
        if not (slot := self._slots.get(uid)):
            return
        if isinstance(message, ReportMessage):
            slot.state.take(message.report)
        elif isinstance(message, Connected):
            slot.state.send_plan()
            return
        elif isinstance(message, Disconnected):
            slot.state.progress.read_at = 0
            self._kit.backend.poll_soon(uid)
        else:
            return
        self.wake(uid)

    async def _run(self, uid: str, slot: _Slot) -> None:
        due: float | None = math.inf
        while slot.again and due is not None:
            async with self._turns[slot.state.job is None]:
                slot.again = False
                due = await self._step(uid, slot)
        slot.stepping = False
        self._stepped.set()
        if slot.timer:
            slot.timer.cancel()
            slot.timer = None
        if due is None:
            del self._slots[uid]
            self.known.pop(uid, None)
        elif due < math.inf:
            slot.timer = asyncio.get_running_loop().call_later(max(due - time.time(), 0.001), self.wake, uid)

    async def _step(self, uid: str, slot: _Slot) -> float | None:
        """One pod's failure stays with that pod."""
        try:
            due = await step(slot.state)
        except ApiError as error:
            if error.status not in (0, 404, 409):  # for these, the watch brings what is needed
                log.warning("pod %s: %s", uid, error)
        except OSError as error:
            log.warning("pod %s: %s", uid, error)
        except Exception:
            log.exception("pod %s", uid)
        else:
            slot.retry = FIRST_RETRY
            return due
        slot.retry = min(slot.retry * 2, LAST_RETRY)
        return time.time() + slot.retry
