"""Starts containers with crun. Each run has a `Bundle`, and all runs share the pod's `Sandbox`."""

import asyncio
import contextlib
import itertools
import os
import signal
import stat
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hpk.agent.runtime.crun.command import Crun, oci_configuration, oci_process
from hpk.agent.runtime.crun.system import CGROUPS, SystemFolders
from hpk.agent.runtime.crun.users import PodUsers
from hpk.agent.runtime.interface import NotReadyError, Process, RunningContainer, StartError
from hpk.agent.runtime.node import linux, owners, procfs
from hpk.agent.runtime.node.fabric import device_binds
from hpk.agent.runtime.node.paths import Bind, make_folder
from hpk.agent.runtime.processes import Children
from hpk.agent.runtime.rootfs import Root, Roots
from hpk.agent.runtime.running import Parts, Runs, StartedContainer
from hpk.agent.runtime.users import TERMINAL, User, environment, find_user
from hpk.agent.runtime.volumes import PodVolumes, declared_volumes
from hpk.base import libc
from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread, on_own_thread
from hpk.model.plan import Container, Plan
from hpk.podnet.interface import PodNetwork
from hpk.state.files import remove_tree
from hpk.tools.paths import Tools

_REMOVE_AFTER = 0.5
_RELAY_SECONDS = 10
_SHM_SIZE = 64 << 20


class Bundle:
    """The files and mounts of one run."""

    def __init__(self, folder: Path, root: Root, state: Path) -> None:
        self.folder = folder
        self.root = root
        self.mounts: list[Path] = []
        self.held = contextlib.ExitStack()
        self._state = state

    def pin(self, descriptor: int) -> Path:
        """Give an open file or folder a path of its own, so that no container can swap it before crun mounts it."""
        target = self.folder / str(len(self.mounts))
        try:
            target.mkdir() if stat.S_ISDIR(os.fstat(descriptor).st_mode) else target.touch()
            linux.mount(f"/proc/self/fd/{descriptor}", target, flags=linux.MS_BIND | linux.MS_REC)
        finally:
            os.close(descriptor)
        self.mounts.append(target)
        return target

    async def remove(self) -> None:
        self.held.close()
        # If a volume cannot be unmounted, the bundle stays: removing it would reach into the volume.
        with contextlib.suppress(OSError):
            for target in self.mounts:
                linux.unmount(target)
            remove_tree(self.folder)
            remove_tree(self._state)
        await self.root.remove()


