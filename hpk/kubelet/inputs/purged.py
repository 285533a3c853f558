"""Notices that the file of an image is gone while pods wait to start from it, as when a scratch folder is purged."""

from collections.abc import Callable, Mapping
from pathlib import Path

from hpk.backends.disk import Reader
from hpk.backends.record import modified_at
from hpk.base.tasks import Alarm, now
from hpk.core.sync import awaits_image, missing_images
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.inputs.pulls import Pulls
from hpk.model.report import Report

CHECK_EVERY = 20


class PurgeWatch:
    """A round looks once at each file that is awaited, however many pods wait for it."""

    def __init__(self, deps: Dependencies, pulls: Callable[[], Mapping[str, Pulls]]) -> None:
        self._deps, self._pulls, self._alarm = deps, pulls, Alarm()
        self._files: Reader[Path, float | None] = Reader(modified_at)

    def observe(self, report: Report) -> None:
        if missing_images(report):
            self._alarm.ring()

    async def run(self) -> None:
        while True:
            await self._alarm.wait(now() + CHECK_EVERY)
            awaited = [
                (pulls, container, image.path)
                for uid, pulls in self._pulls().items()
                if (known := self._deps.known.get(uid))
                for container, image in pulls.given.items()
                if awaits_image(known.report, container)
            ]
            found = await self._files.read({path: Path(path) for path in {path for *_, path in awaited}})
            for pulls, container, path in awaited:
                if path in found and found[path] is None:
                    pulls.lose(container, path)
