"""The one object through which the parts of the kubelet reach each other and the outside."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from hpk.backends.interface import Backend
from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api, path_of
from hpk.kube.informer import Informer
from hpk.kubelet.events import Events
from hpk.link.server import LinkServer
from hpk.model.job import Job
from hpk.model.plan import Plan
from hpk.model.report import ContainerReport, Report
from hpk.state.layout import ClusterFolder, PodFolder

KUBELET_VERSION = "v1.34.3"


class KnownPod(Protocol):
    """A pod of this Node, as the parts of the kubelet other than its worker see it."""

    @property
    def pod(self) -> Json: ...

    @property
    def folder(self) -> PodFolder:
        """That of its first term, which has the logs of all."""

    @property
    def key(self) -> str:
        """The back end's name for its current job."""

    @property
    def plan(self) -> Plan | None: ...

    @property
    def report(self) -> Report | None: ...

    @property
    def job(self) -> Job | None: ...

    @property
    def successor(self) -> Job | None:
        """The job in which it is about to continue."""

    @property
    def over(self) -> bool:
        """No container of it runs, or ever will."""

    @property
    def moves(self) -> bool:
        """Its time in its current job is over, and it will have another."""

    @property
    def backs_off(self) -> bool:
        """It has been released, and is planned again before it asks for another job."""

    @property
    def has_ranks(self) -> bool: ...

    def container(self, name: str) -> ContainerReport:
        """As in the report, but with the runs in earlier jobs."""

    def see_log_readers(self, change: int) -> None:
        """A request for its logs has begun (1) or ended (-1). A deleted pod's folder waits a while for those."""

    def replan(self) -> None:
        """Have it planned again soon. Only hpk.kubelet.inputs.triggers calls this."""


@dataclass
class Dependencies:
    folder: ClusterFolder
    info: ClusterInfo
    api: Api
    links: LinkServer
    backend: Backend
    events: Events
    tasks: asyncio.TaskGroup
    pods: Informer  # those bound to this Node
    known: dict[str, KnownPod] = field(default_factory=dict)  # by UID
    unread: set[str] = field(default_factory=set)  # pods whose folders have not been read since the start
    on_progress: Callable[[KnownPod], None] = lambda known: None  # Its job or report may have changed.
    _informers: dict[str, Informer] = field(default_factory=dict)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run for as long as the kubelet does. An exception ends the kubelet, which the supervisor starts again."""
        return self.tasks.create_task(work)

    def informer(self, resource: str) -> Informer:
        """The shared, running informer of a resource in all namespaces."""
        if resource not in self._informers:
            self._informers[resource] = Informer(self.api, path_of(resource))
            self.spawn(self._informers[resource].run())
        return self._informers[resource]

    def find(self, namespace: str, name: str) -> KnownPod | None:
        pod = self.pods.get(namespace, name)
        return self.known.get(pod["metadata"]["uid"]) if pod else None
