"""`hpk join`: runs a kubelet for another cluster, with a gateway in the place of a local API server."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.base.records import Json
from hpk.base.streams import both_ways, copy, read_from, write_to
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, start_options, tools_for
from hpk.commands.progress import step
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane import components
from hpk.controlplane.changes import check_change
from hpk.controlplane.folder import previous_info
from hpk.controlplane.lease import is_local, live_owner, newest_lease
from hpk.controlplane.ready import Readiness
from hpk.controlplane.relocation import live_jobs, relocate
from hpk.controlplane.start import lifetime_request, start
from hpk.controlplane.stop import stop
from hpk.controlplane.supervisor import Component
from hpk.join.invitation import GREETING, TUNNEL_SOCKET, Invitation, Joined, invite, remove_node
from hpk.kube.api import Api
from hpk.slurm.open import require
from hpk.state.files import remove_tree_when_closed
from hpk.state.installation import this_version
from hpk.state.layout import ClusterFolder
from hpk.state.origin import is_copy
from hpk.tools.paths import Tools

MAX_INVITATION = 1 << 20

T = TypeVar("T")


def node_settings(home: Home, node: str | None, assignments: Sequence[str]) -> Settings:
    named = [*assignments, f"node.name={json.dumps(node.strip().lower())}"] if node is not None else [*assignments]
    settings = home.settings(named)
    if "pod_cidr" in settings.network.model_fields_set:
        return settings
    # Many clusters use the default range themselves, and two sites need different ones. RFC 2544 reserves these.
    block = hashlib.sha256(settings.node.name.encode()).digest()[0] % 32
    return home.settings([*named, f"network.pod_cidr=198.{18 + block // 16}.{block % 16 * 16}.0/20"])


def join_directly(home: Home, settings: Settings, kubeconfig: Path) -> None:
    async def invitation() -> Invitation:
        async with Api(kubeconfig) as api:
            return await invite(api, settings.node.name)

    async def until_ready(info: ClusterInfo) -> None:
        async with Api(folder.service_kubeconfig) as api:
            ready = Readiness(folder, info, api)
            await ready.node()
            await ready.dns()

    folder = home.joined(settings.node.name)
    with step("Asking the cluster"):
        accepted = asyncio.run(invitation())
    ensure_tools(home)
    with step(f"Node {settings.node.name}"):
        relocate(folder)
        _check_settings(folder, settings)
        stop(folder, "keep")  # the credentials may be new
        asyncio.run(until_ready(_start(home, settings, accepted, _user_of(home, kubeconfig))))


def _user_of(home: Home, kubeconfig: Path) -> Json:
    """The current user's entry, with its files inside it, since the originals may not last."""
    kubectl = Tools(tools_for(home, home.settings().tools.programs)).program("kubectl")
    view = [str(kubectl), f"--kubeconfig={kubeconfig}", "config", "view", "--minify", "--flatten", "-o", "json"]
    result = subprocess.run(view, capture_output=True, text=True, check=False)
    if result.returncode:
        raise HpkError(f"cannot use the kubeconfig {kubeconfig}: {result.stderr.strip()}")
    user: Json = json.loads(result.stdout)["users"][0]["user"]
    if "tokenFile" in user:
        user["tokenFile"] = str(kubeconfig.absolute().parent / user["tokenFile"])
    return user


def _start(home: Home, settings: Settings, invitation: Invitation, user: Json | None = None) -> ClusterInfo:
    """Keeps a control plane that runs on this host with these settings. Otherwise starts one, which adopts the jobs."""
    require(settings.slurm, "Load its module first.")
    folder = home.joined(settings.node.name)
    relocate(folder)
    joined, info, owner = Joined(folder), previous_info(folder), live_owner(folder)
    before = joined.invitation()
    if before and before.cluster_uid != invitation.cluster_uid:
        raise HpkError(
            f"this account has joined another cluster as {invitation.node}; choose a different name, "
            f"or end that one's jobs with `hpk join --leave --node-name {invitation.node}`"
        )
    wanted_now = settings, invitation.endpoint, this_version()
    unchanged = info and (info.settings, info.node_endpoint, info.version) == wanted_now
    if info and unchanged and owner and is_local(owner) and not owner.stopping:
        joined.accept(invitation, user, info.ports.apiserver)
        return info

    def wanted(folder: ClusterFolder, info: ClusterInfo) -> tuple[Component, ...]:
        joined.accept(invitation, user, info.ports.apiserver)
        argv = module_command("hpk.join.gateway", folder.root)
        gateway = Component("gateway", argv, inherit=True, grace=0, stays=True)
        return gateway, components.coredns(folder, info), components.kubelet(folder, after=str(info.ports.apiserver))

    _check_settings(folder, settings)
    stop(folder, "keep")
    options = dataclasses.replace(
        start_options(home, settings, "slurm"), joined=True, node_endpoint=invitation.endpoint
    )
    return start(folder, options, wanted)


