"""Finds a missing hostPath before a job is submitted, where this host sees the same files as the compute nodes."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hpk.base.filesystems import SHARED_FILESYSTEMS, filesystem_type
from hpk.base.threads import in_thread
from hpk.core.podspec.sources import BlockedError
from hpk.model.plan import Volume

PATIENCE = 2  # A file server that takes longer says nothing of the path, so the agent decides.
_CHECKS = {"Directory": Path.is_dir, "File": Path.is_file}  # Other types are made if missing, or belong to a node.


async def check_host_paths(volumes: Iterable[Volume], shared: Sequence[Path]) -> None:
    """`shared` are folders that all nodes are known to see. Raises BlockedError."""
    for volume in volumes:
        if volume.kind == "host" and volume.path_type in _CHECKS:
            with contextlib.suppress(OSError, RuntimeError):  # TimeoutError too; the second is for a loop of links
                async with asyncio.timeout(PATIENCE):
                    await in_thread(_check, volume, shared)


def _check(volume: Volume, shared: Sequence[Path]) -> None:
    path, is_right = Path(volume.path), _CHECKS[volume.path_type]
    if is_right(path):
        return
    path = path.resolve()  # A link on the shared filesystem may lead to a node's own disk.
    known = any(path.is_relative_to(folder.resolve()) for folder in shared)
    if not (known or filesystem_type(path).startswith(SHARED_FILESYSTEMS)):
        return
    # An NFS client goes on denying a name that another node has just made, until it lists the folder.
    os.listdir(next(folder for folder in path.parents if folder.is_dir()))
    if not is_right(path):
        problem = f"hostPath type check failed: {volume.path} is not a {volume.path_type.lower()}"
        raise BlockedError(f'MountVolume.SetUp failed for volume "{volume.name}" : {problem}')
