"""Root filesystems: a private writable layer on node-local scratch, over an image that is mounted once."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Collection
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError, StartError
from hpk.agent.runtime.node import linux
from hpk.agent.runtime.node.paths import make_folder
from hpk.agent.runtime.processes import Children, HelperError
from hpk.agent.runtime.squashfs import would_fill_memory
from hpk.base.machine import architecture_name
from hpk.base.threads import in_thread
from hpk.base.user_namespaces import Pair, has_many
from hpk.model.plan import Container, Image
from hpk.model.report import IMAGE_MISSING
from hpk.model.variables import job_variables
from hpk.state.files import fresh, remove_tree
from hpk.tools.paths import Tools


def runnable_image(container: Container, opened: Collection[str] = ()) -> Image:
    """`opened` has the paths of images whose files are no longer needed. Raises NotReadyError or StartError."""
    image = container.image
    assert image, "a blocked container is never started"
    if image.is_host:  # Only the runtime for nodes without them asks.
        raise StartError(f"{image.id} needs user namespaces, which node {os.uname().nodename} does not give this pod")
    machine = os.uname().machine
    node = architecture_name(machine)
    if image.architecture not in ("", node, machine):
        raise StartError(
            f"image {container.image_name} is built for {image.architecture}, but node {os.uname().nodename} is {node}"
        )
    if image.path not in opened:
        try:
            os.close(os.open(fresh(Path(image.path)), os.O_RDONLY))  # On NFS, stat may answer from a cache.
        except OSError as error:
            reason = IMAGE_MISSING if isinstance(error, FileNotFoundError) else "CreateContainerError"
            message = f"cannot open {image.path}, the file of image {container.image_name}: {error.strerror}"
            raise NotReadyError(reason, message) from error
    return image


class Root:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "root"
        self.changes = folder / "upper"
        self.message = folder / "message"  # the termination message
        self.copy: Path | None = None  # the unpacked image, if that lies elsewhere

    async def remove(self) -> None:
        with contextlib.suppress(OSError):  # An unpacked copy is not a mount.
            linux.unmount(self.path)
        with contextlib.suppress(OSError):  # The batch script removes whatever is left.
            await in_thread(remove_tree, self.folder)
            if self.copy:
                await in_thread(remove_tree, self.copy)


class Roots:
    """An image that FUSE cannot mount is unpacked. The layer is an overlay, else fuse-overlayfs, else a copy."""

    def __init__(self, scratch: Path, tools: Tools, children: Children, overflow: Path | None = None) -> None:
        """`overflow` is as for `unpack`."""
        self._scratch, self._overflow = scratch, overflow
        self._tools = tools
        self._children = children
        self._images: dict[str, Path] = {}
        self._opening = asyncio.Lock()

    async def make(self, container: Container, name: str, owner: Pair | None = None) -> Root:
        """In a pod with many users, `owner` is given every file."""
        image = runnable_image(container, self._images)
        root = Root(self._scratch / "roots" / name)
        try:
            lower = await self._open(image, owner)
            for folder in (root.path, root.changes, root.folder / "work"):
                make_folder(folder, self._scratch, 0o755)
            root.changes.chmod(0o755)
            if owner:
                os.chown(root.changes, *owner)
            try:
                await self._overlay(lower, root)
            except HelperError as error:
                print(f"hpk: copying {image.path}, since {self._scratch} takes no overlay: {error}", file=sys.stderr)
                root.copy = await unpack(image, root.path, self._tools, self._children, self._overflow)
        except (OSError, HelperError) as error:
            await root.remove()
            raise NotReadyError("CreateContainerError", f"cannot mount the image {image.path}: {error}") from error
        return root

    def make_empty(self, name: str) -> Root:
        """A plain folder, all of which counts as the writable layer. Raises NotReadyError."""
        root = Root(self._scratch / "roots" / name)
        root.changes = root.path
        try:
            make_folder(root.path, self._scratch, 0o755)
        except OSError as error:
            raise NotReadyError("CreateContainerError", str(error)) from error
        return root

    async def _open(self, image: Image, owner: Pair | None) -> Path:
        key = f"{image.path} {owner}" if owner else image.path
        async with self._opening:
            if key not in self._images:
                folder = self._scratch / "images" / str(len(self._images))
                make_folder(folder, self._scratch, 0o755)
                await mount_image(image, folder, self._tools, self._children, owner, self._overflow)
                self._images[key] = folder
        return self._images[key]

    async def allow_programs(self, folder: Path) -> None:
        """Cover a new folder of a scratch that is mounted noexec with an overlay, which does not inherit that."""
        layer = Root(self._scratch / "roots" / f".{folder.name}")
        layer.path, lower = folder, layer.folder / "empty"
        try:
            for each in (folder, lower, layer.changes, layer.folder / "work"):
                make_folder(each, self._scratch)
            await self._overlay(lower, layer)
        except (OSError, HelperError) as error:
            print(f"hpk: programs in {folder} cannot run: {error}", file=sys.stderr)

    async def _overlay(self, lower: Path, root: Root) -> None:
        """Raises HelperError if neither kind can be mounted."""
        # The paths go through a descriptor, since the scratch folder's name may hold a comma or a colon.
        scratch = os.open(self._scratch, os.O_PATH)
        folders = {"lowerdir": lower, "upperdir": root.changes, "workdir": root.folder / "work"}
        base = f"/proc/{os.getpid()}/fd/{scratch}"
        layers = ",".join(f"{key}={base}/{path.relative_to(self._scratch)}" for key, path in folders.items())
        try:
            # Without user xattrs the mount succeeds, but a folder of the image cannot be removed and made again.
            os.setxattr(root.folder, "user.hpk", b"trial")
            # Without `volatile`, unmounting would wait for the whole scratch disk to be synced.
            linux.mount("overlay", root.path, "overlay", 0, f"{layers},userxattr,volatile")
        except OSError:
            options = f"{layers},allow_other," + ("suid" if has_many() else "squash_to_root")
            await self._children.run([self._tools.program("fuse-overlayfs"), "-o", options, root.path])
        else:
            # The kernel makes these with mode 0, which would cost the batch script a second round of removing.
            with contextlib.suppress(OSError):
                for name in ("work", "work/incompat", "work/incompat/volatile"):
                    (root.folder / "work" / name).chmod(0o700)
        finally:
            os.close(scratch)


def fuse_options(image: Image, owner: Pair | None = None) -> str:
    return f"offset={image.offset},allow_other" + (",uid={},gid={}".format(*owner) if owner else "")


def mount_name(image: Image) -> str:
    """The name of a forker's mount of the image. A file that has been replaced gets another."""
    with open(image.path, "rb", buffering=0) as file:  # On NFS, stat alone may answer from a cache.
        found = os.fstat(file.fileno())
    return f"{found.st_dev}-{found.st_ino}-{found.st_mtime_ns}-{image.offset}"


