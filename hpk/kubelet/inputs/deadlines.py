"""Lets the activeDeadlineSeconds of a Job size the time limits of its pods."""

import time

from hpk.base.records import Json
from hpk.core.request.time_limits import controller_of, with_job_deadline
from hpk.kube.api import Api, ApiError, path_of

KEPT = 10  # seconds for which one answer serves all the pods of a Job


class JobDeadlines:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._jobs: dict[str, Json] = {}  # by UID
        self._expire_at = 0.0

    async def applied_to(self, pod: Json) -> Json:
        """The pod as its request should see it. Raises ApiError."""
        owner = controller_of(pod)
        if (owner.get("apiVersion"), owner.get("kind")) != ("batch/v1", "Job"):
            return pod
        if time.monotonic() > self._expire_at:
            self._jobs, self._expire_at = {}, time.monotonic() + KEPT
        if (job := self._jobs.get(owner["uid"])) is None:
            job = self._jobs[owner["uid"]] = await self._read(pod["metadata"]["namespace"], owner["name"])
        return with_job_deadline(pod, job)

    async def _read(self, namespace: str, name: str) -> Json:
        try:
            return await self._api.get(path_of("batch/v1/jobs", namespace, name)) or {}
        except ApiError as error:
            if error.status == 403:  # A joined cluster may not let Jobs be read.
                return {}
            raise
