"""The runtime for nodes without user namespaces, where only the site's setuid Apptainer can mount anything.

Such an Apptainer gives users no overlay on a folder, so each run gets an unpacked copy of its image. See roots.py.
"""

import dataclasses
import glob
import itertools
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path

from hpk.agent.runtime.apptainer import keeper
from hpk.agent.runtime.apptainer.keeper import Apptainer, Launch
from hpk.agent.runtime.apptainer.roots import fill_root
from hpk.agent.runtime.interface import NotReadyError, Process, RunningContainer, StartError
from hpk.agent.runtime.node import linux
from hpk.agent.runtime.node.memory import APPTAINER_PEAK
from hpk.agent.runtime.node.paths import (
    Bind,
    host_path,
    in_mount_order,
    in_root,
    make_container_folder,
    make_folder,
    make_mount_points,
)
from hpk.agent.runtime.processes import Child, Children, HelperError, Stdio, signal_writer, spawn
from hpk.agent.runtime.rootfs import Root, runnable_image
from hpk.agent.runtime.running import Parts, Runs
from hpk.agent.runtime.users import environment, find_user
from hpk.agent.runtime.volumes import PodVolumes, declared_volumes
from hpk.base import records
from hpk.base.libc import memfd_create
from hpk.base.python import python_command
from hpk.model.plan import Container, Plan
from hpk.model.variables import job_variables
from hpk.podnet.interface import PodNetwork
from hpk.tools.paths import Tools


