"""Starts the main container's ranks as a job step, and leaves the pod's other containers to the usual runtime.

`describe` makes the record that the ranks read, and whatever else they need on the shared filesystem.
"""

import asyncio
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hpk.agent.runtime.apptainer.keeper import Launch
from hpk.agent.runtime.apptainer.runtime import find_apptainer
from hpk.agent.runtime.interface import NotReadyError, Process, RunningContainer, Runtime, StartError
from hpk.agent.runtime.mpi import argo, host_network, rank, steps, sweeper
from hpk.agent.runtime.mpi.calls import MOUNT_PATH, SrunCall, SrunCalls
from hpk.agent.runtime.mpi.rank import Ranks
from hpk.agent.runtime.mpi.site import site_binds, with_site_variables
from hpk.agent.runtime.mpi.steps import Command, LauncherClient
from hpk.agent.runtime.node.memory import KILLED, Watchdog
from hpk.agent.runtime.node.paths import (
    Bind,
    host_path,
    in_mount_order,
    make_container_folder,
    make_folder,
    make_mount_points,
)
from hpk.agent.runtime.processes import Child, Children, Exit, Stdio, signal_writer
from hpk.agent.runtime.rootfs import runnable_image
from hpk.agent.runtime.running import Parts, StartedContainer, memory_mounts
from hpk.agent.runtime.squashfs import read_image
from hpk.agent.runtime.users import environment, find_user
from hpk.agent.runtime.volumes import PodVolumes
from hpk.base.frozen import frozen
from hpk.base.machine import DEFAULT_PATH
from hpk.base.tasks import TaskSet
from hpk.base.threads import in_thread
from hpk.model.cause import Cause
from hpk.model.plan import Container, Mount, Parallel, Plan, Volume
from hpk.podnet.interface import PodNetwork
from hpk.state.files import rewrite, write_atomically, write_record
from hpk.state.layout import PodFolder
from hpk.tools.paths import Tools

_KILL_SECONDS = 5
_RELAY_SECONDS = _HOSTS_SECONDS = 2
_MASTER_PORTS = range(20000, 30000)  # below those that the kernel hands out
_CALLS, _SHM = "hpk.srun", "hpk.shm"  # No volume of a pod can have these names.
# Open MPI refuses to run as root, which here is only the user. It would also use ssh, which cannot enter a container.
_OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_plm": "slurm"}


@frozen
class FirstNode:
    """What the agent has set up for the pod."""

    runtime: Runtime
    folder: PodFolder
    scratch: Path
    network: PodNetwork
    children: Children
    volumes: PodVolumes
    tools: Tools
    warn: Callable[[Cause], None]


async def describe(
    container: Container, node: FirstNode, record: Path, *, namespace: str, member_socket: str, by_srun: bool
) -> Ranks:
    """`record` is where the result will be written. `member_socket` is empty on the nodes' own network."""
    image = runnable_image(container)
    make_folder(record.parent, node.folder.root)
    hosts = None if member_socket else await host_network.hosts(node.network, node.folder, namespace)
    api = {} if member_socket else host_network.api_variables(node.network, node.folder)
    binds = _binds(container, node, record, hosts)
    if emissary := argo.find(container.argv, container.name, binds):
        binds.append(argo.hide_end(emissary))
    working_dir = os.path.join("/", container.working_dir)
    if in_volume := host_path(working_dir, binds, None):
        make_container_folder(in_volume, binds, None)
    read = functools.partial(read_image, image, tools=node.tools, children=node.children)
    exists = in_volume or working_dir == "/" or await read(["-match", "-ls"], [working_dir])
    tables = node.scratch / "tables" / record.stem
    make_folder(tables, node.scratch)
    await read(["-force", "-dest", str(tables)], ["etc/passwd", "etc/group"])
    container = replace(container, env=with_site_variables(container, os.environ))
    env = environment(container, find_user(tables, container.security, image.user), "", tty=False)
    env |= {name: value for name, value in api.items() if name in env}
    if "HOSTNAME" not in container.env:
        del env["HOSTNAME"]  # Each rank sets its own node's name.
    flags: list[str] = []
    if container.gpus:
        from hpk.agent.runtime.gpus import apptainer_flags

        flags = apptainer_flags(container)
    return Ranks(
        Launch(find_apptainer(node.tools), image.path, container.argv, env, working_dir, tuple(binds), tuple(flags)),
        label=record.stem,
        scratch_base=str(node.scratch.parent),
        make_working_dir=not exists,
        read_only_root=container.security.read_only_root,
        memory_limit=container.memory_limit,
        signals_on_stdin=by_srun,
        network=member_socket,
        emissary=emissary,
    )


