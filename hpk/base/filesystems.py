"""Tells what kind of filesystem a path is on. This blocks."""

from pathlib import Path

SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs")  # how their types' names begin


def filesystem_type(path: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    above = [mount for mount in mounts if path.resolve().is_relative_to(mount[1].replace("\\040", " "))]
    return max(reversed(above), key=lambda mount: len(mount[1]))[2] if above else ""