class ApptainerRuntime:
    def __init__(self, plan: Plan, scratch: Path, network: PodNetwork, children: Children, volumes: PodVolumes) -> None:
        linux.adopt_orphans()
        self._plan, self._scratch, self._network = plan, scratch, network
        self._children, self._volumes = children, volumes
        self._tools = Tools(Path(plan.tools))
        self._apptainer = find_apptainer(self._tools)
        self._starts = itertools.count(1)
        self._shm = (scratch / "run").resolve() / "shm"
        self._shm.mkdir()
        self._shm.chmod(0o1777)
        self._runs = Runs(plan, volumes, self._shm)
        self.eviction, self.disks = self._runs.eviction, self._runs.disks
        (scratch / "hostname").write_text(plan.hostname + "\n")

    async def prepare(self, plan: Plan) -> None:
        for field, used in (("securityContext.sysctls", plan.sysctls), ("shareProcessNamespace", plan.share_processes)):
            if used:
                raise NotReadyError("FailedCreatePodSandBox", f"{field} needs user namespaces, which this node lacks")
        self._runs.plan = plan
        await self._volumes.update(plan.volumes)

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        image = runnable_image(container)
        root = Root(self._scratch / "roots" / f"{container.name}.{next(self._starts)}")
        try:
            make_folder(root.folder, self._scratch)
            bound = await fill_root(container, image, root.path, self._tools, self._children)
            launch = self._describe(container, root, bound)
            pid, child = await self._launch(launch, stdin=container.stdin, tty=container.tty)
        except (NotReadyError, StartError):
            await root.remove()
            raise
        except (OSError, HelperError) as error:
            await root.remove()
            raise NotReadyError("CreateContainerError", str(error)) from error

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            try:  # The mounts are resolved again, since a subPath moves when its ConfigMap changes.
                beside = self._describe(dataclasses.replace(container, argv=tuple(argv), tty=tty), root, bound)
            except (NotReadyError, OSError) as error:
                raise StartError(str(error)) from error
            # The command runs below Apptainer's own PID 1, so that signals can end it.
            beside = dataclasses.replace(beside, flags=tuple(flag for flag in beside.flags if flag != "--no-init"))
            process = (await self._launch(beside, stdin=stdin, tty=tty))[1]
            child.ended.add_done_callback(lambda _: process.signal(signal.SIGKILL))
            return process

        parts = Parts(
            child,
            lambda: keeper.contained(pid),
            execute,
            root.remove,
            root.message,
            overhead=APPTAINER_PEAK,
            root=root.path if bound is None else None,
        )
        return self._runs.add(container, parts)

    async def close(self) -> None:
        """Each keeper ends its container when the agent exits."""

    def _describe(self, container: Container, files: Root, bound: Sequence[str] | None) -> Launch:
        """`bound` is what `fill_root` has returned."""
        assert container.image
        root, hostname = files.path, self._plan.hostname
        for path in bound or ():
            make_folder(in_root(root, path), files.folder, 0o755)
        binds = [
            *(Bind(str(in_root(root, path)), path) for path in bound or ()),
            Bind(str(self._shm), "/dev/shm"),
            Bind(str(self._scratch / "hostname"), "/etc/hostname"),
            Bind(str(self._network.hosts), "/etc/hosts"),
            Bind(str(self._network.resolv_conf), "/etc/resolv.conf"),
            *declared_volumes(container, root),
            *map(self._volumes.resolve, container.mounts),
        ]
        if container.message_path and not container.message_path.startswith("/dev/"):  # /dev is the node's own
            files.message.touch()
            binds.append(Bind(str(files.message), container.message_path))
        binds = in_mount_order(binds)
        make_mount_points([Bind("/", path) for path in ("/proc", "/sys", "/dev")], root)
        make_mount_points(binds, root)
        working_dir = os.path.join("/", container.working_dir)
        if place := host_path(working_dir, binds, root):
            make_container_folder(place, binds, root)
        user = find_user(root, container.security, container.image.user)
        flags = ["--pid", "--no-init", "--hostname", hostname]
        flags += [] if container.security.read_only_root else ["--writable" if bound is None else "--writable-tmpfs"]
        env = environment(container, user, hostname, tty=container.tty)
        if container.gpus:
            from hpk.agent.runtime.gpus import apptainer_flags, visible_devices

            flags += apptainer_flags(container)
            env = visible_devices(self._plan, container).environment(env)
        image = str(root) if bound is None else container.image.path
        return Launch(self._apptainer, image, container.argv, env, working_dir, tuple(binds), tuple(flags))

    async def _launch(self, launch: Launch, *, stdin: bool, tty: bool) -> tuple[int, Child]:
        _check_executable(launch)
        stdio = Stdio(stdin=stdin)
        if tty:
            stdio.open_terminal()
        listening, control = os.pipe()
        try:
            with open(memfd_create("launch"), "r+b") as record:
                record.write(records.dumps(launch))
                record.seek(0)
                pid = spawn(python_command(keeper.__name__), (*stdio.theirs, listening, record.fileno()), os.environ)
        except OSError as error:
            stdio.close()
            os.close(control)
            raise StartError(str(error)) from error
        finally:
            os.close(listening)
        stdio.handed_over()
        ended = self._children.watch(pid)
        return pid, await Child(stdio, ended, signal_writer(control, ended)).connect()


def find_apptainer(tools: Tools) -> Apptainer:
    """Describe the Apptainer that the batch script chose."""
    job, path = job_variables(), os.environ["PATH"]
    if job.apptainer == str(tools.program("apptainer")):
        return Apptainer(job.apptainer, {"PATH": f"{tools.runtime_bin}:{path}"}, setuid=False)
    program = shutil.which(job.apptainer) or job.apptainer
    prefix = glob.escape(str(Path(os.path.realpath(program)).parent.parent))
    setuid = any(glob.glob(f"{prefix}/lib*/{middle}*/bin/starter-suid") for middle in ("", "*/"))
    return Apptainer(program, {"PATH": path, "LD_LIBRARY_PATH": job.library_path}, setuid)


def _check_executable(launch: Launch) -> None:
    """Raise StartError for a missing command, since Apptainer's own failure would look like an exit with 255."""
    if not os.path.isdir(launch.image):  # Only Apptainer has it mounted.
        return
    name = launch.argv[0]
    for folder in [""] if "/" in name else launch.env["PATH"].split(":"):
        path = host_path(os.path.join(launch.working_dir, folder, name), launch.binds, Path(launch.image))
        # A link in a volume may lead to the container's root, which is not looked into here.
        if path and (not path.is_relative_to(launch.image) or (path.is_file() and os.access(path, os.X_OK))):
            return
    raise StartError(f"executable file `{name}` not found")