def _binds(container: Container, node: FirstNode, record: Path, hosts: str | None) -> list[Bind]:
    binds = site_binds(os.environ)
    if hosts:
        write_atomically(record.with_suffix(".hosts"), hosts.encode())
        binds.append(Bind(str(record.with_suffix(".hosts")), "/etc/hosts"))
    # MPI's shared memory belongs in the node's own /dev/shm, not in an emptyDir on the shared filesystem.
    binds += [node.volumes.resolve(mount) for mount in container.mounts if mount.path.rstrip("/") != "/dev/shm"]
    if container.message_path and not container.message_path.startswith("/dev/"):  # /dev is the node's own
        record.with_suffix(".message").touch(0o600)
        binds.append(Bind(str(record.with_suffix(".message")), container.message_path))
    binds = in_mount_order(binds)
    make_mount_points(binds, None)
    return binds


class ParallelRuntime:
    def __init__(self, parallel: Parallel, node: FirstNode) -> None:
        self._parallel, self._node = parallel, node
        self.eviction, self.disks = node.runtime.eviction, node.runtime.disks
        self._launcher = LauncherClient(node.scratch)
        self._base = str(node.scratch.parent)
        self._mpi: str | None = None
        self._site_binds: dict[str, Bind] = {}  # by the names of volumes
        self._member_socket = ""
        self._held = contextlib.ExitStack()
        self._tasks = TaskSet()
        self._calls = SrunCalls(node.scratch / "srun", self._serve_srun) if parallel.launcher == "once" else None
        self._caller: tuple[Container, RunningContainer] | None = None

    async def prepare(self, plan: Plan) -> None:
        self._plan = plan
        paths = {_CALLS: str(self._calls.folder), _SHM: "/dev/shm"} if self._calls else {}
        if self._calls:  # The first node's ranks run in that container itself.
            self._site_binds = {f"hpk.site.{place}": bind for place, bind in enumerate(site_binds(os.environ))}
            paths |= {name: bind.source for name, bind in self._site_binds.items()}
        own = (Volume(name, "host", path=path) for name, path in paths.items())
        await self._node.runtime.prepare(replace(plan, volumes=(*plan.volumes, *own)))

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        if container.name != self._parallel.container:
            return await self._node.runtime.start(container, attempt, target)
        if self._calls:
            return await self._start_once(container, attempt)
        if "SLURM_JOB_ID" not in os.environ:
            raise StartError("MPI ranks are started by Slurm, and this pod is not in a Slurm job")
        if self._mpi is None and self._parallel.launcher == "srun":
            self._mpi, problem = await steps.default_mpi(self._parallel.flags, self._launcher)
            if problem:
                self._node.warn(Cause("PmixUnavailable", problem))
        record, child = await self._launch(container, steps.launcher_words(self._parallel, self._mpi, os.environ))

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            return await self._beside(replace(container, argv=tuple(argv), stdin=stdin, tty=tty), child)

        async def remove() -> None:
            for path in record.parent.glob(f"{record.stem}.*"):
                path.unlink(missing_ok=True)

        unlimited = replace(container, memory_limit=None)  # Each rank watches its own memory, on its own node.
        parts = Parts(child, tuple, execute, remove, record.with_suffix(".message"))
        return StartedContainer(unlimited, parts, Watchdog())

    async def close(self) -> None:
        self._held.close()
        await self._node.runtime.close()

    async def _start_once(self, container: Container, attempt: int) -> RunningContainer:
        env = _OPEN_MPI | rank.launcher_variables(os.environ) | with_site_variables(container, os.environ)
        env["PATH"] = f"{MOUNT_PATH}/bin:{env.get('PATH', DEFAULT_PATH)}"
        of_site = (Mount(name, bind.target, bind.read_only) for name, bind in self._site_binds.items())
        mounts = (*of_site, *container.mounts, Mount(_CALLS, MOUNT_PATH), Mount(_SHM, "/dev/shm"))
        run = await self._node.runtime.start(replace(container, env=env, mounts=mounts), attempt, None)
        self._caller = container, run
        return run

    async def _serve_srun(self, call: SrunCall) -> Process:
        if not self._caller or "SLURM_JOB_ID" not in os.environ:
            raise StartError("this pod is not in a Slurm job")
        container, caller = self._caller
        words = ["srun", "--export=ALL", "--overlap", *call.flags]
        if not call.argv:
            stdio = Stdio(stdin=False)
            command = await self._hand_over(words, stdio)
            return await Child(stdio, asyncio.create_task(self._result(command, None)), command.signal).connect()
        # Slurm gives each task its own values of these.
        env = {name: value for name, value in call.env.items() if not name.startswith(("SLURM", "HOSTNAME"))}
        tasks = replace(container, argv=call.argv, env=env, working_dir=call.working_dir, message_path="")
        step = (await self._launch(tasks, words))[1]
        self._tasks.spawn(_end_with(caller, step))
        return step

    async def _start_members(self) -> None:
        if self._member_socket or not self._parallel.pod_network:
            return
        if not self._node.network.namespace:
            raise StartError("slurm-job.hpk.io/network: pod needs the overlay network, which this pod does not have")
        from hpk.agent.runtime.mpi import share_server

        self._member_socket = f"hpk-member-{os.urandom(16).hex()}"
        self._server = share_server.MemberServer(self._member_socket, self._node.network)
        if os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
            listening, holding = os.pipe()
            self._held.callback(os.close, holding)
            pod = str(self._node.folder.root)
            here = os.environ["SLURMD_NODENAME"], os.environ.get("SLURM_NODEID", "0")
            task = steps.task(share_server.__name__, pod, self._member_socket, self._base, *here)
            parent = ["unshare", "-Ur", "--pid", "--fork", "--kill-child", "--mount-proc"]
            with open(listening, "rb"):
                streams = (listening, sys.stdout.fileno(), sys.stderr.fileno())
                self._members = await self._launcher.start([*steps.on_each_node(os.environ), *parent, *task], streams)

    async def _launch(self, container: Container, words: Sequence[str]) -> tuple[Path, Child]:
        by_srun = words[0] == "srun"
        record = self._node.folder.ranks / f"{os.urandom(6).hex()}.json"
        try:
            await self._start_members()
            ranks = await describe(
                container,
                self._node,
                record,
                namespace=self._plan.namespace,
                member_socket=self._member_socket,
                by_srun=by_srun,
            )
            in_memory = (path for path, is_memory in memory_mounts(self._plan.volumes, container).items() if is_memory)
            ranks = replace(ranks, memory_mounts=tuple(map(os.path.normpath, in_memory)), master=self._master())
            if not self._member_socket and self._reaches_overlay(ranks.launch):
                ranks = replace(ranks, overlay=self._plan.network, cluster_folder=str(self._node.folder.cluster.root))
            write_record(record, ranks)
        except OSError as error:
            raise NotReadyError("CreateContainerError", str(error)) from error
        stdio = Stdio(stdin=by_srun)
        command = await self._hand_over([*words, *steps.task(rank.__name__, str(record))], stdio)
        result = self._result(command, record)
        ended = asyncio.create_task(_then_publish(result, ranks.emissary) if ranks.emissary else result)
        # srun answers SIGTERM by killing its tasks, so signals travel on its standard input, which all tasks get.
        control, stdio.stdin = stdio.stdin, None
        child = Child(stdio, ended, _signaller(command, None if control is None else signal_writer(control, ended)))
        if ranks.emissary:
            self._tasks.spawn(_relay(ranks.emissary, child))
        if not self._member_socket:
            self._tasks.spawn(self._keep_hosts(record.with_suffix(".hosts"), child))
        return record, await child.connect()

    def _reaches_overlay(self, launch: Launch) -> bool:
        try:
            return host_network.gets_fast_path(self._plan.network, launch.apptainer)
        except OSError as error:
            self._node.warn(Cause("NetworkDegraded", f"the ranks reach neither ClusterIPs nor overlay pods: {error}"))
            return False

    async def _keep_hosts(self, path: Path, ranks: Child) -> None:
        written = ""
        while not (await asyncio.wait([ranks.ended], timeout=_HOSTS_SECONDS))[0]:
            with contextlib.suppress(OSError, NotReadyError):
                text = await host_network.hosts(self._node.network, self._node.folder, self._plan.namespace)
                if text != written:
                    await in_thread(rewrite, path, text)
                    written = text

    def _master(self) -> tuple[str, ...]:
        """Rank 0 is on this node. Other jobs share the node's ports, so each start draws one of its own."""
        if self._calls:  # The tasks are mpirun's daemons, whose numbers the ranks would inherit.
            return ()
        address = self._node.network.pod_ip if self._member_socket else self._node.network.host_ip
        return address, str(_MASTER_PORTS[int.from_bytes(os.urandom(4)) % len(_MASTER_PORTS)])

    async def _hand_over(self, argv: Sequence[str], stdio: Stdio) -> Command:
        try:
            command = await self._launcher.start(argv, stdio.theirs)
        except StartError:
            stdio.close()
            raise
        stdio.handed_over()
        return command

    async def _result(self, command: Command, record: Path | None) -> Exit:
        code = await command.ended
        if not record:
            return Exit(code)
        if code:
            sweep = [*steps.on_each_node(os.environ), "--immediate=5"]
            with contextlib.suppress(StartError):
                await self._launcher.output(sweep + steps.task(sweeper.__name__, self._base, record.stem))
        try:
            failure = os.readlink(record.with_suffix(".failure"))
        except OSError:
            return Exit(code)
        return Exit(KILLED, out_of_memory=True) if failure == rank.OUT_OF_MEMORY else Exit(int(failure))

    async def _beside(self, container: Container, ranks: Child) -> Process:
        """The ranks are out of the agent's reach, so a command gets a container of its own that is like theirs."""
        run = await self._node.runtime.start(replace(container, message_path=""), 0, None)

        async def remove_at_end() -> None:
            await _end_with(ranks, run)
            await run.remove()

        self._tasks.spawn(remove_at_end())
        return run


