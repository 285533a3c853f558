"""`hpk join`."""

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
from collections.abc import Sequence
from pathlib import Path

import click
from pydantic import ValidationError

from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.base.records import Json
from hpk.cli.ui import say, step
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, require_slurm, start_options
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane import components
from hpk.controlplane.child import Component
from hpk.controlplane.folder import previous_info
from hpk.controlplane.owner import is_local, live_owner, newest_lease
from hpk.controlplane.ready import Readiness
from hpk.controlplane.start import orders_for, start
from hpk.controlplane.stop import stop
from hpk.join.invitation import GREETING, Invitation, invite, remove_node
from hpk.join.membership import TUNNEL_SOCKET, Membership
from hpk.kube.api import Api
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools

MAX_INVITATION = 1 << 20


@click.command()
@click.option("--kubeconfig", type=click.Path(path_type=Path), help="The cluster to join, which this host can reach.")
@click.option("--node-name", help="The Node's name in that cluster. By default, the setting node.name.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting for this Node only.")
@click.option("--leave", is_flag=True, help="End the Node's jobs, and remove it.")
@click.option("--tunnel", is_flag=True, help="Reach the cluster through standard input and output, as the chart does.")
def command(
    kubeconfig: Path | None, node_name: str | None, assignments: tuple[str, ...], leave: bool, tunnel: bool
) -> None:
    """Add this Slurm site to an existing Kubernetes, as a tainted Node.

    The Node's state is in $HPK_HOME/joined/NAME. With HPK_HOME set to that, `hpk status`, `hpk logs` and `hpk down`
    work on it.
    """
    if [bool(kubeconfig), leave, tunnel].count(True) != 1:
        raise click.UsageError("Give one of --kubeconfig FILE, --leave and --tunnel.")
    home = Home.find()
    if tunnel:
        _serve_tunnel(home)
        return
    settings = _settings(home, node_name, assignments)
    if kubeconfig:
        _join_directly(home, settings, kubeconfig.expanduser())
    else:
        _leave(_folder(home, settings), settings.node.name)


def _settings(home: Home, node: str | None, assignments: Sequence[str]) -> Settings:
    named = [*assignments, f"node.name={json.dumps(node.strip().lower())}"] if node is not None else [*assignments]
    settings = home.settings(named)
    if "pod_cidr" in settings.network.model_fields_set:
        return settings
    # The default range is many clusters' own, and two sites should not share one. This is within RFC 2544's.
    block = hashlib.sha256(settings.node.name.encode()).digest()[0] % 32
    return home.settings([*named, f"network.pod_cidr=198.{18 + block // 16}.{block % 16 * 16}.0/20"])


def _folder(home: Home, settings: Settings) -> ClusterFolder:
    return ClusterFolder(home.root / "joined" / settings.node.name / "cluster")


def _join_directly(home: Home, settings: Settings, kubeconfig: Path) -> None:
    async def invitation() -> Invitation:
        async with Api(kubeconfig) as api:
            return await invite(api, settings.node.name)

    async def until_ready(info: ClusterInfo) -> None:
        async with Api(folder.service_kubeconfig) as api:
            ready = Readiness(folder, info, api)
            await ready.node()
            await ready.dns()

    folder = _folder(home, settings)
    with step("Asking the cluster"):
        accepted = asyncio.run(invitation())
    ensure_tools(home)
    with step(f"Node {settings.node.name}"):
        stop(folder, "keep")  # the credentials may be new
        asyncio.run(until_ready(_start(home, settings, accepted, _user_of(home, kubeconfig))))
    say(f"Pods that tolerate the taint virtual-kubelet.io/provider can now run on {settings.node.name}.")
    say(f"To end its jobs and remove it: hpk join --leave --node-name {settings.node.name}")


def _user_of(home: Home, kubeconfig: Path) -> Json:
    """The current user's entry, with its files inside it, since the originals may not last."""
    kubectl = Tools(home.tools).program("kubectl")
    view = [str(kubectl), f"--kubeconfig={kubeconfig}", "config", "view", "--minify", "--flatten", "-o", "json"]
    result = subprocess.run(view, capture_output=True, text=True, check=False)
    if result.returncode:
        raise HpkError(f"cannot use the kubeconfig {kubeconfig}: {result.stderr.strip()}")
    user: Json = json.loads(result.stdout)["users"][0]["user"]
    if "tokenFile" in user:
        user["tokenFile"] = str(kubeconfig.absolute().parent / user["tokenFile"])
    return user