async def mount_image(
    image: Image,
    folder: Path,
    tools: Tools,
    children: Children,
    owner: Pair | None = None,
    overflow: Path | None = None,
) -> None:
    if (shared := job_variables().images) and not has_many():
        with contextlib.suppress(OSError):
            if os.path.ismount(mounted := Path(shared, mount_name(image))):
                linux.mount(mounted, folder, flags=linux.MS_BIND)  # The forker's own mount point goes when it ends.
                return
    try:
        await children.run([tools.program("squashfuse_ll"), "-o", fuse_options(image, owner), image.path, folder])
    except HelperError:
        await unpack(image, folder, tools, children, overflow)


async def unpack(
    image: Image, folder: Path, tools: Tools, children: Children, overflow: Path | None = None
) -> Path | None:
    """A large image that would land in memory goes below `overflow` instead, and is bound here. Returns that place."""
    copy = None
    if overflow and await would_fill_memory(image, folder, tools, children):
        overflow.mkdir(0o700, exist_ok=True)
        (copy := overflow / f"image-{os.urandom(4).hex()}").mkdir(0o755)
        linux.mount(copy, folder, flags=linux.MS_BIND)
    flags = ["-force", "-no-progress", "-no-xattrs", "-no-exit-code", "-processors", "2", "-offset", str(image.offset)]
    try:
        await children.run([tools.program("unsquashfs"), *flags, "-dest", folder, image.path])
    except HelperError:
        if copy:  # The next try makes another, and the shared filesystem has a quota.
            linux.unmount(folder)
            await in_thread(remove_tree, copy)
        raise
    return copy
