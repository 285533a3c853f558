"""Keeps hpk's IngressClass, and runs Traefik for as long as an Ingress has that class.

Traefik does the routing; see traefik.py. This module writes all that the API server sees, and only what is missing, so
that it never contends with a controller that the user has installed.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.base.records import Json
from hpk.base.tasks import Alarm, now
from hpk.base.threads import in_thread
from hpk.config.cluster import ClusterInfo
from hpk.controllers import events, traefik
from hpk.kube.api import MERGE, Api, ApiError, path_of
from hpk.kube.informer import Informer
from hpk.podnet.exposed import INGRESS_CLASS, INGRESS_CLASSES, INGRESS_NOTICE, INGRESSES, address_of, class_of
from hpk.state import notices
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

CONTROLLER = "traefik.io/ingress-controller"  # Traefik heeds no other
DEFAULT = "ingressclass.kubernetes.io/is-default-class"
YIELDED = "hpk.io/default-yielded"  # tells hpk's own stepping back from the user's choice
MANAGED = {"app.kubernetes.io/managed-by": "hpk"}
_AS_DEFAULT, _AS_SECOND = {DEFAULT: "true", YIELDED: None}, {DEFAULT: "false", YIELDED: "true"}


class Traefik:
    """The process. `changed` is called when it has come up or failed."""

    def __init__(self, folder: ClusterFolder, info: ClusterInfo, changed: Callable[[], None]) -> None:
        self._folder, self._info, self._changed = folder, info, changed
        self._task: asyncio.Task[None] | None = None
        self.ready, self.problem = False, ""

    async def want(self, wanted: bool) -> None:
        if wanted and not self._task:
            self._task = asyncio.create_task(self._keep_running())
        elif self._task and not wanted:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task, self.ready, self.problem = None, False, ""
            await in_thread(notices.withdraw, self._folder, INGRESS_NOTICE)

    async def _keep_running(self) -> None:
        backoff = Backoff(1, 60)
        while True:
            try:
                await self._run(await in_thread(self._program), backoff)
            except (HpkError, OSError) as error:
                self.ready, self.problem = False, f"Ingresses are not served: {error}"
            log.warning("%s", self.problem)
            await in_thread(notices.post, self._folder, INGRESS_NOTICE, self.problem)
            self._changed()
            await asyncio.sleep(backoff.next())

    def _program(self) -> str:
        from hpk.tools import extras  # Most clusters never need it.

        roots = (self._info.tools, self._folder.root.parent / "tools")
        try:
            return str(extras.ensure("traefik", roots, self._info.settings.tools.programs))
        except (HpkError, OSError) as error:
            raise HpkError(f"cannot fetch Traefik; try `hpk tools install traefik`: {error}") from error

    async def _run(self, program: str, backoff: Backoff) -> None:
        """Raises HpkError once it has ended."""
        arguments = program, self._folder.service_kubeconfig, self._info.sockets, self._info.ports.apiserver
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *module_command(traefik.__name__, *arguments), stdin=pipe, stdout=pipe
        )
        assert process.stdin and process.stdout
        try:
            if (line := (await process.stdout.readline()).decode().strip()) != traefik.READY:
                raise HpkError(line or "Traefik could not be started; see `hpk logs controllers`")
            log.info("started Traefik")
            backoff.reset()
            self.ready, self.problem = True, ""
            await in_thread(notices.withdraw, self._folder, INGRESS_NOTICE)
            self._changed()
            await process.wait()
            raise HpkError("Traefik has ended, and is started again; see `hpk logs controllers`")
        finally:
            process.stdin.close()
            await process.wait()


class IngressController:
    def __init__(self, api: Api, folder: ClusterFolder, info: ClusterInfo) -> None:
        self._api, self._folder, self._alarm = api, folder, Alarm()
        self._classes, self._ingresses = (Informer(api, path_of(each)) for each in (INGRESS_CLASSES, INGRESSES))
        self._installed = False  # A class that the user deletes stays away until the next start.
        self.traefik = Traefik(folder, info, self._alarm.ring)

    async def run(self) -> None:
        await in_thread(notices.withdraw, self._folder, INGRESS_NOTICE)
        async with asyncio.TaskGroup() as tasks:
            for informer in (self._classes, self._ingresses):
                informer.listen(lambda old, new: self._alarm.ring())
                tasks.create_task(informer.run())
                await informer.synced.wait()
            while True:
                again = math.inf
                try:
                    await self._reconcile()
                except ApiError as error:
                    log.warning("looking after Ingresses: %s", error)
                    again = now() + 2
                await self._alarm.wait(again)

    async def _reconcile(self) -> None:
        ours = self._classes.get("", INGRESS_CLASS)
        others = [each for each in self._classes.objects.values() if each is not ours]
        if not ours and not self._installed:
            await self._api.request("POST", path_of(INGRESS_CLASSES), _ingress_class(default=not others))
        self._installed = True
        if not ours or not MANAGED.items() <= ours["metadata"].get("labels", {}).items():
            await self.traefik.want(False)
            return
        ingresses = list(self._ingresses.objects.values())
        served = [each for each in ingresses if class_of(each) == INGRESS_CLASS]
        await self.traefik.want(bool(served))
        if change := default_change(ours, others):
            await self._patch(INGRESS_CLASSES, ours, {"metadata": {"annotations": change}})
        for ingress in served:
            if self.traefik.problem:
                await events.emit(self._api, "Ingress", ingress, "NotServed", self.traefik.problem)
            elif self.traefik.ready and not address_of(ingress):
                status = {"status": {"loadBalancer": {"ingress": [{"hostname": "localhost"}]}}}
                await self._patch(INGRESSES, ingress, status, "/status")
        # The API server gives the default class only at creation, so older and replaced Ingresses lack it.
        for ingress in ingresses if _is_default(ours) and not others else ():
            if not class_of(ingress):
                await self._patch(INGRESSES, ingress, {"spec": {"ingressClassName": INGRESS_CLASS}})

    async def _patch(self, resource: str, item: Json, patch: Json, part: str = "") -> None:
        """Changes only the version that was seen. If there is a later one, its news brings another turn."""
        meta = item["metadata"]
        patch = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": meta["resourceVersion"]}}
        path = path_of(resource, meta.get("namespace", ""), meta["name"]) + part
        try:
            await self._api.request("PATCH", path, patch, content_type=MERGE)
        except ApiError as error:
            if error.status not in (404, 409):
                raise


def default_change(ours: Json, others: Sequence[Json]) -> Json:
    """hpk's class steps back for another default, and returns once it is the only class again."""
    if _is_default(ours):
        return _AS_SECOND if any(map(_is_default, others)) else {}
    return _AS_DEFAULT if YIELDED in ours["metadata"].get("annotations", {}) and not others else {}


def _is_default(ingress_class: Json) -> bool:
    return bool(ingress_class["metadata"].get("annotations", {}).get(DEFAULT) == "true")


def _ingress_class(*, default: bool) -> Json:
    meta = {"name": INGRESS_CLASS, "labels": MANAGED, "annotations": {DEFAULT: "true"} if default else _AS_SECOND}
    return {"metadata": meta, "spec": {"controller": CONTROLLER}}