def _check_settings(folder: ClusterFolder, settings: Settings) -> None:
    """This comes before the running Node is stopped, so that a refusal leaves it running."""
    if previous := previous_info(folder):
        check_change(previous, settings, "slurm", jobs_may_run=True, has_jobs=lambda: bool(live_jobs(folder)))


def serve_tunnel(home: Home) -> None:
    """Run by the chart over SSH: reads its invitation, starts the Node, and connects the session to the gateway."""
    try:
        invitation = Invitation.model_validate_json(sys.stdin.buffer.readline(MAX_INVITATION))
    except ValidationError as error:
        problem = error.errors()[0]
        raise HpkError(
            f"--tunnel is for hpk's chart, of the same version as this hpk ({problem['loc']}: {problem['msg']})"
        ) from None
    settings = node_settings(home, invitation.node, invitation.settings)
    ensure_tools(home)
    info = _start(home, settings, invitation)
    threading.Thread(target=_extend_lifetime, args=(home.joined(settings.node.name), settings), daemon=True).start()
    asyncio.run(_splice(_connect(info.sockets / TUNNEL_SOCKET, settings.cluster.start_timeout)))


def _connect(path: Path, patience: float) -> socket.socket:
    deadline, gateway = time.monotonic() + patience, socket.socket(socket.AF_UNIX)
    while gateway.connect_ex(str(path)):
        if time.monotonic() > deadline or not path.parent.exists():
            raise HpkError("the gateway does not start; see its log under $HPK_HOME/joined")
        time.sleep(0.1)
    return gateway


async def _splice(gateway: socket.socket) -> None:
    """The chart sends nothing between its invitation and the greeting, so stdin's buffer is empty."""

    async def write_out(data: bytes) -> None:
        if not data:
            raise ConnectionError("the gateway has ended the session")
        while data:
            data = data[await _when_ready(os.write, 1, data) :]

    reader, writer = await asyncio.open_unix_connection(sock=gateway)
    with contextlib.closing(writer), contextlib.suppress(OSError):
        os.set_blocking(0, False)
        os.set_blocking(1, False)
        await write_out(GREETING)
        inward = copy(lambda: _when_ready(os.read, 0, 1 << 18), write_to(writer))
        await both_ways(inward, copy(read_from(reader), write_out))


async def _when_ready(call: Callable[[int, Any], T], descriptor: int, argument: object) -> T:
    """Reads stdin or writes stdout. asyncio's pipe transports fail where sshd gives one socket for both."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    watch, forget = (loop.add_writer, loop.remove_writer) if descriptor else (loop.add_reader, loop.remove_reader)
    while True:
        with contextlib.suppress(BlockingIOError):
            return call(descriptor, argument)
        ready.clear()
        watch(descriptor, ready.set)
        await ready.wait()
        forget(descriptor)


def _extend_lifetime(folder: ClusterFolder, settings: Settings) -> None:
    """Makes cluster.lifetime count from the last contact, so that jobs end only if the chart never comes back."""
    while settings.cluster.lifetime:
        with contextlib.suppress(OSError):
            if (lease := newest_lease(folder)) and (request := lease.stop_request()) and not request.stop:
                lease.set_stop_request(lifetime_request(settings))
        time.sleep(min(settings.cluster.lifetime / 3, 600))


def leave_cluster(folder: ClusterFolder, node: str) -> bool:
    """Returns False if this account has not joined a cluster under that name."""

    async def remove() -> None:
        async with Api(folder.kubeconfig) as api:
            await remove_node(api, node)

    if not folder.root.exists():
        return False
    if is_copy(folder):  # The Node and its jobs are the original's.
        shutil.rmtree(folder.root.parent)
        return True
    with step("Ending jobs"):
        stop(folder, "drain")
    invitation = Joined(folder).invitation()
    try:
        if invitation and not invitation.endpoint:  # the chart removes its Node itself
            with step(f"Removing the Node {node}"):
                asyncio.run(remove())
    except HpkError as error:
        raise HpkError(
            f"the jobs have ended, but the Node is left ({error}); run `kubectl delete node {node}`"
        ) from error
    finally:
        remove_tree_when_closed(folder.root.parent)
    return True
