"""`hpk backup` and `hpk restore`."""

import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hpk.backends.record import read_job
from hpk.base.errors import HpkError
from hpk.base.records import BadRecordError
from hpk.base.units import format_duration
from hpk.commands.home import Home
from hpk.commands.progress import step, warn
from hpk.commands.relocate import settle_home
from hpk.commands.up import Say, bring_up
from hpk.controlplane import job
from hpk.controlplane.folder import previous_info
from hpk.controlplane.lease import StopRequest, is_local, live_owner
from hpk.controlplane.start import leased
from hpk.controlplane.stop import rescue, shut_down
from hpk.etcd import backups, store
from hpk.etcd.backups import Header
from hpk.etcd.bolt import DamagedError, Pair
from hpk.etcd.client import Etcd
from hpk.etcd.health import require_intact
from hpk.model.plan import Plan
from hpk.state import spared
from hpk.state.files import read_record, remove_tree
from hpk.state.layout import ClusterFolder, PodFolder
from hpk.state.origin import is_copy, own_ids
from hpk.state.terms import current_folder

REMOTE_WAIT = 180  # NFS can take a minute to show a new file, in each direction
_UID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def make_backup(folder: ClusterFolder, target: Path | None) -> Path:
    """Returns the file, which without a `target` is one of those that the cluster keeps."""
    cluster, info = _cluster_id(folder), previous_info(folder)
    owner = None if is_copy(folder) else live_owner(folder)
    if target:
        _check_target(target)
    path = target or backups.new_path(folder)
    if not owner:
        require_intact(folder)
        try:
            backups.from_stopped(folder, cluster, path)
        except DamagedError as error:
            raise HpkError(f"cannot back up {folder.etcd}: {error}") from error
    elif info and is_local(owner):
        try:
            backups.from_running(Etcd(info.sockets), cluster, path)
        except (ConnectionError, FileNotFoundError) as error:
            raise HpkError("etcd does not answer; see `hpk status` and `hpk logs etcd`") from error
    else:
        path = _ask_controllers(folder, owner.host)
        if target:
            backups.write(target, backups.read_header(path), backups.read_pairs(path))
    if info and info.settings.cluster.backups:
        backups.prune(folder, info.settings.cluster.backups)
    return target or path


def _check_target(target: Path) -> None:
    if not target.parent.is_dir():
        raise HpkError(f"there is no folder {target.parent}")
    if target.is_dir():
        raise HpkError(f"{target} is a folder; name a file")
    if target.exists() and not (target.is_file() and target.stat().st_size == 0):
        try:
            backups.read_header(target)
        except HpkError as error:
            raise HpkError(f"{target} exists and is not a backup, so hpk will not replace it") from error


def _ask_controllers(folder: ClusterFolder, host: str) -> Path:
    """etcd listens only on its own host."""
    before, deadline = backups.kept(folder), time.monotonic() + REMOTE_WAIT
    folder.backup_wanted.touch(0o600)
    with step(f"Waiting for the control plane on {host}"):
        while folder.backup_wanted.exists() or not (new := [p for p in backups.kept(folder) if p not in before]):
            if time.monotonic() > deadline:
                raise HpkError(f"the control plane on {host} has made no backup; see `hpk logs controllers`")
            time.sleep(0.5)
    return new[0]