def _start(home: Home, settings: Settings, invitation: Invitation, user: Json | None = None) -> ClusterInfo:
    """Keeps what already runs on this host as wished. Otherwise starts anew, and adopts the jobs."""
    require_slurm("Load its module first.")
    folder = _folder(home, settings)
    membership, info, owner = Membership(folder), previous_info(folder), live_owner(folder)
    before = membership.invitation()
    if before and before.cluster_uid != invitation.cluster_uid:
        raise HpkError(
            f"this account has joined another cluster as {invitation.node}; choose a different name, "
            f"or end that one's jobs with `hpk join --leave --node-name {invitation.node}`"
        )
    unchanged = info and (info.settings, info.node_endpoint) == (settings, invitation.endpoint)
    if info and unchanged and owner and is_local(owner) and not owner.stopping:
        membership.accept(invitation, user, info.ports.apiserver)
        return info

    def wanted(folder: ClusterFolder, info: ClusterInfo) -> tuple[Component, ...]:
        membership.accept(invitation, user, info.ports.apiserver)
        argv = module_command("hpk.join.gateway", folder.root)
        gateway = Component("gateway", argv, inherit=True, grace=0, stays=True)
        return gateway, components.coredns(folder, info), components.kubelet(folder, after=str(info.ports.apiserver))

    stop(folder, "keep")
    wish = dataclasses.replace(start_options(home, settings, "slurm"), joined=True, node_endpoint=invitation.endpoint)
    return start(folder, wish, wanted)


def _serve_tunnel(home: Home) -> None:
    try:
        invitation = Invitation.model_validate_json(sys.stdin.buffer.readline(MAX_INVITATION))
    except ValidationError as error:
        problem = error.errors()[0]
        raise HpkError(
            f"--tunnel is for hpk's chart, of the same version as this hpk ({problem['loc']}: {problem['msg']})"
        ) from None
    settings = _settings(home, invitation.node, invitation.settings)
    ensure_tools(home)
    info = _start(home, settings, invitation)
    threading.Thread(target=_extend_lifetime, args=(_folder(home, settings), settings), daemon=True).start()
    _splice(_connect(info.sockets / TUNNEL_SOCKET, settings.cluster.start_timeout))


def _connect(path: Path, patience: float) -> socket.socket:
    deadline, gateway = time.monotonic() + patience, socket.socket(socket.AF_UNIX)
    while gateway.connect_ex(str(path)):
        if time.monotonic() > deadline or not path.parent.exists():
            raise HpkError("the gateway does not start; see its log under $HPK_HOME/joined")
        time.sleep(0.1)
    return gateway


def _splice(gateway: socket.socket) -> None:
    """The chart sends nothing between its invitation and the greeting, so stdin's buffer is empty."""

    def inward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 18):
                gateway.sendall(data)
            gateway.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=inward, daemon=True).start()
    data = GREETING
    with contextlib.suppress(OSError):
        while data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            data = gateway.recv(1 << 18)


def _extend_lifetime(folder: ClusterFolder, settings: Settings) -> None:
    """So cluster.lifetime counts from the last contact, and ends the jobs of a cluster that never comes back."""
    while settings.cluster.lifetime:
        with contextlib.suppress(OSError):
            if (claim := newest_lease(folder)) and (request := claim.stop_request()) and not request.stop:
                claim.order(orders_for(settings))
        time.sleep(min(settings.cluster.lifetime / 3, 600))


def _leave(folder: ClusterFolder, node: str) -> None:
    async def remove() -> None:
        async with Api(folder.kubeconfig) as api:
            await remove_node(api, node)

    if not folder.root.exists():
        say(f"This account has not joined a cluster as {node}.")
        return
    with step("Ending jobs"):
        stop(folder, "drain")
    invitation = Membership(folder).invitation()
    try:
        if invitation and not invitation.endpoint:  # the chart removes its Node itself
            with step(f"Removing the Node {node}"):
                asyncio.run(remove())
    except HpkError as error:
        raise HpkError(
            f"the jobs have ended, but the Node is left ({error}); run `kubectl delete node {node}`"
        ) from error
    finally:
        shutil.rmtree(folder.root.parent)
