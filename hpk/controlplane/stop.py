"""Stopping a cluster from any host."""

import contextlib
import dataclasses
import logging
import os
import signal
import time
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.controlplane import components, job
from hpk.controlplane.folder import previous_info, read_info
from hpk.controlplane.lease import Lease, Stop, StopRequest, is_local, newest_lease
from hpk.controlplane.start import leased, remove_sockets
from hpk.controlplane.supervisor import Supervised, run_to_end
from hpk.etcd import backups, store
from hpk.etcd.bolt import DamagedError
from hpk.etcd.client import Etcd
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)


def stop(folder: ClusterFolder, how: Stop) -> None:
    """Returns once the processes are gone, and with "drain" the jobs too, even if the control plane had died."""
    lease = newest_lease(folder)
    if not lease:
        return
    stop_lease(lease, how)
    owner = lease.owner()
    if how == "drain" and not (owner and owner.ended == "drain"):
        _drain_alone(folder)


def shut_down(folder: ClusterFolder, how: Stop, *, backup: bool = True) -> None:
    """As `stop`, but no job of `hpk up --as-job` takes over, and the objects are backed up."""
    if backup:
        rescue(folder)
    chained = job.abandon(folder)
    if chained:
        job.cancel(folder, "--state=PENDING")
    stop(folder, how)
    if chained and not (how == "keep" and job.hosts(folder)):  # Such a job ends by itself with its last pod.
        job.cancel(folder)
    if backup:
        _back_up(folder)


def rescue(folder: ClusterFolder) -> None:
    """An etcd whose files were removed still has all objects, until it stops. Back them up, if it runs on this host."""
    if not store.is_present(folder.etcd) and (info := previous_info(folder)) and info.backend != "allocation":
        lease = newest_lease(folder)
        owner = lease.owner() if lease else None
        if lease and owner and is_local(owner) and lease.alive() and "etcd" in owner.components:
            with contextlib.suppress(OSError):
                backups.from_running(Etcd(info.sockets), info.id, backups.new_path(folder))


def _back_up(folder: ClusterFolder) -> None:
    """A cluster must stop even if this fails. Damaged files give no backup, and so never push out a good one."""
    info = previous_info(folder)
    if not info or info.joined or not info.settings.cluster.backups or not folder.etcd.exists():
        return
    try:
        newest = backups.kept(folder)[:1]
        if not newest or newest[0].stat().st_mtime <= (folder.etcd / store.DATABASE).stat().st_mtime:
            backups.from_stopped(folder, info.id, backups.new_path(folder))
            backups.prune(folder, info.settings.cluster.backups)
    except (OSError, DamagedError) as error:
        log.warning("warning: no backup of the cluster's objects was made: %s", error)


def request_stop(lease: Lease, how: Stop) -> None:
    lease.set_stop_request(dataclasses.replace(lease.stop_request() or StopRequest(), stop=how))
    owner = lease.owner()
    # An owner without components may still be the `hpk up` that starts them, which the signal would kill.
    if owner and is_local(owner) and owner.components:
        with contextlib.suppress(ProcessLookupError):
            os.kill(owner.pid, signal.SIGUSR1)


def stop_lease(lease: Lease, how: Stop) -> None:
    """Stop this lease's control plane, if it runs, and wait until it has ended."""
    if not lease.alive():
        return
    request_stop(lease, how)
    owner = lease.owner()
    deadline = time.monotonic() + components.DRAIN_SECONDS + 60
    while lease.alive():
        if time.monotonic() > deadline:
            raise HpkError(f"the control plane on {owner.host if owner else 'its host'} does not stop; see `hpk logs`")
        time.sleep(0.02 if owner and is_local(owner) else 0.3)


def _drain_alone(folder: ClusterFolder) -> None:
    """End the jobs of a control plane that no longer runs."""
    with leased(folder, StopRequest()) as (lease, _):
        if info := read_info(folder):
            remove_sockets(info)
            child = Supervised(components.drain(folder), folder.log("kubelet"), Path("/"))
            with lease.beating():
                if not run_to_end(child):
                    raise HpkError("could not end all of the cluster's jobs; see `hpk logs kubelet`, and try again")
        lease.release("drain")