def restore(home: Home, source: Path | None, confirm: Callable[[str], bool], say: Say, *, empty: bool = False) -> None:
    """Nothing is stopped or moved until the whole backup has been read, and the user has agreed."""
    folder = home.cluster
    settle_home(home)
    cluster, info, chained = _cluster_id(folder), previous_info(folder), job.read_chain(folder)
    home.settings()  # A mistake in them would keep the cluster from starting again.
    rescue(folder)
    path = None if empty else source or _newest(folder)
    header = _checked(path, folder) if path else Header(cluster, time.time(), 0)
    what = f"{path}, made {format_duration(max(time.time() - header.time, 0))} ago" if path else "none at all"
    if not confirm(f"Replace the cluster's objects with {'those of ' if path else ''}{what}? Jobs go on running."):
        raise HpkError("nothing was changed; answer y, or pass --yes")
    data = folder.etcd.resolve()  # The user may have linked it to another filesystem.
    draft, known = data.with_name(f".{data.name}.restoring"), set[str]()
    with step("Stopping the control plane"):
        shut_down(folder, "keep", backup=False)
    with step("Restoring the objects"), leased(folder, StopRequest()) as (lease, ended), lease.beating():
        data.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_tree(draft)
        try:
            store.create(draft, _noting_uids(backups.read_pairs(path) if path else (), known), _new_revision(header))
            spared.bar_reruns(folder, known)
            spared.spare_all(folder)  # The folders that were just made count too.
            aside = _set_aside(data)
            draft.rename(data)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        lease.release(ended)
    say(f"Restored {what}." if path else "The cluster has no objects now. Its volumes' folders are kept.")
    if aside:
        say(f"etcd's former files are in {aside}. Remove them once all is well.")
    if unknown := [_describe(current_folder(folder, uid)) for uid in sorted(spared.uids(folder) - known)]:
        say(f"The backup does not know these pods. They are left alone, with their logs in {folder.pods}/UID/logs:")
        for line in unknown:
            say(f"  {line}")
    if chained:
        say("Start the cluster again with `hpk up --as-job`, which adopts the jobs.")
    else:
        bring_up(home, (), (), say, local=bool(info and info.backend == "local"), as_job=False)


def _cluster_id(folder: ClusterFolder) -> str:
    info = previous_info(folder)
    if info and info.joined:
        raise HpkError("this Node has joined another cluster, which holds all of its objects")
    cluster = folder.id.read_text().strip() if folder.id.exists() else ""
    if not (cluster or info):
        raise HpkError(f"there is no cluster in {folder.root.parent}, and a backup belongs to the cluster that made it")
    return cluster or (info.id if info else "")


def _newest(folder: ClusterFolder) -> Path:
    for path in backups.kept(folder):
        try:
            _checked(path, folder)
            return path
        except HpkError as error:
            warn(str(error))
    raise HpkError(
        f"there is no backup to restore in {folder.backups}. Name a file from `hpk backup`, or go on without the "
        "objects with `hpk restore --empty`, which keeps jobs, logs and volumes."
    )


def _checked(path: Path, folder: ClusterFolder) -> Header:
    header, cluster = backups.read_header(path), _cluster_id(folder)
    if header.cluster not in {cluster, *own_ids(folder)}:
        raise HpkError(f"{path} is a backup of another cluster ({header.cluster}, not {cluster})")
    for _ in backups.read_pairs(path):
        pass
    return header


def _new_revision(header: Header) -> int:
    """Higher than any that a client can have seen, also after an earlier restore: etcd counts slower than the clock."""
    return max(time.time_ns() // 1000, header.revision + 10**9)


def _noting_uids(pairs: Iterable[Pair], uids: set[str]) -> Iterator[Pair]:
    """A pod's own UID is the first in its object."""
    for key, value in pairs:
        if key.startswith(b"/registry/pods/"):
            names = key.decode(errors="replace")
            found = (uid.decode() for uid in _UID.findall(value))
            uids.add(next((uid for uid in found if uid not in names), ""))
        yield key, value


def _set_aside(data: Path) -> Path | None:
    if not data.exists():
        return None
    aside = data.with_name(f"{data.name}.damaged-{time.strftime('%Y%m%dT%H%M%S')}")
    while aside.exists():
        aside = aside.with_name(f"{aside.name}+")
    return data.rename(aside)


def _describe(pod: PodFolder) -> str:
    record = read_job(pod)
    try:
        plan = read_record(pod.plan, Plan)
    except (BadRecordError, OSError):
        plan = None
    state = record.job.phase if record and record.alive and not pod.exit.exists() else "ended"
    name = f"{plan.namespace}/{plan.name}, " if plan else ""
    return f"{name}job {record.job.id if record and record.job.id else '?'} ({state}), UID {pod.uid}"
