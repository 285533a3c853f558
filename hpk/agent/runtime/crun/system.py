"""What a container sees of the kernel's own folders: /sys, its cgroup, and the parts of /proc that are masked.

Plain files in /sys/fs/cgroup convince few programs, since most look for a cgroup in their list of mounts first, and
take the first that they find. So a container gets none of the node's mounts there. It gets the job's real cgroup, as
the root of a cgroup namespace, and on top of that the files of hpk/agent/runtime/node/cgroups.py.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpk.agent.runtime.node import linux, procfs
from hpk.agent.runtime.node.cgroups import UNIFIED, CgroupFiles, hierarchies
from hpk.agent.runtime.node.fabric import sysfs_folders
from hpk.agent.runtime.node.paths import Bind
from hpk.base import libc
from hpk.base.records import Json
from hpk.base.threads import on_own_thread
from hpk.model.plan import Container, Plan

_CLONE_NEWCGROUP = 0x2000000
CGROUPS = Path("/sys/fs/cgroup")
_MASKED = """
    /proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi
    /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware
"""
_READ_ONLY = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"


class SystemFolders:
    """The mounts that a pod's containers share. `network` is the path of the pod's network namespace, if it has one."""

    def __init__(self, folder: Path, network: str | None) -> None:
        self._sys, self._real, self._network = folder / "sys", folder / "cgroup", network
        self._hierarchies = hierarchies(procfs.read("/proc/self/cgroup").decode(errors="replace"))
        self._has_namespace = False
        self._mounting: asyncio.Task[None] | None = None

    async def mount(self) -> None:
        """Only the first call that succeeds does anything. Raises OSError."""
        self._mounting = self._mounting or asyncio.create_task(on_own_thread(self._mount))
        try:
            await asyncio.shield(self._mounting)
        except OSError:
            self._mounting = None
            raise

    def add_to(self, configuration: Json, container: Container, plan: Plan, bundle: Path) -> CgroupFiles:
        """Complete an OCI configuration that has no /sys. The container's own mounts come later, and so win."""
        files = CgroupFiles(bundle / "cgroup", self._hierarchies)
        files.show_limits(container, plan.share)
        binds = [Bind(str(self._sys), "/sys")]
        if container.fabric:
            binds += [Bind(f"/sys/{each}", f"/sys/{each}") for each in sysfs_folders() if (self._sys / each).is_dir()]
        if not any(CGROUPS.is_relative_to(mount.path) for mount in container.mounts):
            binds += self._cgroup_binds(files)
            if self._has_namespace:
                configuration["linux"]["namespaces"].append({"type": "cgroup"})
        configuration["mounts"][:0] = [
            {"destination": bind.target, "type": "bind", "source": bind.source, "options": ["rbind", "ro"]}
            for bind in binds
        ]
        if not container.security.unmasked_proc:
            configuration["linux"] |= {"maskedPaths": _MASKED.split(), "readonlyPaths": _READ_ONLY.split()}
        return files

    def _cgroup_binds(self, files: CgroupFiles) -> Iterator[Bind]:
        if self._hierarchies != [UNIFIED] or not self._has_namespace:
            yield Bind(str(files.folder), str(CGROUPS))
        for name in self._hierarchies if self._has_namespace else ():
            real, own, target = self._real / name, files.folder / name, CGROUPS / name
            yield Bind(str(real), str(target))
            names = os.listdir(own)
            # Java 25 and .NET know version 2 by the type of the folder's filesystem, so it must stay uncovered.
            if name == UNIFIED and all((real / each).exists() for each in ("memory.max", "cpu.max")):
                yield from (Bind(str(own / each), str(target / each)) for each in names if (real / each).exists())
            elif names:
                yield Bind(str(own), str(target))

    def _mount(self) -> None:
        """This changes the namespaces of its thread."""
        self._sys.mkdir(exist_ok=True)
        if not self._mount_sysfs():
            self._borrow_sysfs(Path("/sys"), self._sys, ("fs", "cgroup"))
        with contextlib.suppress(OSError):  # Where a site forbids cgroup namespaces, the plain files must do.
            libc.unshare(_CLONE_NEWCGROUP)
            for name in self._hierarchies:
                (self._real / name).mkdir(parents=True, exist_ok=True)
                linux.mount(
                    "cgroup", self._real / name, "cgroup2" if name == UNIFIED else "cgroup", linux.MS_SAFE, name
                )
            self._has_namespace = True

    def _mount_sysfs(self) -> bool:
        """It shows the pod's interfaces. The kernel refuses on the node's network, or if part of /sys is hidden."""
        if not self._network:
            return False
        try:
            linux.enter(self._network)
            linux.mount("sysfs", self._sys, "sysfs", linux.MS_SAFE | linux.MS_RDONLY)
        except OSError:
            return False
        return True

    def _borrow_sysfs(self, source: Path, target: Path, without: Sequence[str]) -> None:
        """Bind the node's folders one by one, since its cgroup mounts could not be taken off a bind of the whole."""
        target.chmod(0o755)
        for entry in source.iterdir() if without else ():
            (target / entry.name).mkdir(exist_ok=True)
            if entry.name == without[0]:
                self._borrow_sysfs(entry, target / entry.name, without[1:])
            else:
                with contextlib.suppress(OSError):  # Some are closed to users.
                    linux.mount(entry, target / entry.name, flags=linux.MS_BIND | linux.MS_REC)
