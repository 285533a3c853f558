"""The kubelet's reading and writing of one pod's folder. Every function here blocks, so it is called in a thread."""

import logging
import os
import time

from hpk.base.records import BadRecordError
from hpk.core.facts import FolderSnapshot
from hpk.core.terms import History
from hpk.model.plan import Plan
from hpk.model.report import Report
from hpk.state.files import fresh, is_passing, read_record, remove_tree, write_record
from hpk.state.layout import PodFolder

log = logging.getLogger(__name__)

OUTPUT_SHOWN = 600


def read_plan(folder: PodFolder) -> Plan | None:
    """A damaged plan counts as none. Raises OSError if the filesystem fails in a way that may pass."""
    try:
        return read_record(folder.plan, Plan)
    except (BadRecordError, OSError) as error:
        if is_passing(error):
            raise
        log.warning("%s; planning the pod again", error)
        return None


def store_plan(folder: PodFolder, plan: Plan) -> None:
    folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(folder.plan, plan)


def read_news(folder: PodFolder, *, job_ended: bool) -> tuple[Report | None, FolderSnapshot]:
    """What the agent and the batch script have written. A file that is late or damaged counts as not there yet."""
    report, locked, status, output, damage = None, True, None, "", ""
    errors: list[Exception] = []
    try:
        status = int(fresh(folder.exit).read_bytes())  # This comes first, since it is written after the last report.
    except (OSError, ValueError) as error:
        errors.append(error)
    try:
        report = read_record(folder.report, Report)
    except (BadRecordError, OSError) as error:
        errors.append(error)
        damage = str(error)
    try:
        fresh(folder.lock).stat()
    except OSError as error:
        errors.append(error)
        locked = not isinstance(error, FileNotFoundError)
    if job_ended:
        try:
            with fresh(folder.output).open("rb") as file:
                file.seek(max(0, file.seek(0, 2) - OUTPUT_SHOWN))
                output = file.read().decode(errors="replace").strip()
        except OSError as error:
            errors.append(error)
    return report, FolderSnapshot(locked, status, output, damage, any(map(is_passing, errors)))


def store_history(first: PodFolder, history: History) -> None:
    first.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(first.history, history)


def read_signs(folder: PodFolder) -> tuple[bool, bool]:
    """Whether a successor's agent has begun, and whether it has given up. A folder that fails shows neither."""
    try:
        names = os.listdir(folder.root)  # An NFS client would go on denying a name that it has once looked up in vain.
    except OSError:
        return False, False
    return folder.lock.name in names, folder.report.name in names or folder.exit.name in names


def retire(folder: PodFolder) -> None:
    """Remove the files of a term that the pod has left. The first term's folder keeps what belongs to all."""
    if folder.root != folder.first:
        remove(folder)
    elif folder.root.is_dir():
        for path in set(folder.root.iterdir()) - {folder.logs, folder.history}:
            remove_tree(path)


def tidy(folder: PodFolder) -> None:
    """Keep only what a finished pod needs. The plan holds Secrets."""
    for path in (folder.plan, folder.script, folder.shared):
        remove_tree(path)


def remove_all(folder: PodFolder) -> None:
    """Remove the current term's folder, and then the first's, which says which term is current."""
    remove(folder)
    if folder.root != folder.first:
        remove(PodFolder(folder.first))


def remove(folder: PodFolder) -> None:
    """The folder goes all at once, since half of one would tell a wrong story after a crash."""
    trash = folder.cluster.trash / f"{folder.uid}.{time.time_ns()}"
    try:
        trash.parent.mkdir(mode=0o700, exist_ok=True)
        folder.root.rename(trash)
    except OSError:  # There is no folder, or no room to make the trash.
        trash = folder.root
    remove_tree(trash)
