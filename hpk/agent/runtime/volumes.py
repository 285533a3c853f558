"""A pod's volumes on its node: emptyDirs, paths of the host, images, and sets of files that follow the plan."""

import asyncio
import binascii
import contextlib
import os
import stat
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node import linux, owners
from hpk.agent.runtime.node.paths import Bind, disk_usage, in_root, make_folder, measure, open_sub_path
from hpk.agent.runtime.processes import HelperError
from hpk.base.threads import in_thread
from hpk.model.messages import Disk
from hpk.model.plan import Container, File, Image, Mount, Volume
from hpk.state.files import fresh, remove_tree

_HOST_TYPES: dict[str, tuple[Callable[[int], bool], str]] = {
    "Directory": (stat.S_ISDIR, "directory"),
    "File": (stat.S_ISREG, "file"),
    "Socket": (stat.S_ISSOCK, "socket file"),
    "CharDevice": (stat.S_ISCHR, "character device"),
    "BlockDevice": (stat.S_ISBLK, "block device"),
}
_DATA = "..data"


class PodVolumes:
    """`disk` holds emptyDirs, and `memory` holds Secrets and the like. With `mounts`, a tmpfs can be made."""

    def __init__(
        self,
        disk: Path,
        memory: Path,
        *,
        mounts: bool,
        open_image: Callable[[Image, Path], Awaitable[object]] | None = None,
    ) -> None:
        self._open_image = open_image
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
                except (OSError, HelperError) as error:
                    failure = failure or f'MountVolume.SetUp failed for volume "{volume.name}" : {error}'
        if failure:
            raise NotReadyError("FailedMount", failure)

    def open(self, mount: Mount) -> int:
        """Return an O_PATH descriptor for what is to be mounted."""
        if mount.volume not in self._made:
            raise NotReadyError("FailedMount", f'volume "{mount.volume}" is not ready')
        try:
            if self._made[mount.volume].kind == "image":  # Its links lead from its own root, and nothing is made in it.
                return os.open(in_root(self.path(mount.volume), mount.sub_path), os.O_PATH)
            return open_sub_path(self.path(mount.volume), mount.sub_path)
        except OSError as error:
            what = f'subPath "{mount.sub_path}" of ' if mount.sub_path else ""
            message = f'failed to prepare {what}volume "{mount.volume}": {error}'
            raise NotReadyError("CreateContainerConfigError", message) from error

    def resolve(self, mount: Mount) -> Bind:
        """Return the mount with its links resolved, for Apptainer, which cannot mount a descriptor."""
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

    def disks(self) -> dict[str, Disk]:
        """A path of the host may hold millions of files, so its figures are its filesystem's. This blocks."""
        made = [volume for volume in list(self._made.values()) if volume.kind != "image"]
        found = {volume.name: measure(self.path(volume.name), whole=volume.kind == "host") for volume in made}
        return {name: disk for name, disk in found.items() if disk}

    async def _update(self, volume: Volume) -> None:
        known = self._made.get(volume.name)
        # An emptyDir keeps its size through a resize, and an image its content.
        if volume == known or (known and volume.kind in ("empty", "image")):
            return
        if volume.kind == "image":
            if volume.image:
                await self._add_image(volume, volume.image)
            return
        if volume.kind == "host":
            await in_thread(_check_host_path, volume)  # The path's file server may hang.
            if volume.provisioned:
                await in_thread(owners.open_claim, Path(volume.path))
        elif not known:
            self._make(volume)
        if volume.kind == "files":
            project(self._memory / volume.name, volume.files)
        self._made[volume.name] = volume

    async def _add_image(self, volume: Volume, image: Image) -> None:
        assert self._open_image
        if not os.path.exists(image.path):
            raise FileNotFoundError(f"the image's file {image.path} is gone")
        make_folder(self._disk / volume.name, self._disk.parent, 0o755)
        await self._open_image(image, self._disk / volume.name)
        self._made[volume.name] = volume

    def _make(self, volume: Volume) -> None:
        path = (self._memory if volume.kind == "files" or volume.memory else self._disk) / volume.name
        make_folder(path, path.parent.parent)
        if volume.kind == "empty" and volume.memory and self._mounts:
            linux.mount_tmpfs(path, 0o1777, volume.size_limit)
        else:
            path.chmod(0o777)
        owners.give_to_group(path, volume.group)


def declared_volumes(container: Container, root: Path) -> list[Bind]:
    """The mounts that keep the image's VOLUME folders writable under a read-only root. A pod's own volume wins."""
    binds = []
    for path in (container.image and container.security.read_only_root and container.image.volumes) or ():
        folder = in_root(root, path)
        target = Path("/", folder.relative_to(root))
        if folder != root and not any(folder.is_relative_to(in_root(root, each.path)) for each in container.mounts):
            if not folder.exists():
                make_folder(folder, root, 0o755)
            binds.append(Bind(str(folder), str(target)))
    return binds


def size_text(size: int) -> str:
    for shift, unit in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return str(size)


def _check_host_path(volume: Volume) -> None:
    path = Path(volume.path)
    if not fresh(path).exists():
        if volume.path_type in ("", "DirectoryOrCreate"):  # With no type, other runtimes make a folder too.
            path.mkdir(0o755, parents=True, exist_ok=True)
        elif volume.path_type == "FileOrCreate":
            os.close(os.open(path, os.O_CREAT, 0o644))
    if volume.path_type:
        is_right, noun = _HOST_TYPES[volume.path_type.removesuffix("OrCreate")]
        if not (path.exists() and is_right(path.stat().st_mode)):
            raise OSError(f"hostPath type check failed: {path} is not a {noun}")


def project(volume: Path, files: Sequence[File]) -> None:
    """Replace a volume's files all at once, in the kubelet's layout.

    Each top-level name is a link through `..data`, which is itself a link to the current version's folder. Programs
    that reload their settings watch for `..data` being renamed.
    """
    version = time.strftime("..%Y_%m_%d_%H_%M_%S.", time.gmtime()) + str(int.from_bytes(os.urandom(4)))
    data, draft = volume / _DATA, volume / "..data_tmp"
    try:
        _write(volume / version, files)
    except OSError:
        remove_tree(volume / version)
        raise
    previous = os.readlink(data) if data.is_symlink() else None
    draft.unlink(missing_ok=True)
    draft.symlink_to(version)
    draft.replace(data)
    names = {Path(file.path).parts[0] for file in files}
    for name in names:
        if not os.path.lexists(volume / name):
            (volume / name).symlink_to(f"{_DATA}/{name}")
    if previous:
        for name in set(os.listdir(volume / previous)) - names:
            if (volume / name).is_symlink():
                (volume / name).unlink()
        with contextlib.suppress(OSError):  # On NFS a file stays while a rank has it open. It goes with the pod.
            remove_tree(volume / previous)


def _write(folder: Path, files: Sequence[File]) -> None:
    for parent in sorted({Path()} | {parent for file in files for parent in Path(file.path).parents}):
        (folder / parent).mkdir()
        (folder / parent).chmod(0o755 | folder.parent.stat().st_mode & stat.S_ISGID)  # That bit passes fsGroup on.
    for file in files:
        path = folder / file.path
        path.unlink(missing_ok=True)  # A later source of a projected volume wins.
        path.write_bytes(binascii.a2b_base64(file.data))
        owners.give_to_user(path, file.owner)
        path.chmod(file.mode)
