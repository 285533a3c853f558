"""Gets one pod's images, with a kubelet's pull policies, back-off and Events."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.core.lifecycle.actions import next_backoff
from hpk.core.podspec.sources import image_users, volume_key
from hpk.images.errors import InvalidNameError
from hpk.images.store import ImageStore
from hpk.kubelet.events import Events
from hpk.model.cause import Cause
from hpk.model.plan import Image, Plan, is_host_image
from hpk.model.report import IMAGE_MISSING

log = logging.getLogger(__name__)

PULLING = Cause("ContainerCreating")
ERROR_SHOWN = 2  # seconds of ErrImagePull before it turns into ImagePullBackOff
ABSENT_RETRY = 10
FIRST_PROGRESS = 10  # seconds; later Events come further and further apart


@dataclass(slots=True)
class _Pull:
    result: Image | Cause = PULLING
    task: asyncio.Task[None] | None = None
    failed_at: float = 0
    backoff: float = 0
    secrets: Sequence[Json] = ()


class Pulls:
    def __init__(self, store: ImageStore, events: Events, on_end: Callable[[], None]) -> None:
        self.retry_at: float | None = None
        self._store, self._events, self._on_end = store, events, on_end
        self.given: dict[str, Image] = {}  # by container, as of the last planning
        self._pulls: dict[tuple[str, str], _Pull] = {}
        self._lost: dict[str, str] = {}  # by container, the file that was found gone since the last planning
        self._owners = False

    async def images(
        self, pod: Json, secrets: Sequence[Json], previous: Plan | None, *, owners: bool = False
    ) -> dict[str, Image | Cause]:
        """For each container and image volume, its image or why it has none yet. It is kept while its file lasts."""
        self.retry_at = None
        if owners != self._owners:  # A pod with many users needs another form of each image.
            self.cancel()
            self._pulls, self._owners = {}, owners
        previous = previous if previous and previous.many_users == owners else None
        known = {(c.name, c.image_name): c.image for c in previous.containers} if previous else {}
        mounted = {volume_key(volume.name): volume.image for volume in previous.volumes} if previous else {}
        found: dict[str, Image | Cause] = {}
        for spec in image_users(pod):
            if is_host_image(spec["image"]):
                continue
            key = spec["name"], spec["image"]
            if path := self._lost.pop(spec["name"], None):
                message = f'The file of image "{spec["image"]}" is gone: {path}'
                self._events.emit(pod, IMAGE_MISSING, message, spec["name"], warning=True)
                self._pulls[key] = _Pull()
            kept = None if key in self._pulls else known.get(key) or mounted.get(spec["name"])
            found[spec["name"]] = kept or await self._image(pod, spec, secrets)
        self.given = {name: image for name, image in found.items() if isinstance(image, Image)}
        return found

    def lose(self, container: str, path: str) -> None:
        """The file of the container's image is gone, so the pod must be planned again."""
        if container in self.given and self.given[container].path == path:
            self._lost[container] = self.given.pop(container).path
            self._on_end()

    def files(self) -> list[str]:
        return [pull.result.path for pull in self._pulls.values() if isinstance(pull.result, Image)]

    def cancel(self) -> None:
        for pull in self._pulls.values():
            if pull.task:
                pull.task.cancel()

    async def _image(self, pod: Json, spec: Json, secrets: Sequence[Json]) -> Image | Cause:
        name = spec["image"]
        pull, now = self._pulls.setdefault((spec["name"], name), _Pull()), time.time()
        if isinstance(pull.result, Image) or pull.task:
            return pull.result
        if now >= pull.failed_at + pull.backoff or secrets != pull.secrets:
            pull.secrets = secrets
            await self._begin(pod, spec, pull)
        elif pull.result.reason == "ErrImagePull" and now >= pull.failed_at + ERROR_SHOWN:
            self._events.emit(pod, "BackOff", f'Back-off pulling image "{name}"', spec["name"])
            pull.result = Cause("ImagePullBackOff", f'Back-off pulling image "{name}": {pull.result.message}')
        if isinstance(pull.result, Cause) and not pull.task:
            due = pull.failed_at + (ERROR_SHOWN if pull.result.reason == "ErrImagePull" else pull.backoff)
            self.retry_at = min(self.retry_at or due, due)
        return pull.result

    async def _begin(self, pod: Json, spec: Json, pull: _Pull) -> None:
        name, policy = spec["image"], spec.get("imagePullPolicy")
        try:
            image = None if policy == "Always" else await in_thread(self._store.find, name)
        except (HpkError, OSError) as error:
            self._fail(pod, spec, pull, error)
            return
        if image:
            if self._owners:
                pull.task = asyncio.create_task(self._pull(pod, spec, pull, image))
            else:
                pull.result = image
            self._events.emit(pod, "Pulled", f'Container image "{name}" already present on machine', spec["name"])
        elif policy == "Never":
            message = f'Container image "{name}" is not present with pull policy of Never'
            message += await in_thread(self._store.advice, name)
            if not pull.failed_at:
                self._events.emit(pod, "ErrImageNeverPull", message, spec["name"], warning=True)
            pull.result, pull.failed_at, pull.backoff = Cause("ErrImageNeverPull", message), time.time(), ABSENT_RETRY
        else:
            self._events.emit(pod, "Pulling", f'Pulling image "{name}"', spec["name"])
            pull.task = asyncio.create_task(self._pull(pod, spec, pull))

    async def _pull(self, pod: Json, spec: Json, pull: _Pull, stored: Image | None = None) -> None:
        began, reporter = time.monotonic(), asyncio.create_task(self._report_progress(pod, spec))
        try:
            image = stored or await self._store.pull(spec["image"], pull.secrets)
            pull.result = await self._store.with_owners(image) if self._owners else image
        except Exception as error:
            if not isinstance(error, HpkError | OSError):
                log.exception("pulling %s", spec["image"])
            self._fail(pod, spec, pull, error)
        else:
            message = f'Successfully pulled image "{spec["image"]}" in {time.monotonic() - began:.3f}s'
            if not stored:
                self._events.emit(pod, "Pulled", message, spec["name"])
        finally:
            reporter.cancel()
        pull.task = None
        self._on_end()

    async def _report_progress(self, pod: Json, spec: Json) -> None:
        pauses = Backoff(FIRST_PROGRESS, 12 * FIRST_PROGRESS, 1.5)
        while True:
            await asyncio.sleep(pauses.next())
            if progress := self._store.progress(spec["image"]):
                self._events.emit(pod, "Pulling", f'Pulling image "{spec["image"]}": {progress}', spec["name"])

    def _fail(self, pod: Json, spec: Json, pull: _Pull, error: Exception) -> None:
        reason = "InvalidImageName" if isinstance(error, InvalidNameError) else "ErrImagePull"
        pull.result = Cause(reason, str(error))
        pull.failed_at, pull.backoff = time.time(), next_backoff(pull.backoff, 0)
        self._events.emit(pod, "Failed", f'Failed to pull image "{spec["image"]}": {error}', spec["name"], warning=True)
