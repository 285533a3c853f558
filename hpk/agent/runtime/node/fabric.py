"""The node's InfiniBand and Slingshot devices, and those that a privileged container gets."""

import glob
import os
from pathlib import Path

from hpk.agent.runtime.node.paths import Bind
from hpk.model.plan import Container

_ADAPTERS = ("/dev/infiniband", "/dev/cxi*", "/dev/hfi1*")
_HELPERS = ("/dev/xpmem", "/dev/knem", "/dev/gdrdrv")  # MPI libraries use these beside the adapters.
_PRIVILEGED = ("/dev/fuse", "/dev/net/tun")
_CLASSES = ("infiniband*", "cxi*")


def has_fabric() -> bool:
    return any(map(glob.glob, _ADAPTERS))


def device_binds(container: Container) -> list[Bind]:
    """Where the pod mounts a path itself, as many charts do with /dev/infiniband, that mount stands."""
    patterns = (*(_ADAPTERS + _HELPERS if container.fabric else ()), *(_PRIVILEGED * container.security.privileged))
    paths = (path for pattern in patterns for path in sorted(glob.glob(pattern)))
    mounted = [mount.path for mount in container.mounts]
    return [Bind(path, path) for path in paths if not any(map(Path(path).is_relative_to, mounted))]


def sysfs_folders(sysfs: Path = Path("/sys")) -> list[Path]:
    """The folders that describe the adapters, relative to `sysfs`.

    A sysfs that is mounted in the pod's network namespace has them too, but empty, or without the ports' details.
    """
    classes = [path for pattern in _CLASSES for path in sorted(sysfs.glob(f"class/{pattern}"))]
    devices = [
        Path(os.path.realpath(entry)).parent for path in classes for entry in path.glob("*") if entry.is_symlink()
    ]
    return [path.relative_to(sysfs) for path in dict.fromkeys(classes + devices) if path.is_relative_to(sysfs)]
