"""Waiting until a cluster can take pods."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.controlplane.diagnosis import diagnose
from hpk.controlplane.folder import lack_of_room
from hpk.controlplane.health import endpoints, knock
from hpk.controlplane.lease import is_local, newest_lease
from hpk.kube.api import Api, ApiError, path_of
from hpk.state.layout import ClusterFolder

GIVE_UP_AFTER = 4  # restarts of one component during a wait
MANAGER_WAITS = 10  # seconds for the API server, after which the controller manager ends and is started again


class Readiness:
    """Each wait ends early, with the cause, if a component keeps failing."""

    def __init__(self, folder: ClusterFolder, info: ClusterInfo, api: Api) -> None:
        self._folder, self._info, self._api = folder, info, api
        self._deadline = time.monotonic() + info.settings.cluster.start_timeout
        self._restarts: dict[str, int] = {}

    async def api_server(self) -> None:
        await self.wait("apiserver", lambda: self._exists(path_of("namespaces", name="default")))

    async def controllers(self) -> None:
        await self.wait("controllers", self._announced)

    async def controller_manager(self) -> None:
        """It has no port to ask, so delete a ServiceAccount that nothing uses, and wait until it is made again."""
        unused = path_of("serviceaccounts", "kube-node-lease", "default")
        with contextlib.suppress(ApiError):
            await self._api.request("DELETE", unused)
        await self.wait("controller-manager", lambda: self._exists(unused))

    async def node(self) -> None:
        await self.wait("kubelet", self._node_ready)

    async def dns(self) -> None:
        await self.wait("coredns", lambda: self._answers("coredns"))

    async def wait(self, component: str, check: Callable[[], Awaitable[bool]]) -> None:
        began = time.monotonic()
        while True:
            with contextlib.suppress(ApiError):
                if await check():
                    return
            waited = time.monotonic() - began
            if component == "apiserver" and waited > MANAGER_WAITS:
                self._restarts.pop("controller-manager", None)  # They are no fault of its own.
            self.check_components()
            if time.monotonic() > self._deadline:
                raise self._failure(component, "is not ready after cluster.start_timeout")
            await asyncio.sleep(min(max(0.05, waited / 50), 1))  # A slow host needs its CPU for the start.

    async def _exists(self, path: str) -> bool:
        return bool(await self._api.request("GET", path, timeout=10))

    async def _announced(self) -> bool:
        """Objects outlive a start, so the controllers name the start that they are ready for."""
        lease = await self._api.get(path_of("coordination.k8s.io/v1/leases", "kube-system", "hpk-controllers"))
        return lease is not None and lease["spec"].get("holderIdentity") == str(self._info.started)

    async def _node_ready(self) -> bool:
        if not (await self._listens(self._info.ports.kubelet) and await self._answers("kubelet")):
            return False
        node = await self._api.get(path_of("nodes", name=self._info.settings.node.name)) or {}
        conditions = node.get("status", {}).get("conditions", ())
        return any(entry["type"] == "Ready" and entry["status"] == "True" for entry in conditions)

    async def _answers(self, component: str) -> bool:
        """A hung process still listens, and its Node stays Ready. Another host must go by what the supervisor says."""
        lease = newest_lease(self._folder)
        owner = lease.owner() if lease else None
        if owner and not is_local(owner):
            return component in owner.components and owner.components[component].responding
        try:
            with knock(endpoints(self._folder)[component]) as probe:
                await asyncio.wait_for(asyncio.get_running_loop().sock_recv(probe, 1), 2)
        except OSError:
            return False
        return True

    async def _listens(self, port: int) -> bool:
        lease = newest_lease(self._folder)
        owner = lease.owner() if lease else None
        if owner and not is_local(owner):
            return True  # a firewall may hide the port from this host
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return False
        writer.close()
        return True

    def check_components(self) -> None:
        lease = newest_lease(self._folder)
        owner = lease.owner() if lease else None
        if not lease or not owner or owner.stopping or (is_local(owner) and not lease.alive()):
            raise self._failure("supervisor", "has stopped")
        for name, process in owner.components.items():
            if process.restarts - self._restarts.setdefault(name, process.restarts) >= GIVE_UP_AFTER:
                raise self._failure(name, "keeps failing")

    def _failure(self, component: str, what: str) -> HpkError:
        details = diagnose(self._folder, component).replace("\n", "\n  ")
        return HpkError(lack_of_room(self._folder) or f"{component} {what}:\n  {details}")


def last_lines(path: Path, count: int) -> list[str]:
    try:
        return [line for line in path.read_text(errors="replace").splitlines() if line.strip()][-count:]
    except FileNotFoundError:
        return []
