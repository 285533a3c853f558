"""Starts a control plane: takes the lease, writes what the components will read, and starts their supervisor."""

import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.python import module_command
from hpk.config.cluster import ClusterInfo, NetworkChoice
from hpk.config.settings import Settings
from hpk.controlplane import components, credentials, host, relocation
from hpk.controlplane.changes import check_change
from hpk.controlplane.folder import cluster_id, create, previous_info, settle_etcd
from hpk.controlplane.lease import Lease, Stop, StopRequest, newest_lease, take
from hpk.controlplane.supervisor import Component, SupervisorConfig
from hpk.slurm.commands import clean_environment
from hpk.state.files import write_atomically, write_record
from hpk.state.installation import this_version
from hpk.state.layout import ClusterFolder, Contact
from hpk.state.origin import is_copy

Components = Callable[[ClusterFolder, ClusterInfo], tuple[Component, ...]]


@frozen
class StartOptions:
    """What a start is asked for. The rest of a ClusterInfo depends on the host."""

    settings: Settings
    network: NetworkChoice
    tools: Path
    images: Path
    backend: Literal["slurm", "local", "allocation"] = "slurm"
    joined: bool = False
    node_endpoint: tuple[str, int] | None = None
    node_is_empty: bool = False  # The API server has just shown that no pod is bound to the Node.


def lifetime_request(settings: Settings) -> StopRequest:
    """Asks the supervisor to stop when cluster.lifetime has passed, counted from now."""
    return StopRequest(deadline=time.time() + settings.cluster.lifetime if settings.cluster.lifetime else 0)


def start(
    folder: ClusterFolder,
    options: StartOptions,
    wanted: Components = components.control_plane,
    *,
    request: StopRequest | None = None,
    job: str = "",
) -> ClusterInfo:
    """Returns once the supervisor runs in the background. Raises OwnedError if another has the folder."""
    relocation.relocate(folder)
    last = newest_lease(folder)
    before = last.owner() if last else None
    with leased(folder, request or lifetime_request(options.settings), job) as (lease, ended), lease.beating():
        settle_etcd(folder, copy=bool(before and not before.ended and before.host != socket.gethostname()))
        info = _prepare(lease, options, ended, wanted, job)
        with folder.log("supervisor").open("ab") as log:
            process = subprocess.Popen(
                module_command("hpk.controlplane.supervisor", folder.root, lease.number),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=_environment(info),
                start_new_session=True,
            )
    while not ((owner := lease.owner()) and owner.pid == process.pid):
        if process.poll() is not None:
            raise HpkError(f"the supervisor ended at once; see {log.name}")
        time.sleep(0.01)
    return info


@contextlib.contextmanager
def leased(folder: ClusterFolder, request: StopRequest, job: str = "") -> Iterator[tuple[Lease, Stop]]:
    """Yields the lease and how the last owner left the jobs. An error gives the folder up again."""
    if is_copy(folder):
        raise HpkError(f"{folder.root} is a copy; `hpk up` makes it a cluster of its own")
    create(folder)
    last = newest_lease(folder)
    owner = last.owner() if last else None
    ended: Stop = "drain" if not last or (owner and owner.ended == "drain") else "keep"
    lease = take(folder, request, job)
    try:
        yield lease, ended
    except BaseException:
        lease.release(ended)
        raise


def _prepare(lease: Lease, options: StartOptions, ended: Stop, wanted: Components, job: str) -> ClusterInfo:
    """Write all that the supervisor and its components will read."""
    folder, previous = lease.cluster, previous_info(lease.cluster)
    if previous:
        check_change(
            previous,
            options.settings,
            options.backend,
            jobs_may_run=ended != "drain",
            has_jobs=lambda: bool(relocation.live_jobs(folder)),
            node_is_empty=options.node_is_empty,
        )
        remove_sockets(previous)
    origin = relocation.record_origin(folder)
    addresses = _addresses(folder, options.settings)
    info = ClusterInfo(
        id=cluster_id(folder),
        started=time.time(),
        version=this_version(),
        host=socket.gethostname(),
        job=job,
        address=addresses[0],
        ports=host.free_ports(previous.ports if previous else None),
        volumes=options.settings.volumes.folder or folder.volumes,
        sockets=host.socket_folder(previous.sockets if previous else None),
        **{name: value for name, value in vars(options).items() if name in ClusterInfo.model_fields},
    )
    lease.beat()
    write_atomically(folder.info, info.model_dump_json(indent=1).encode(), durable=True)
    config = SupervisorConfig(
        components=_after_controllers(wanted(folder, info), info) if origin.former_homes else wanted(folder, info),
        sockets=str(info.sockets),
        drain=components.drain(folder),
        renew=module_command("hpk.controlplane.credentials", folder.root),
        renew_at=credentials.issue(folder, info, addresses),
        api=None if info.joined else (info.address, info.ports.apiserver),
        job=job,
        parent=os.getpid() if info.backend == "allocation" else 0,
    )
    ports = info.ports
    home_port = ports.webhook if info.joined else 0  # a joined cluster has no webhook
    write_record(folder.contact, Contact(addresses, ports.link, ports.apiserver, ports.dns, home_port))
    write_record(lease.files.supervisor_config, config)
    return info


def _after_controllers(wanted: tuple[Component, ...], info: ClusterInfo) -> tuple[Component, ...]:
    """The controllers give the volumes of a moved home their new paths before they open the webhook's port."""
    waiting = () if info.joined else ("controller-manager", "kubelet")
    port = str(info.ports.webhook)
    return tuple(dataclasses.replace(each, after=port) if each.name in waiting else each for each in wanted)


def _environment(info: ClusterInfo) -> dict[str, str]:
    """Only a cluster inside an allocation is tied to the job that it is started from."""
    variables = dict(os.environ) if info.backend == "allocation" else clean_environment()
    return {name: value for name, value in variables.items() if not name.startswith("KUBE")}


def remove_sockets(info: ClusterInfo) -> None:
    """A supervisor removes its folder of sockets itself, unless it was killed."""
    with contextlib.suppress(OSError):
        if info.sockets.name.startswith("hpk-control-") and info.sockets.lstat().st_uid == os.getuid():
            shutil.rmtree(info.sockets)


def _addresses(folder: ClusterFolder, settings: Settings) -> tuple[str, ...]:
    reached = folder.reachable.read_text().strip() if folder.reachable.exists() else ""
    return host.addresses(str(settings.cluster.address or reached))
