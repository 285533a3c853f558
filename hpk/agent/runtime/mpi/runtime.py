"""Starts the main container's ranks as a job step, and leaves the pod's other containers to the usual runtime."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.apptainer.command import Launch, find_apptainer
from hpk.agent.runtime.base import NotReadyError, Process, RunningContainer, Runtime, StartError
from hpk.agent.runtime.binds import Bind, in_mount_order, make_mount_points, outside
from hpk.agent.runtime.children import Children, Exit, HelperError
from hpk.agent.runtime.memory import KILLED, Watchdog
from hpk.agent.runtime.mpi import rank, steps, sweeper
from hpk.agent.runtime.mpi.outside import Command, Outside
from hpk.agent.runtime.process import Child, Stdio, signal_writer
from hpk.agent.runtime.rootfs import runnable_image
from hpk.agent.runtime.running import Parts, Run, signal_for_init
from hpk.agent.runtime.users import environment, find_user
from hpk.agent.runtime.volumes import Volumes
from hpk.network.base import PodNetwork
from hpk.plan.model import Container, Image, Plan
from hpk.state.files import write_atomically, write_record
from hpk.state.layout import PodFolder
from hpk.tools.paths import Tools

_KILL_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class FirstNode:
    """What the agent has set up for the pod."""

    runtime: Runtime
    folder: PodFolder
    scratch: Path
    network: PodNetwork
    children: Children
    volumes: Volumes


class ParallelRuntime:
    def __init__(self, plan: Plan, node: FirstNode) -> None:
        assert plan.parallel
        self._plan, self._parallel, self._node = plan, plan.parallel, node
        self.prepare, self.eviction = node.runtime.prepare, node.runtime.eviction
        self._tools = Tools(Path(plan.tools))
        self._outside = Outside(node.scratch)
        self._records = node.folder.shared / "ranks"
        self._base = str(node.scratch.parent)
        self._mpi: str | None = None
        self._share = ""
        self._held = contextlib.ExitStack()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        if container.name != self._parallel.container:
            return await self._node.runtime.start(container, attempt, target)
        if self._parallel.launcher == "once":
            told = dataclasses.replace(container, env=rank.job_variables(os.environ) | container.env)
            return await self._node.runtime.start(told, attempt, target)
        if "SLURM_JOB_ID" not in os.environ:
            raise StartError("MPI ranks are started by Slurm, and this pod is not in a Slurm job")
        record = self._records / f"{os.urandom(6).hex()}.json"
        try:
            await self._open_shares()
            write_record(record, await self._describe(container, record.stem))
        except OSError as error:
            raise NotReadyError("CreateContainerError", str(error)) from error
        child = await self._launch(record)

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            if number := signal_for_init(argv):
                child.signal(number)
                return await Child.succeeded()
            return await self._beside(dataclasses.replace(container, argv=tuple(argv), stdin=stdin, tty=tty), child)

        async def remove() -> None:
            record.unlink(missing_ok=True)

        # Each rank watches its own memory, on its own node.
        unlimited = dataclasses.replace(container, memory_limit=None)
        return Run(unlimited, Parts(child, tuple, execute, remove, record.with_suffix(".message")), Watchdog())

    async def close(self) -> None:
        self._held.close()
        await self._node.runtime.close()

    async def _open_shares(self) -> None:
        if self._share or not self._parallel.pod_network:
            return
        if not self._node.network.namespace or os.environ["HPK_PARENT"] == "none":
            raise StartError("slurm-job.hpk.io/network: pod needs the overlay network, which this pod does not have")
        from hpk.agent.runtime.mpi import share_server

        name = f"hpk-share-{os.urandom(16).hex()}"
        self._server = share_server.ShareServer(name, self._node.network)
        if os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
            listening, holding = os.pipe()
            self._held.callback(os.close, holding)
            here = os.environ["SLURMD_NODENAME"], os.environ.get("SLURM_NODEID", "0")
            task = steps.task(share_server.__name__, str(self._node.folder.root), name, self._base, *here)
            parent = ["unshare", "-Ur", "--pid", "--fork", "--kill-child", "--mount-proc"]
            with open(listening, "rb"):
                streams = (listening, sys.stdout.fileno(), sys.stderr.fileno())
                self._shares = await self._outside.start([*steps.on_each_node(os.environ), *parent, *task], streams)
        self._share = name

    async def _describe(self, container: Container, label: str) -> rank.Ranks:
        image, network = runnable_image(container), self._node.network
        self._records.mkdir(0o700, parents=True, exist_ok=True)
        binds = []
        if not self._share:
            write_atomically(self._records / "hosts", network.hosts.read_bytes())
            binds.append(Bind(str(self._records / "hosts"), "/etc/hosts"))
        # MPI's shared memory belongs in the node's own /dev/shm, not in an emptyDir on the shared filesystem.
        binds += [
            self._node.volumes.resolve(mount) for mount in container.mounts if mount.path.rstrip("/") != "/dev/shm"
        ]
        if container.message_path and not container.message_path.startswith("/dev/"):
            (message := self._records / f"{label}.message").touch()
            binds.append(Bind(str(message), container.message_path))
        binds = in_mount_order(binds)
        make_mount_points(binds, None)
        working_dir = os.path.join("/", container.working_dir)
        if in_volume := outside(working_dir, binds, None):
            in_volume.mkdir(parents=True, exist_ok=True)
        tables = self._node.scratch / "tables" / label
        tables.mkdir(parents=True)
        await self._look_into(image, "-force", "-dest", str(tables), paths=["etc/passwd", "etc/group"])
        env = environment(container, find_user(tables, container.security, image.user), "", tty=False)
        if "HOSTNAME" not in container.env:
            del env["HOSTNAME"]
        flags: list[str] = []
        if container.gpus:
            from hpk.agent.runtime.gpus import apptainer_flags

            flags = apptainer_flags(container)
        apptainer = find_apptainer(self._tools)
        exists = in_volume or working_dir == "/" or await self._look_into(image, "-match", "-ls", paths=[working_dir])
        return rank.Ranks(
            Launch(apptainer, image.path, container.argv, env, working_dir, tuple(binds), tuple(flags)),
            label,
            self._base,
            make_working_dir=not exists,
            read_only_root=container.security.read_only_root,
            memory_limit=container.memory_limit,
            signals_on_stdin=self._parallel.launcher == "srun",
            network=self._share,
        )

    async def _look_into(self, image: Image, *flags: str, paths: Sequence[str]) -> bool:
        words = ["-no-xattrs", "-no-wildcards", "-follow", "-processors", "1", "-offset", str(image.offset), *flags]
        try:
            await self._node.children.run([self._tools.program("unsquashfs"), *words, image.path, *paths])
        except HelperError:
            return False
        return True

    async def _launch(self, record: Path) -> Child:
        by_srun = self._parallel.launcher == "srun"
        if self._mpi is None:
            self._mpi = await steps.default_mpi(self._parallel.flags, self._outside) if by_srun else ""
        argv = steps.launcher_words(self._parallel, self._mpi, os.environ) + steps.task(rank.__name__, str(record))
        stdio = Stdio(stdin=by_srun)
        try:
            command = await self._outside.start(argv, stdio.theirs)
        except StartError:
            stdio.close()
            raise
        stdio.handed_over()
        ended = asyncio.create_task(self._result(command, record))
        # srun answers SIGTERM by killing its tasks, but it copies its standard input to them all.
        control, stdio.stdin = stdio.stdin, None
        child = Child(stdio, ended, _signaller(command, None if control is None else signal_writer(control, ended)))
        await child.connect()
        return child

    async def _result(self, command: Command, record: Path) -> Exit:
        code = await command.ended
        if code:
            task = steps.task(sweeper.__name__, self._base, record.stem)
            with contextlib.suppress(StartError):
                await self._outside.output(
                    [*steps.on_each_node(os.environ), "--immediate=5", *task], steps.STEP_SECONDS
                )
        try:
            failure = os.readlink(record.with_suffix(".failure"))
        except OSError:
            return Exit(code)
        return Exit(KILLED, out_of_memory=True) if failure == rank.OUT_OF_MEMORY else Exit(int(failure))

    async def _beside(self, container: Container, ranks: Child) -> Process:
        """The ranks are out of the agent's reach, so a command gets a container of its own that is like theirs."""
        run = await self._node.runtime.start(dataclasses.replace(container, message_path=""), 0, None)

        async def see_out() -> None:
            ending = asyncio.ensure_future(run.wait())
            await asyncio.wait([ending, asyncio.ensure_future(ranks.wait())], return_when=asyncio.FIRST_COMPLETED)
            run.signal(signal.SIGKILL)
            await ending
            await run.remove()

        self._tasks.add(task := asyncio.create_task(see_out()))
        task.add_done_callback(self._tasks.discard)
        return run


def _signaller(launcher: Command, tell_ranks: Callable[[int], None] | None) -> Callable[[int], None]:
    def send(number: int) -> None:
        if tell_ranks:
            tell_ranks(number)
        else:
            launcher.signal(signal.SIGTERM if number == signal.SIGKILL else number)
        if number == signal.SIGKILL:
            for turn, stronger in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
                asyncio.get_running_loop().call_later(turn * _KILL_SECONDS, launcher.signal, stronger)

    return send
