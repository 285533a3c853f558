"""The one gate through which a pod's status, Events and deletion reach the API server."""

import time

from hpk.base.records import Json
from hpk.core.request.annotations import JOB_ID
from hpk.kube.api import Api, ApiError, path_of
from hpk.kubelet.events import Events
from hpk.model.cause import Cause
from hpk.model.report import Report


class Publisher:
    def __init__(self, api: Api, events: Events, pod: Json) -> None:
        self.pod = pod  # the newest that is known, from the watch or from a write
        self.seen_at = time.time()
        self._api, self._events = api, events
        self._told: dict[str, Cause] = {}
        self._last_event = 0

    def see(self, pod: Json) -> None:
        if int(pod["metadata"]["resourceVersion"]) >= int(self.pod["metadata"]["resourceVersion"]):
            self.pod = pod

    def tell(self, topic: str, cause: Cause | None, container: str = "", *, warning: bool = True) -> None:
        """Record an Event, unless it is the same as the last on this topic."""
        if cause and self._told.get(topic) != cause:
            self._told[topic] = cause
            self._events.record(self.pod, cause.reason, cause.message, container, warning=warning)

    def relay(self, report: Report, *, quietly: bool = False) -> None:
        for event in report.events:
            if event.number > self._last_event:
                self._last_event = event.number
                if not quietly:
                    self._events.record(self.pod, event.reason, event.message, event.container, warning=event.warning)

    async def write(self, status: Json, job_id: str) -> None:
        """Raises ApiError, with status 409 if the pod has changed since it was last seen."""
        about = self.pod["metadata"]
        annotations = about.get("annotations", {})
        if job_id and annotations.get(JOB_ID) != job_id:
            about = about | {"annotations": annotations | {JOB_ID: job_id}}
        elif status == self.pod.get("status"):
            return
        written = await self._api.request("PUT", f"{self._path()}/status", {"metadata": about, "status": status})
        written["metadata"].pop("managedFields", None)
        self.see(written)
        if job_id and annotations.get(JOB_ID) != job_id:
            self._events.record(self.pod, "Submitted", f"Submitted as Slurm job {job_id}")

    async def delete(self) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.pod["metadata"]["uid"]}}
        try:
            await self._api.request("DELETE", self._path(), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    def _path(self) -> str:
        return path_of("pods", self.pod["metadata"]["namespace"], self.pod["metadata"]["name"])
