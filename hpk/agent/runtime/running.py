"""What all runtimes do with a container once it runs: limits on memory and storage, exec, and its end."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

from hpk.agent.runtime.interface import Process, StartError
from hpk.agent.runtime.node.cgroups import CgroupFiles
from hpk.agent.runtime.node.memory import KILLED, Meter, Storage, Watchdog, kernel_kills
from hpk.agent.runtime.node.memory_files import MemoryFolder
from hpk.agent.runtime.node.paths import disk_usage, measure
from hpk.agent.runtime.processes import Child
from hpk.agent.runtime.volumes import PodVolumes, size_text
from hpk.base.frozen import frozen
from hpk.base.threads import in_thread
from hpk.model.messages import Disk
from hpk.model.plan import Container, Plan, Share, Volume

_MAX_MESSAGE = 4096
_JUDGING_SECONDS = 20  # for a look at the files of a container whose peak was over its limit
_STORAGE_PERIOD = 10
_SHM = "/dev/shm"


class Exec(Protocol):
    async def __call__(self, argv: Sequence[str], *, stdin: bool, tty: bool) -> Process: ...


@frozen
class Parts:
    """What a runtime supplies for one run."""

    child: Child
    list_pids: Callable[[], Sequence[int]]  # lists its processes on this node
    exec: Exec
    remove: Callable[[], Awaitable[None]]
    message: Path
    changes: Path | None = None  # its writable layer
    pid: int = 0  # of its command, if that has namespaces to join
    overhead: int = 0  # the peak memory of what started it
    root: Path | None = None  # its image, with the writable layer
    cgroup: CgroupFiles | None = None  # what it is shown of its limits and its use


class StartedContainer:
    """One run of a container, as an interface.RunningContainer."""

    def __init__(
        self,
        container: Container,
        parts: Parts,
        watchdog: Watchdog,
        storage: Storage | None = None,
        folders: Sequence[MemoryFolder] = (),
    ) -> None:
        self.container = container
        self.parts = parts
        self.out_of_memory = False
        self.spent = 0.0, 0
        child = parts.child
        self.stdout, self.stderr = child.stdout, child.stderr
        self.write, self.close_stdin = child.write, child.close_stdin
        self.resize = child.resize
        self._watchdog = watchdog
        self._meter = Meter(parts.list_pids, container.memory_limit, parts.overhead, storage)
        self._meter.on_usage = parts.cgroup.show_usage if parts.cgroup else None
        self._folders = folders
        for folder in folders:
            folder.add(self._meter)
        self._kills_mark = kernel_kills().mark
        self._sent_kill = False
        self.usage = self._meter.usage
        self._message: str | None = None
        self._code = asyncio.create_task(self._end())
        watchdog.watch(self._meter, lambda: self._code.get_loop().call_soon_threadsafe(self._over_limit))

    def set_limits(self, container: Container, share: Share) -> str:
        limit, old = container.memory_limit, self._meter.limit
        if limit and not (old and limit >= old) and (used := self.usage()[1]) >= limit:
            return f'attempting to set container "{container.name}" memory limit ({limit}) below current usage ({used})'
        self._meter.set_limit(limit)
        if self.parts.cgroup:
            self.parts.cgroup.show_limits(container, share)
        return ""

    def signal(self, number: int) -> None:
        self._sent_kill |= number == signal.SIGKILL
        self.parts.child.signal(number)

    async def wait(self) -> int:
        return await asyncio.shield(self._code)

    async def exec(self, argv: Sequence[str], *, stdin: bool = False, tty: bool = False) -> Process:
        if self.parts.child.ended.done():
            raise StartError(f"container {self.container.name} is not running")
        if not argv or any("\0" in word for word in argv):
            raise StartError("the command is empty, or holds a NUL")
        if not self.parts.pid and (number := signal_for_init(argv)):  # Such an exec would not see the real PID 1.
            self.signal(number)
            return await Child.succeeded()
        return await self.parts.exec(argv, stdin=stdin, tty=tty)

    def termination_message(self) -> str:
        if self._message is not None:
            return self._message
        try:
            with self.parts.message.open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _MAX_MESSAGE))
                return file.read(_MAX_MESSAGE).decode(errors="replace")
        except OSError:
            return ""

    async def remove(self) -> None:
        if self._message is None:
            self._message = self.termination_message()
            await self.parts.remove()

    def _over_limit(self) -> None:
        if not self.parts.child.ended.done():
            self.out_of_memory = True
            self.signal(signal.SIGKILL)

    async def _end(self) -> int:
        result = await asyncio.shield(self.parts.child.ended)
        self._watchdog.forget(self._meter)
        self.spent = result.cpu_seconds, result.peak_memory
        suspect = result.code == KILLED and not self._sent_kill
        # In a shared PID namespace, the kernel does not end a container's other processes with its command.
        for pid in self.parts.list_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for folder in self._folders:
            folder.remove(self._meter)
        self.out_of_memory |= result.out_of_memory or self._meter.holds_too_much()
        if not self.out_of_memory and self._meter.excess(result.peak_memory):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_JUDGING_SECONDS):
                    self.out_of_memory = await in_thread(self._meter.peaked_over, result.peak_memory)
        failed = self.out_of_memory or result.code != 0
        self.out_of_memory |= kernel_kills().settle(self._kills_mark, failed=failed, suspect=suspect)
        return KILLED if self.out_of_memory else result.code


class Runs:
    """The newest run of each of a pod's containers, whose limits on memory and storage are watched."""

    def __init__(self, plan: Plan, volumes: PodVolumes, shm: Path) -> None:
        self.plan = plan  # the newest
        self._volumes, self._shm = volumes, shm
        self._folders: dict[Path, MemoryFolder] = {}
        self._newest: dict[str, StartedContainer] = {}
        self._watchdog = Watchdog(self._settle)

    def add(self, container: Container, parts: Parts) -> StartedContainer:
        storage, folders = self._storage(container, parts.root), self._memory_folders(container)
        run = self._newest[container.name] = StartedContainer(container, parts, self._watchdog, storage, folders)
        return run

    def disks(self) -> tuple[dict[str, Disk], dict[str, Disk]]:
        layers = {name: run.parts.changes for name, run in list(self._newest.items())}
        return {name: disk for name, path in layers.items() if path and (disk := measure(path))}, self._volumes.disks()

    def _memory_folders(self, container: Container) -> list[MemoryFolder]:
        # An init container runs beside sidecars only. A parallel pod's folders are the node's, or not in memory.
        roles = ["sidecar", "ephemeral"] + ([] if container.role == "init" else ["main"])
        roles += ["init"] if container.role in ("sidecar", "ephemeral") else []
        others = [each for each in self.plan.containers if each.role in roles and each.name != container.name]
        folders = []
        for name in () if self.plan.parallel else self._in_memory(container):
            path = self._volumes.path(name) if name != _SHM else self._shm
            folder = self._folders.setdefault(path, MemoryFolder(path))
            folder.is_shared = any(name in self._in_memory(other) for other in others)
            folders.append(folder)
        return folders

    def _in_memory(self, container: Container) -> set[str]:
        """The names of the Memory emptyDirs that it can write to, and /dev/shm if that is the pod's own."""
        memory = {volume.name for volume in self.plan.volumes if volume.memory}
        names = {mount.volume for mount in container.mounts if mount.volume in memory and not mount.read_only}
        return names if any(mount.path.rstrip("/") == _SHM for mount in container.mounts) else names | {_SHM}

    def _settle(self, refreshing: bool) -> None:
        for folder in list(self._folders.values()):
            folder.settle(note_activity=refreshing)

    def _storage(self, container: Container, root: Path | None) -> Storage:
        mounts = memory_mounts(self.plan.volumes, container)
        if not root or container.gpus:  # A GPU's driver maps libraries and memory of its own.
            return Storage(mounts, None)
        files = (self._volumes.path(each.volume) / each.sub_path for each in container.mounts if not mounts[each.path])
        return Storage(mounts, (*files, root))

    async def eviction(self) -> str:
        """Wait until an emptyDir or a writable layer passes its limit."""
        limits = [volume.size_limit for volume in self.plan.volumes]
        if not any(limits + [container.storage_limit for container in self.plan.containers]):
            await asyncio.Event().wait()
        while True:
            await asyncio.sleep(_STORAGE_PERIOD)
            if reason := await in_thread(self._over_limit):
                return reason

    def _over_limit(self) -> str | None:
        for name, run in list(self._newest.items()):
            limit, changes = run.container.storage_limit, run.parts.changes
            if limit and changes and disk_usage(changes) > limit:
                return f'Container {name} exceeded its local ephemeral storage limit "{size_text(limit)}". '
        return self._volumes.over_limit()


def signal_for_init(argv: Sequence[str]) -> int:
    """Return the signal if this is the command with which Argo stops a container, and otherwise 0."""
    if len(argv) == 4 and os.path.basename(argv[0]) == "argoexec" and (argv[1], argv[3]) == ("kill", "1"):
        return int(argv[2]) if argv[2] in map(str, range(1, signal.NSIG)) else 0
    return 0


def memory_mounts(volumes: Sequence[Volume], container: Container) -> dict[str, bool]:
    """Say of each mount's path whether the files there are the container's memory."""
    emptydirs = {volume.name: volume.memory for volume in volumes if volume.kind == "empty"}
    return {mount.path: emptydirs.get(mount.volume, mount.path.rstrip("/") == _SHM) for mount in container.mounts}
