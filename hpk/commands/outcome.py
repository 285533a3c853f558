"""Follows the pods and Jobs of `hpk run` to their end."""

import time
from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.tasks import Alarm, TaskSet, now
from hpk.commands.workloads import STARTING, job_outcome, why
from hpk.kube.api import Api, path_of
from hpk.kube.informer import Informer

STUCK_SECONDS = 60
# A pod that waits for one of these reasons ends the run, since nobody will mend it and the allocation costs.
STUCK = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "FailedMount",
    "ImagePullBackOff",
    "InvalidImageName",
    "SlurmRefused",
    "Unschedulable",
}


def can_end(item: Json) -> bool:
    if item["apiVersion"] == "v1" and item["kind"] == "Pod":
        return bool(item["spec"]["restartPolicy"] != "Always")
    return (item["apiVersion"], item["kind"]) == ("batch/v1", "Job")


def is_over(pod: Json) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def exit_status(pod: Json) -> int:
    """The exit code of the first container that failed, or 1 if the pod failed in another way."""
    status = pod["status"]
    if status["phase"] == "Succeeded":
        return 0
    sidecars = {entry["name"] for entry in pod["spec"].get("initContainers", ()) if entry.get("restartPolicy")}
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    codes = (
        entry["state"].get("terminated", {}).get("exitCode") for entry in containers if entry["name"] not in sidecars
    )
    return next((code for code in codes if code and 0 < code < 256), 1)


class RunFollower:
    """Calls `warn` when something fails or is stuck, and `on_pod` at each change of a pod."""

    def __init__(
        self, api: Api, awaited: list[Json], warn: Callable[[str], None], on_pod: Callable[[Json], None]
    ) -> None:
        self._pods, self._jobs = Informer(api, path_of("pods")), Informer(api, path_of("batch/v1/jobs"))
        self._api, self._warn, self._on_pod = api, warn, on_pod
        self._results: dict[str, int | None] = {item["metadata"]["uid"]: None for item in awaited}
        self._awaited = awaited
        self._failed_pods: dict[str, int] = {}  # the newest exit status for each Job
        self._stuck: dict[str, tuple[float, str]] = {}  # since when, and the message
        self._changed = Alarm()

    async def wait(self, check_cluster: Callable[[], None]) -> int:
        """Returns the status of the first awaited object that failed. With none to wait for, it waits for ever."""
        self._pods.listen(self._pod_changed)
        self._jobs.listen(self._job_changed)
        watches = TaskSet()
        watches.spawn(self._pods.run())
        watches.spawn(self._jobs.run())
        try:
            await self._pods.synced.wait()
            await self._jobs.synced.wait()
            self._note_absent()
            while not self._results or None in self._results.values():
                check_cluster()
                await self._give_up_if_stuck()
                await self._changed.wait(until=now() + 2)
            pods = await self._api.request("GET", path_of("pods"))  # a Job's watch can be ahead of its pods'
            for pod in pods["items"]:
                self._pod_changed(None, pod)
        finally:
            watches.cancel()
        return next((self._failed_pods.get(uid, code) for uid, code in self._results.items() if code), 0)

    async def _give_up_if_stuck(self) -> None:
        for uid, (since, message) in list(self._stuck.items()):
            if time.monotonic() - since > STUCK_SECONDS:
                selector = {"fieldSelector": f"involvedObject.uid={uid},reason=FailedCreate"}
                events = await self._api.request("GET", path_of("events"), params=selector)
                causes = [event["message"] for event in events["items"][-1:]]
                raise HpkError(": ".join((f"giving up after {STUCK_SECONDS} s", message, *causes)))

    def _note_absent(self) -> None:
        present = {item["metadata"]["uid"] for source in (self._pods, self._jobs) for item in source.objects.values()}
        for item in self._awaited:
            if item["metadata"]["uid"] not in present:
                self._settle(item, 1, "was deleted")

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        pod = new or old or {}
        meta, (reason, message) = pod["metadata"], why(pod)
        owners = [owner["uid"] for owner in meta.get("ownerReferences", ()) if owner["uid"] in self._results]
        self._on_pod(pod)
        if is_over(pod):
            code = exit_status(pod)
            self._failed_pods |= dict.fromkeys(owners if code else (), code)
            self._settle(pod, code, f"failed with status {code}: {reason} {message}".rstrip(": "))
        elif not new:
            self._settle(pod, 1, "was deleted")
        if not new or not (reason in STUCK or (reason in STARTING and message)):
            self._stuck.pop(meta["uid"], None)
        elif meta["uid"] not in self._stuck and (owners or meta["uid"] in self._results):
            self._stuck[meta["uid"]] = time.monotonic(), f"pod {meta['name']} cannot start: {reason}: {message}"
            self._warn(self._stuck[meta["uid"]][1])

    def _job_changed(self, old: Json | None, new: Json | None) -> None:
        job = new or old or {}
        meta, outcome = job["metadata"], job_outcome(job)
        begun = any(job["status"].get(count) for count in ("active", "succeeded", "failed"))
        if not new or outcome or begun or job["spec"].get("suspend"):
            self._stuck.pop(meta["uid"], None)
        elif meta["uid"] in self._results:
            self._stuck.setdefault(meta["uid"], (time.monotonic(), f"Job {meta['name']} has made no pod"))
        if outcome or not new:
            said = [entry.get("message", "") for entry in job["status"].get("conditions", ())]
            self._settle(job, int(outcome != "Complete"), f"failed: {said[-1]}" if outcome else "was deleted")

    def _settle(self, item: Json, code: int, complaint: str) -> None:
        meta = item["metadata"]
        if self._results.get(meta["uid"], 0) is None:
            self._results[meta["uid"]] = code
            self._changed.ring()
            if code:
                self._warn(f"{meta['name']} {complaint}")
