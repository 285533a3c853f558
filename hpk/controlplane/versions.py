"""Removes the launcher's old versions that are no longer used: `python -m hpk.controlplane.versions`.

A version goes only if the files of every cluster that may use it, Slurm's queue and this host's processes all show
that nothing does. If one of them cannot be read, all stay.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpk.backends.pools.files import pool_folders
from hpk.backends.record import load_job
from hpk.base.errors import HpkError
from hpk.config.settings import SlurmSettings
from hpk.controlplane import job
from hpk.controlplane.folder import previous_info
from hpk.controlplane.lease import newest_lease
from hpk.slurm.client import PROGRAMS, Slurm
from hpk.slurm.open import open_client
from hpk.slurm.replies import Unreachable
from hpk.state.files import remove_tree
from hpk.state.installation import Installation
from hpk.state.layout import ClusterFolder, PodFolder
from hpk.state.origin import is_same_file

# What squeue shows of hpk's jobs: the script of a pod or a pool, or the comment of a control plane's job.
_OURS = re.compile(r"\|(/.*/job\.sh)\s*$|\bhpk-([0-9a-f]{16})-")


class _UnknownUseError(Exception):
    """Something may use any version."""


def remove_unused(installation: Installation) -> list[Path]:
    """Returns the versions that it has removed."""
    removed: list[Path] = []
    with contextlib.suppress(OSError, HpkError, _UnknownUseError):
        for leftover in installation.trash.glob("*"):
            remove_tree(leftover)
        if not installation.old_versions():
            return []
        with installation.lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # The launcher is at work.
                return []
            except OSError:  # Without locks, the age of a version still shows whether it is being installed.
                pass
            for version in _unused(installation):
                installation.trash.mkdir(exist_ok=True)
                remove_tree(version.rename(installation.trash / version.name))  # Nobody finds half of a version.
                removed.append(version)
    return removed


def _unused(installation: Installation) -> list[Path]:
    """Control planes are examined first, since one that has been found ended starts no more jobs."""
    programs = list(_programs_running_here())
    versions = [
        version
        for version in installation.old_versions()
        if not any(is_same_file(program.parent, version / "bin") for program in programs)
    ]
    folders = [folder for home in installation.homes() for folder in _state_folders(home)]
    versions = _not_named(versions, (text for folder in folders for text in _commands(folder)))
    for slurm in _slurm_of(folders) if versions else ():
        versions = _not_named(versions, _commands_in_queue(slurm, folders))
    return versions


def _slurm_of(folders: list[ClusterFolder]) -> list[Slurm]:
    """A client for each Slurm that these clusters use, and for this host's own."""
    used = [info.settings.slurm for folder in folders if (info := previous_info(folder)) and info.backend == "slurm"]
    used += [SlurmSettings()] if all(map(shutil.which, PROGRAMS)) else []
    return [open_client(each, 20) for each in {(each.cluster, each.rest_url): each for each in used}.values()]


def _not_named(versions: list[Path], texts: Iterable[str]) -> list[Path]:
    """Only the end of a path is sought, since its start has many spellings."""
    for text in texts if versions else ():
        if not (versions := [version for version in versions if f"/{version.name}/bin/python" not in text]):
            break
    return versions


def _state_folders(home: Path) -> list[ClusterFolder]:
    return [ClusterFolder(path) for path in (home / "cluster", *home.glob("joined/*/cluster"), *home.glob("runs/*"))]


def _commands(folder: ClusterFolder) -> Iterator[str]:
    """Those of a cluster's control plane, and the scripts of its jobs that may be queued or running."""
    lease, chain = newest_lease(folder), job.read_chain(folder)
    if lease and lease.alive(sure=True):
        yield lease.files.supervisor_config.read_text(errors="replace")
        if chain and lease.number <= chain.after:
            raise _UnknownUseError
    elif chain:  # The job that is to take over runs whichever version submitted it.
        raise _UnknownUseError
    pods = [PodFolder(path) for path in folder.pods.iterdir()] if folder.pods.exists() else []
    for each in (*pods, *pool_folders(folder)):
        if (record := load_job(each)) and record.alive and not each.exit.exists():
            yield each.script.read_text(errors="replace")


def _commands_in_queue(slurm: Slurm, examined: list[ClusterFolder]) -> Iterator[str]:
    """This finds jobs that their cluster has lost sight of, and the homes that the first release's `venv` serves."""
    rows = asyncio.run(slurm.queue(lambda text: found[0] if (found := _OURS.search(text)) else ""))
    if isinstance(rows, Unreachable):
        raise _UnknownUseError
    tokens = {chain.token for folder in examined if (chain := job.read_chain(folder))}
    seen = {folder.root for folder in examined}
    for found in filter(None, (_OURS.search(row.key) for row in rows if not row.over)):
        if found[2] and found[2] not in tokens:
            raise _UnknownUseError
        if found[1] and (place := re.fullmatch(r"(.+?)/(?:pods|slurm/pools)/[\w.-]+/job\.sh", found[1])):
            yield Path(found[1]).read_text(errors="replace")
            if (root := Path(place[1])) not in seen:
                seen.add(root)
                yield from _commands(ClusterFolder(root))


def _programs_running_here() -> Iterator[Path]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program = Path(os.fsdecode((process / "cmdline").read_bytes().partition(b"\0")[0]))
            if program.is_absolute() and program.name.startswith("python"):
                yield program


if __name__ == "__main__":
    if ours := Installation.find():
        for path in remove_unused(ours):
            print(f"removed {path}, which nothing uses any more")