class CrunRuntime:
    def __init__(
        self, plan: Plan, scratch: Path, network: PodNetwork, children: Children, volumes: PodVolumes, roots: Roots
    ) -> None:
        self._plan, self._network, self._volumes = plan, network, volumes
        self._memory = scratch / "run"
        linux.mount_tmpfs(self._memory, 0o700)
        tools = Tools(Path(plan.tools))
        self._children, self._tasks, self._relays = children, TaskSet(), TaskSet()
        self._sandbox = Sandbox(plan, self._memory, network)
        self._system = SystemFolders(self._memory, network.namespace)
        self._roots = roots
        self._crun = Crun(tools.program("crun"), self._memory, children)
        self._users = PodUsers(plan, network)
        self._runs = Runs(plan, volumes, self._memory / "shm")
        self.eviction, self.disks = self._runs.eviction, self._runs.disks
        self._starts = itertools.count(1)

    async def prepare(self, plan: Plan) -> None:
        self._runs.plan = plan
        await self._sandbox.set_sysctls()
        await self._volumes.update(plan.volumes)

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        name = f"{container.name}.{next(self._starts)}"
        root = await self._make_root(container, name)
        bundle = Bundle(self._memory / "bundles" / name, root, self._crun.state / name)
        try:
            parts = await self._start(container, bundle, await self._processes_to_join(target))
        except (NotReadyError, StartError):
            await bundle.remove()
            raise
        except OSError as error:
            await bundle.remove()
            raise NotReadyError("CreateContainerError", str(error)) from error
        return self._runs.add(container, parts)

    async def close(self) -> None:
        """Every process and mount ends with the agent, and the batch script clears the scratch folder."""
        await self._relays.wait(_RELAY_SECONDS)  # An srun that is killed would leave its allocation behind.

    async def _make_root(self, container: Container, name: str) -> Root:
        """An image that was stored without its owners belongs to the container's user, as in a pod with one."""
        assert container.image
        if container.image.is_host:
            return self._roots.make_empty(name)
        root = await self._roots.make(container, name)
        if not self._users.many or container.image.owners:
            return root
        try:
            user = find_user(root.path, container.security, container.image.user)
            owners.check_mapped("uid", user.uid)
            owners.check_mapped("gid", user.gid)
        except OSError as error:
            raise NotReadyError("CreateContainerError", str(error)) from error
        finally:
            await root.remove()
        return await self._roots.make(container, name, (user.uid, user.gid))

    async def _processes_to_join(self, target: RunningContainer | None) -> str:
        if self._plan.share_processes:
            return await self._sandbox.shared_processes()
        if isinstance(target, StartedContainer) and target.parts.pid and not target.parts.child.ended.done():
            return f"/proc/{target.parts.pid}/ns/pid"
        return ""

    async def _host_binds(self, bundle: Bundle, user: User) -> list[Bind]:
        from hpk.agent.runtime.crun import host_image, host_srun

        folder = bundle.folder / "host"
        binds = host_image.node_files(self._network, folder)
        if self._network.namespace:
            bundle.held.enter_context(host_srun.serving(folder, user, self._children, self._relays))
            binds += await in_thread(host_srun.stand_ins, folder)
        return binds

    async def _start(self, container: Container, bundle: Bundle, processes: str) -> Parts:
        assert container.image
        hostname, root = self._plan.hostname, bundle.root.path
        user = find_user(root, container.security, container.image.user)
        make_folder(bundle.folder, self._memory)
        binds = self._sandbox.binds(read_only=container.security.read_only_root)
        if is_host := container.image.is_host:
            from hpk.agent.runtime.crun import host_image

            container = replace(container, env=host_image.variables(self._network) | container.env)
            binds += await self._host_binds(bundle, user)
        binds += declared_volumes(container, root)
        for mount in container.mounts:
            binds.append(Bind(str(bundle.pin(self._volumes.open(mount))), mount.path, mount.read_only))
        if container.message_path:
            bundle.root.message.touch()
            bundle.root.message.chmod(0o666)
            binds.append(Bind(str(bundle.root.message), container.message_path))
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
        binds += [bind for bind in device_binds(container) if bind not in binds]
        configuration = oci_configuration(
            container, user, env, root=root, binds=binds, hostname=hostname, namespaces=namespaces
        )
        if is_host:
            await in_thread(host_image.add_node, configuration, root, binds)  # One of the node's mounts may hang.
        launch = self._users.spawn_for(user)
        self._users.add_to(configuration, container, user, root)
        await self._system.mount()
        cgroup = self._system.add_to(configuration, container, self._runs.plan, bundle.folder)
        pid, child = await self._crun.run(
            bundle.folder.name, bundle.folder, configuration, launch, stdin=container.stdin
        )

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            process = oci_process(container, user, argv, TERMINAL | env if tty else env, tty=tty)
            process["user"] = configuration["process"]["user"]
            return await self._crun.exec(bundle.folder.name, process, launch, stdin=stdin)

        async def remove() -> None:
            # This is put off so that a pod that has just finished reports first, and leaves it to the batch script.
            asyncio.get_running_loop().call_later(_REMOVE_AFTER, lambda: self._tasks.spawn(bundle.remove()))

        message, changes = bundle.root.message, bundle.root.changes
        files = None if is_host else root
        return Parts(child, _list_pids(root), execute, remove, message, changes, pid, root=files, cgroup=cgroup)


