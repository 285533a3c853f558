"""The usual runtime: crun, inside the parent's user namespace."""

import asyncio
import contextlib
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.agent.runtime import linux, oci, procfs, stock
from hpk.agent.runtime.base import NotReadyError, Process, RunningContainer, StartError
from hpk.agent.runtime.binds import Bind
from hpk.agent.runtime.children import Children
from hpk.agent.runtime.crun import Crun
from hpk.agent.runtime.memory import Watchdog
from hpk.agent.runtime.rootfs import Root, Roots, runnable_image
from hpk.agent.runtime.running import Parts, Run, storage_eviction
from hpk.agent.runtime.sandbox import Sandbox, mount_proc
from hpk.agent.runtime.users import TERMINAL, environment, find_user
from hpk.agent.runtime.volumes import Volumes
from hpk.base.tasks import TaskSet
from hpk.model.plan import Container, Mount, Plan
from hpk.podnet.interface import PodNetwork
from hpk.state.files import remove_tree
from hpk.tools.paths import Tools

_REMOVE_AFTER = 0.5


class Bundle:
    """The files and mounts of one run."""

    def __init__(self, folder: Path, root: Root, state: Path) -> None:
        self.name = folder.name
        self.folder = folder
        self.root = root
        self.message = root.folder / "message"
        self.mounts: list[Path] = []
        self._state = state

    def pin(self, descriptor: int) -> Path:
        """A path for an open file or folder that no container can swap before crun mounts it."""
        target = self.folder / str(len(self.mounts))
        try:
            target.mkdir() if stat.S_ISDIR(os.fstat(descriptor).st_mode) else target.touch()
            linux.mount(f"/proc/self/fd/{descriptor}", target, flags=linux.MS_BIND | linux.MS_REC)
        finally:
            os.close(descriptor)
        self.mounts.append(target)
        return target

    async def remove(self) -> None:
        # If a volume cannot be unmounted, the bundle stays: removing it would reach into the volume.
        with contextlib.suppress(OSError):
            for target in self.mounts:
                linux.unmount(target)
            remove_tree(self.folder)
            remove_tree(self._state)
        await self.root.remove()


class NestedRuntime:
    def __init__(self, plan: Plan, scratch: Path, network: PodNetwork, children: Children, volumes: Volumes) -> None:
        self._plan = plan
        self._network = network
        self._memory = scratch / "run"
        linux.mount_tmpfs(self._memory, 0o700)
        tools = Tools(Path(plan.tools))
        self._volumes = volumes
        self._tasks = TaskSet()
        self._sandbox = Sandbox(plan, self._memory, network)
        self._roots = Roots(scratch, tools, children)
        self._crun = Crun(tools.program("crun"), self._memory, children, network.spawn)
        self._watchdog = Watchdog()
        self._runs: dict[str, Run] = {}
        self._starts = 0

    async def prepare(self, plan: Plan) -> None:
        await self._sandbox.set_sysctls()
        await self._volumes.update(plan.volumes)

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        self._starts += 1
        name = f"{container.name}.{self._starts}"
        root = await self._roots.make(runnable_image(container), name)
        bundle = Bundle(self._memory / "bundles" / name, root, self._crun.state / name)
        try:
            parts = await self._start(container, bundle, await self._processes_to_join(target))
        except (NotReadyError, StartError):
            await bundle.remove()
            raise
        except OSError as error:
            await bundle.remove()
            raise NotReadyError("CreateContainerError", str(error)) from error
        run = self._runs[container.name] = Run(container, parts, self._watchdog)
        return run

    async def eviction(self) -> str:
        return await storage_eviction(self._plan, self._volumes, self._runs)

    async def close(self) -> None:
        """Every process and mount ends with the agent, and the batch script clears the scratch folder."""

    async def _processes_to_join(self, target: RunningContainer | None) -> str:
        if self._plan.share_processes:
            return await self._sandbox.shared_processes()
        if isinstance(target, Run) and target.parts.pid and not target.parts.child.ended.done():
            return f"/proc/{target.parts.pid}/ns/pid"
        return ""

    async def _start(self, container: Container, bundle: Bundle, processes: str) -> Parts:
        assert container.image
        hostname, root = self._plan.hostname, bundle.root.path
        user = find_user(root, container.security, container.image.user)
        bundle.folder.mkdir(parents=True)
        binds = self._sandbox.binds(read_only=container.security.read_only_root)
        if (user.uid, user.gid) != (0, 0):
            binds += await self._sandbox.sysfs()
        binds += [self._bind(mount, bundle) for mount in container.mounts]
        if container.message_path:
            bundle.message.touch()
            bundle.message.chmod(0o666)
            binds.append(Bind(str(bundle.message), container.message_path))
        if processes:
            await mount_proc(processes, bundle.folder / "proc")
            bundle.mounts.append(bundle.folder / "proc")
            binds.append(Bind(str(bundle.folder / "proc"), "/proc"))
        namespaces = {"mount": "", "uts": "", "pid": processes}
        if self._network.namespace:
            namespaces["network"] = self._network.namespace
        env = environment(container, user, hostname, tty=container.tty)
        if container.gpus:
            from hpk.agent.runtime.gpus import gpu_access

            access = gpu_access(self._plan, container, root)
            binds, env = binds + list(access.binds), access.environment(env)
        if user.uid == 0:
            binds += stock.adapt(root, env)
        configuration = oci.configuration(
            container, user, env, root=root, binds=binds, hostname=hostname, namespaces=namespaces
        )
        pid, child = await self._crun.run(bundle.name, bundle.folder, configuration, stdin=container.stdin)

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            process = oci.process(container, user, argv, TERMINAL | env if tty else env, tty=tty)
            return await self._crun.exec(bundle.name, process, stdin=stdin)

        async def remove() -> None:
            # Later, so that a pod that has just finished reports it first, and then leaves this to the batch script.
            asyncio.get_running_loop().call_later(_REMOVE_AFTER, lambda: self._tasks.spawn(bundle.remove()))

        return Parts(child, _members(root), execute, remove, bundle.message, bundle.root.changes, pid)

    def _bind(self, mount: Mount, bundle: Bundle) -> Bind:
        return Bind(str(bundle.pin(self._volumes.open(mount))), mount.path, mount.read_only)


def _members(root: Path) -> Callable[[], list[int]]:
    """A container's processes are those whose root is its own, whichever PID namespace they are in."""
    identity = root.stat()

    def is_member(pid: int) -> bool:
        try:
            return os.path.samestat(os.stat(f"/proc/{pid}/root"), identity)
        except OSError:
            return False

    return lambda: [pid for pid in procfs.pids() if is_member(pid)]
