"""Stopping a cluster from any host."""

import contextlib
import dataclasses
import os
import signal
import time
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.controlplane import components, job
from hpk.controlplane.folder import read_info
from hpk.controlplane.lease import Lease, Stop, StopRequest, is_local, newest_lease
from hpk.controlplane.start import leased, remove_sockets
from hpk.controlplane.supervisor import Supervised, run_to_end
from hpk.state.layout import ClusterFolder


def stop(folder: ClusterFolder, how: Stop) -> None:
    """Returns once the processes are gone, and with "drain" the jobs too, even if the control plane had died."""
    lease = newest_lease(folder)
    if not lease:
        return
    stop_lease(lease, how)
    owner = lease.owner()
    if how == "drain" and not (owner and owner.ended == "drain"):
        _drain_alone(folder)


def shut_down(folder: ClusterFolder, how: Stop) -> None:
    """As `stop`, and no job of `hpk up --as-job` takes over."""
    chained = job.abandon(folder)
    if chained:
        job.cancel(folder, "--state=PENDING")
    stop(folder, how)
    if chained:
        job.cancel(folder)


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
