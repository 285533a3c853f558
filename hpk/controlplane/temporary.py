"""Stops the temporary control plane of `hpk run` and removes its state folder, for the run or for its sweeper."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from hpk.backends.record import read_job
from hpk.base.errors import HpkError
from hpk.controlplane.folder import previous_info
from hpk.controlplane.job import has_ended
from hpk.controlplane.lease import CLOCK_SKEW, Lease, is_local, newest_lease
from hpk.controlplane.start import remove_sockets
from hpk.controlplane.stop import request_stop, stop
from hpk.state.layout import ClusterFolder, PodFolder
from hpk.state.origin import displacement
from hpk.state.volumes import remove_cluster

POLL_SECONDS = 20
PATIENCE = 15  # for pods to end after SIGTERM; Slurm's SIGKILL follows after KillWait, which is 30 s by default


def new_folder(runs: Path, job_id: str) -> ClusterFolder:
    for path in runs.glob("*"):  # a node failure or SIGKILL leaves no time to clean up
        with contextlib.suppress(OSError, HpkError):
            if _abandoned(path, newest_lease(ClusterFolder(path))):
                _remove(ClusterFolder(path))
    return ClusterFolder(runs / f"{job_id}-{os.urandom(3).hex()}")


def await_end(job_id: str) -> None:
    while not has_ended(job_id):
        time.sleep(POLL_SECONDS)


def dispose(folder: ClusterFolder, out_of_time: Callable[[], bool]) -> None:
    """End the pods and the processes, and remove the folder. Once time has run out, kill what is left."""
    lease = newest_lease(folder)
    owner = lease.owner() if lease else None
    if lease and owner and owner.pid != os.getpid() and lease.alive():
        request_stop(lease, "keep" if _all_ended(folder) else "drain")
        while lease.alive():
            if out_of_time():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(owner.pid, signal.SIGKILL)  # its components die with it, so none writes the folder anew
            time.sleep(0.01)
    elif owner and not owner.ended and not out_of_time():
        with contextlib.suppress(OSError, HpkError):  # the steps end with the allocation in any case
            stop(folder, "drain")
    _remove(folder)


def _all_ended(folder: ClusterFolder) -> bool:
    """Whether all pods have ended, so that draining, which takes a second, can be left out."""
    pods = [PodFolder(path) for path in folder.pods.glob("*")]
    deadline = time.monotonic() + 0.5  # a pod's step ends a moment after the pod
    while pods := [pod for pod in pods if not pod.exit.exists() and (not (job := read_job(pod)) or job.alive)]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _abandoned(path: Path, lease: Lease | None) -> bool:
    owner = lease.owner() if lease else None
    if lease and owner and is_local(owner) and not owner.ended:
        return not lease.alive()
    return time.time() - (lease.heartbeat() if lease else path.stat().st_mtime) > CLOCK_SKEW


def _remove(folder: ClusterFolder) -> None:
    info = None if displacement(folder) else previous_info(folder)  # A copy names the original's sockets.
    for last_try in (False, False, False, True):  # a pod that is being killed may still write
        try:
            remove_cluster(folder)
            break
        except OSError:
            if last_try:
                raise
            time.sleep(0.3)
    if info:
        remove_sockets(info)