async def _then_publish(ranks: Awaitable[Exit], emissary: argo.Emissary) -> Exit:
    result = await ranks
    try:
        await in_thread(argo.publish, emissary, result.code)
    except OSError as error:
        print(f"hpk: cannot tell Argo that the ranks have ended: {error}", file=sys.stderr)
        return replace(result, code=result.code or 1)  # Its outputs are lost.
    return result


async def _relay(emissary: argo.Emissary, ranks: Child) -> None:
    while not (await asyncio.wait([ranks.ended], timeout=_RELAY_SECONDS))[0]:
        if number := await in_thread(argo.relay, emissary):
            ranks.signal(number)


async def _end_with(leader: Process, follower: Process) -> None:
    waits = [asyncio.ensure_future(process.wait()) for process in (leader, follower)]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    waits[0].cancel()
    follower.signal(signal.SIGKILL)
    await waits[1]


def _signaller(launcher: Command, signal_ranks: Callable[[int], None] | None) -> Callable[[int], None]:
    def send(number: int) -> None:
        if signal_ranks:
            signal_ranks(number)
        else:
            launcher.signal(signal.SIGTERM if number == signal.SIGKILL else number)
        if number == signal.SIGKILL:
            for turn, stronger in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
                asyncio.get_running_loop().call_later(turn * _KILL_SECONDS, launcher.signal, stronger)

    return send
