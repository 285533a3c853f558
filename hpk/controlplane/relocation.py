"""Makes a state folder that was moved or copied a cluster of its own, or says why it cannot be one.

Either gets a new id: a copy whose original was then renamed looks just like a move, and two clusters with one id cancel
each other's jobs. The new origin is written last, so a run that is cut short is simply repeated.
hpk/controllers/relocation.py then gives the PersistentVolumes their new paths.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from hpk.backends.pools.files import pool_folders
from hpk.backends.record import JobRecord, read_job, store_job
from hpk.base.errors import HpkError
from hpk.controlplane import host
from hpk.controlplane.folder import cluster_id, previous_info
from hpk.controlplane.lease import LEASE_SECONDS, newest_lease
from hpk.model.job import Job
from hpk.state.files import remove_tree, write_atomically, write_record
from hpk.state.layout import ClusterFolder, PodFolder
from hpk.state.origin import Displacement, Origin, displacement, is_same_file, read_origin
from hpk.state.volumes import Volumes

AGENTS_KEYS = ("link-*", "network.key")


def record_origin(folder: ClusterFolder) -> Origin:
    """For each start. A path that is spelled anew keeps its old spelling as a former home, since a link may go."""
    last = read_origin(folder)
    if last and last.root != str(folder.root):
        _point_volumes(folder, Displacement(last, copied=False))
    origin = _origin_here(folder, last)
    if origin != last or not folder.origin.exists():
        write_record(folder.origin, origin, durable=True)
    return origin


def check(folder: ClusterFolder, found: Displacement) -> None:
    """Raises HpkError if the folder cannot be made a cluster of its own. It changes nothing."""
    home, old_home = folder.root.parent, found.old.root.parent
    is_copy = f"{home} is a copy of {old_home}"
    if found.copied:
        for path in (folder.root, *sorted(folder.root.iterdir())):
            if is_same_file(path, found.old.root / path.relative_to(folder.root)):
                raise HpkError(
                    f"{is_copy}, but {path} is a link to the original's files. Put a real copy in its place, "
                    "or remove this cluster with `hpk delete`, which leaves the original alone."
                )
        if _was_copied_from_running(folder, found.old):
            raise HpkError(
                f"{is_copy}, made while that cluster was running, as it still is, so its files may be half written. "
                "Run `hpk down` there, and copy it again."
            )
    elif _goes_on_running(folder):
        raise HpkError(
            f"this cluster's control plane runs with HPK_HOME={old_home}, a path that does not lead here on this host. "
            "Use a path that all nodes share, or run `hpk down` first."
        )
    elif live_jobs(folder) or folder.control_job.exists():
        raise HpkError(
            f"this home was moved from {old_home} while it had jobs, which use that path. "
            "Move it back to keep them, or end them with `hpk down`."
        )
    destinations = Volumes(folder).destinations(found.old, copied=found.copied)
    if shared := sorted(path for path, new in destinations.items() if not new):
        raise HpkError(
            f"{is_copy}, but {len(shared)} volume(s) lie outside it (see volumes.folder) and belong to the original, "
            f"such as {shared[0]}. Copy each into {folder.volumes}/, "
            "or remove this cluster with `hpk delete`, which leaves them alone."
        )


def relocate(folder: ClusterFolder) -> Displacement | None:
    """Returns what had happened to the folder, or None if there was nothing to do."""
    if not displacement(folder):
        return None
    with _alone(folder):
        if found := displacement(folder):
            check(folder, found)
            write_record(folder.origin, found.origin, durable=True)  # It keeps the old id until all is done.
            _point_volumes(folder, found)
            _forget_jobs(folder)
            _new_identity(folder, copied=found.copied)
            write_record(folder.origin, _origin_here(folder, found.origin), durable=True)
        return found


def live_jobs(folder: ClusterFolder) -> list[PodFolder]:
    """The pods and pools whose jobs were left running, and are not known to have ended since."""
    folders = [*map(PodFolder, folder.pods.glob("*")), *pool_folders(folder)]
    return [each for each in folders if (record := read_job(each)) and record.alive and not each.exit.exists()]


def _was_copied_from_running(folder: ClusterFolder, original: ClusterFolder) -> bool:
    with contextlib.suppress(PermissionError):
        ours, theirs = newest_lease(folder), newest_lease(original)
        if ours and theirs and ours.number == theirs.number:
            return theirs.alive()
    return False


def _goes_on_running(folder: ClusterFolder) -> bool:
    """A control plane whose folder has really been moved ends at its next heartbeat."""
    lease, deadline = newest_lease(folder), time.monotonic() + LEASE_SECONDS
    while lease and lease.alive(sure=True):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.2)
    return False


@contextlib.contextmanager
def _alone(folder: ClusterFolder) -> Iterator[None]:
    """The lease cannot serve here, since the one in the folder is the original's."""
    with folder.format.open("a") as file:
        with contextlib.suppress(OSError):  # Some shared filesystems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _origin_here(folder: ClusterFolder, last: Origin | None) -> Origin:
    here = Origin(str(folder.root), cluster_id(folder))
    last = last or here
    homes = {*last.former_homes, os.path.dirname(last.root)} - {os.path.dirname(here.root)}
    return Origin(here.root, here.id, tuple(sorted(homes)), tuple(sorted({*last.former_ids, last.id} - {here.id})))


def _point_volumes(folder: ClusterFolder, found: Displacement) -> None:
    volumes = Volumes(folder)
    for path in filter(None, volumes.destinations(found.old, copied=found.copied).values()):
        volumes.point(path)


def _forget_jobs(folder: ClusterFolder) -> None:
    """Steps and local processes are signalled by their recorded ids, so no record of a live one may stay."""
    for pod in map(PodFolder, list(folder.pods.glob("*"))):
        if (record := read_job(pod)) and record.alive:
            if pod.exit.exists():  # Its report and logs are whole.
                store_job(pod, JobRecord(Job("ended", record.job.id, node=record.job.node)))
            else:
                remove_tree(pod.root)
    for path in (folder.pools, folder.control_job, folder.contact, folder.notices, folder.leases):
        remove_tree(path)


def _new_identity(folder: ClusterFolder, *, copied: bool) -> None:
    """A copy also gets new ports and keys, so that no kubeconfig or token of the original leads into it."""
    new_id = os.urandom(4).hex()
    for pattern in ("*",) if copied else AGENTS_KEYS:
        for path in list(folder.pki.glob(pattern)):
            path.unlink()
    if info := previous_info(folder):
        changes = {
            "id": new_id,
            "sockets": info.sockets.with_name(f"hpk-control-{new_id}"),
            "ports": host.free_ports(None) if copied else info.ports,
        }
        write_atomically(folder.info, info.model_copy(update=changes).model_dump_json(indent=1).encode(), durable=True)
    write_atomically(folder.id, new_id.encode(), durable=True)