def _list_pids(root: Path) -> Callable[[], list[int]]:
    """A container's processes are those whose root is its own, whichever PID namespace they are in."""
    identity = root.stat()

    def belongs(pid: int) -> bool:
        try:
            return os.path.samestat(os.stat(f"/proc/{pid}/root"), identity)
        except OSError:
            return False

    return lambda: [pid for pid in procfs.pids() if belongs(pid)]


class Sandbox:
    """What a pod's containers share, besides its network, its volumes and the agent's own IPC namespace."""

    def __init__(self, plan: Plan, folder: Path, network: PodNetwork) -> None:
        self._plan = plan
        self._folder = folder
        self._network = network
        self._pause: asyncio.Task[subprocess.Popen[bytes]] | None = None
        self._sysctls_set = not plan.sysctls
        linux.mount_tmpfs(folder / "shm", 0o1777, None if plan.host_ipc else _SHM_SIZE)
        (folder / "hostname").write_text(plan.hostname + "\n")
        (folder / "mqueue").mkdir()
        with contextlib.suppress(OSError):  # Not every kernel has message queues.
            linux.mount("mqueue", folder / "mqueue", "mqueue", linux.MS_SAFE)
        if not os.path.ismount(CGROUPS):  # crun needs a mount there even when it uses no cgroups.
            linux.mount_tmpfs(CGROUPS, 0o755)

    def binds(self, *, read_only: bool) -> list[Bind]:
        return [
            Bind(str(self._folder / "shm"), "/dev/shm"),
            Bind(str(self._folder / "mqueue"), "/dev/mqueue"),
            Bind(str(self._folder / "hostname"), "/etc/hostname", read_only),
            Bind(str(self._network.hosts), "/etc/hosts"),
            Bind(str(self._network.resolv_conf), "/etc/resolv.conf", read_only),
        ]

    async def set_sysctls(self) -> None:
        if not self._sysctls_set:
            await on_own_thread(self._write_sysctls)
            self._sysctls_set = True

    async def shared_processes(self) -> str:
        """Return the PID namespace for shareProcessNamespace, which the first call makes."""
        self._pause = self._pause or asyncio.create_task(on_own_thread(_start_pause))
        try:
            return f"/proc/{(await asyncio.shield(self._pause)).pid}/ns/pid"
        except OSError:
            self._pause = None  # The next start tries again.
            raise

    def _write_sysctls(self) -> None:
        if self._network.namespace:
            linux.enter(self._network.namespace)
        for name, value in self._plan.sysctls.items():
            # As in sysctl(8), the first separator is the one that counts.
            dotted = "/" not in name.partition(".")[0]
            try:
                Path("/proc/sys", name.translate(str.maketrans("./", "/.")) if dotted else name).write_text(value)
            except OSError as error:
                message = f"cannot set the sysctl {name} to {value!r} without privilege: {error.strerror}"
                raise NotReadyError("FailedCreatePodSandBox", message) from error


def _start_pause() -> "subprocess.Popen[bytes]":
    libc.unshare(libc.CLONE_NEWPID)
    return subprocess.Popen(
        ["sleep", "infinity"],
        env={"PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),  # The kernel then reaps its orphans.
    )


async def mount_proc(namespace: str, target: Path) -> None:
    """Mount another PID namespace's /proc, which a container in a nested user namespace may not do itself."""

    def work() -> None:
        linux.enter(namespace)  # This takes effect for the thread's children.
        subprocess.run(
            ["true"],
            env={"PATH": os.defpath},
            preexec_fn=lambda: linux.mount("proc", target, "proc", linux.MS_SAFE),
            check=True,
        )

    target.mkdir()
    try:
        await on_own_thread(work)
    except subprocess.SubprocessError as error:
        raise OSError(f"cannot mount /proc for {namespace}") from error
