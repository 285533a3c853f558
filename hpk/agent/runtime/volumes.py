"""A pod's volumes on its node."""

import asyncio
import os
import stat
from collections.abc import Callable
from pathlib import Path

from hpk.agent.runtime import linux
from hpk.agent.runtime.base import NotReadyError
from hpk.agent.runtime.binds import Bind
from hpk.agent.runtime.paths import disk_usage, open_sub_path
from hpk.agent.runtime.projection import project
from hpk.model.plan import Mount, Volume

_HOST_TYPES: dict[str, tuple[Callable[[int], bool], str]] = {
    "Directory": (stat.S_ISDIR, "directory"),
    "File": (stat.S_ISREG, "file"),
    "Socket": (stat.S_ISSOCK, "socket file"),
    "CharDevice": (stat.S_ISCHR, "character device"),
    "BlockDevice": (stat.S_ISBLK, "block device"),
}


class Volumes:
    """`disk` holds emptyDirs, and `memory` holds Secrets and the like. With `mounts`, a tmpfs can be made."""

    def __init__(self, disk: Path, memory: Path, *, mounts: bool) -> None:
        self._disk = disk
        self._memory = memory
        self._mounts = mounts
        self._made: dict[str, Volume] = {}
        self._updating = asyncio.Lock()

    def path(self, name: str) -> Path:
        volume = self._made[name]
        if volume.kind == "host":
            return Path(volume.path)
        return (self._memory if volume.kind == "files" or volume.memory else self._disk) / name

    async def update(self, volumes: tuple[Volume, ...]) -> None:
        """One volume's failure does not keep the others from being made."""
        failure = None
        async with self._updating:
            for volume in volumes:
                try:
                    await self._update(volume)
                except OSError as error:
                    failure = failure or f'MountVolume.SetUp failed for volume "{volume.name}" : {error}'
        if failure:
            raise NotReadyError("FailedMount", failure)

    def open(self, mount: Mount) -> int:
        """An O_PATH descriptor for what is to be mounted."""
        if mount.volume not in self._made:
            raise NotReadyError("FailedMount", f'volume "{mount.volume}" is not ready')
        try:
            return open_sub_path(self.path(mount.volume), mount.sub_path)
        except OSError as error:
            what = f'subPath "{mount.sub_path}" of ' if mount.sub_path else ""
            message = f'failed to prepare {what}volume "{mount.volume}": {error}'
            raise NotReadyError("CreateContainerConfigError", message) from error

    def resolve(self, mount: Mount) -> Bind:
        """For Apptainer, which mounts by path."""
        descriptor = self.open(mount)
        try:
            return Bind(os.readlink(f"/proc/self/fd/{descriptor}"), mount.path, mount.read_only)
        finally:
            os.close(descriptor)

    def over_limit(self) -> str | None:
        for volume in list(self._made.values()):
            if volume.size_limit and disk_usage(self.path(volume.name)) > volume.size_limit:
                return f'Usage of EmptyDir volume "{volume.name}" exceeds the limit "{size_text(volume.size_limit)}". '
        return None

    async def _update(self, volume: Volume) -> None:
        known = self._made.get(volume.name)
        if volume == known:
            return
        if volume.kind == "host":
            await linux.on_own_thread(lambda: _check_host_path(volume))  # a file server may hang
        elif not known:
            self._make(volume)
        if volume.kind == "files":
            project(self._memory / volume.name, volume.files)
        self._made[volume.name] = volume

    def _make(self, volume: Volume) -> None:
        path = (self._memory if volume.kind == "files" or volume.memory else self._disk) / volume.name
        path.mkdir(parents=True, exist_ok=True)
        if volume.kind == "empty" and volume.memory and self._mounts:
            linux.mount_tmpfs(path, 0o1777, volume.size_limit)
        else:
            path.chmod(0o777)


def size_text(size: int) -> str:
    for shift, unit in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return str(size)


def _check_host_path(volume: Volume) -> None:
    path = Path(volume.path)
    if not path.exists():
        if volume.path_type in ("", "DirectoryOrCreate"):  # with no type, container runtimes make a folder too
            path.mkdir(0o755, parents=True, exist_ok=True)
        elif volume.path_type == "FileOrCreate":
            os.close(os.open(path, os.O_CREAT, 0o644))
    if volume.path_type:
        is_right, noun = _HOST_TYPES[volume.path_type.removesuffix("OrCreate")]
        if not (path.exists() and is_right(path.stat().st_mode)):
            raise OSError(f"hostPath type check failed: {path} is not a {noun}")
