"""Starts the main container's ranks as a job step, and leaves the pod's other containers to the usual runtime."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hpk.agent.runtime.base import NotReadyError, Process, RunningContainer, StartError
from hpk.agent.runtime.children import Exit
from hpk.agent.runtime.memory import KILLED, Watchdog
from hpk.agent.runtime.mpi import rank, steps, sweeper
from hpk.agent.runtime.mpi.calls import MOUNT_PATH, Call, Calls
from hpk.agent.runtime.mpi.describe import FirstNode, describe
from hpk.agent.runtime.mpi.outside import Command, Outside
from hpk.agent.runtime.process import Child, Stdio, signal_writer
from hpk.agent.runtime.running import Parts, Run, signal_for_init
from hpk.base.machine import DEFAULT_PATH
from hpk.base.tasks import TaskSet
from hpk.model.plan import Container, Mount, Parallel, Plan, Volume
from hpk.state.files import write_record

_KILL_SECONDS = 5
_CALLS, _SHM = "hpk.srun", "hpk.shm"  # no volume of a pod's can have these names
# A container's root is the user, and Open MPI would look for ssh, which cannot enter a container.
_OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_plm": "slurm"}


class ParallelRuntime:
    def __init__(self, parallel: Parallel, node: FirstNode) -> None:
        self._parallel, self._node = parallel, node
        self.eviction = node.runtime.eviction
        self._outside = Outside(node.scratch)
        self._base = str(node.scratch.parent)
        self._mpi: str | None = None
        self._share = ""
        self._held = contextlib.ExitStack()
        self._tasks = TaskSet()
        self._calls = Calls(node.scratch / "srun", self._answer) if parallel.launcher == "once" else None
        self._caller: tuple[Container, RunningContainer] | None = None

    async def prepare(self, plan: Plan) -> None:
        paths = {_CALLS: str(self._calls.folder), _SHM: "/dev/shm"} if self._calls else {}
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
            self._mpi = await steps.default_mpi(self._parallel.flags, self._outside)
        record, child = await self._launch(container, steps.launcher_words(self._parallel, self._mpi, os.environ))

        async def execute(argv: Sequence[str], *, stdin: bool, tty: bool) -> Process:
            if number := signal_for_init(argv):
                child.signal(number)
                return await Child.succeeded()
            return await self._beside(replace(container, argv=tuple(argv), stdin=stdin, tty=tty), child)

        async def remove() -> None:
            for path in record.parent.glob(f"{record.stem}.*"):
                path.unlink(missing_ok=True)

        unlimited = replace(container, memory_limit=None)  # each rank watches its own memory, on its own node
        return Run(unlimited, Parts(child, tuple, execute, remove, record.with_suffix(".message")), Watchdog())

    async def close(self) -> None:
        self._held.close()
        await self._node.runtime.close()

    async def _start_once(self, container: Container, attempt: int) -> RunningContainer:
        env = _OPEN_MPI | rank.job_variables(os.environ) | container.env
        env["PATH"] = f"{MOUNT_PATH}/bin:{env.get('PATH', DEFAULT_PATH)}"
        told = replace(
            container, env=env, mounts=(*container.mounts, Mount(_CALLS, MOUNT_PATH), Mount(_SHM, "/dev/shm"))
        )
        run = await self._node.runtime.start(told, attempt, None)
        self._caller = container, run
        return run

    async def _answer(self, call: Call) -> Process:
        if not self._caller or "SLURM_JOB_ID" not in os.environ:
            raise StartError("this pod is not in a Slurm job")
        container, caller = self._caller
        words = ["srun", "--export=ALL", "--overlap", *call.flags]
        if not call.argv:
            stdio = Stdio(stdin=False)
            command = await self._hand_over(words, stdio)
            step = Child(stdio, asyncio.create_task(self._result(command, None)), command.signal)
            await step.connect()
            return step
        # Slurm gives each task its own values of these.
        env = {name: value for name, value in call.env.items() if not name.startswith(("SLURM", "HOSTNAME"))}
        tasks = replace(container, argv=call.argv, env=env, working_dir=call.working_dir, message_path="")
        step = (await self._launch(tasks, words))[1]
        self._tasks.spawn(_end_with(caller, step))
        return step

    async def _open_shares(self) -> None:
        if self._share or not self._parallel.pod_network:
            return
        if not self._node.network.namespace:
            raise StartError("slurm-job.hpk.io/network: pod needs the overlay network, which this pod does not have")
        from hpk.agent.runtime.mpi import share_server

        self._share = f"hpk-share-{os.urandom(16).hex()}"
        self._server = share_server.ShareServer(self._share, self._node.network)
        if os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
            listening, holding = os.pipe()
            self._held.callback(os.close, holding)
            here = os.environ["SLURMD_NODENAME"], os.environ.get("SLURM_NODEID", "0")
            task = steps.task(share_server.__name__, str(self._node.folder.root), self._share, self._base, *here)
            parent = ["unshare", "-Ur", "--pid", "--fork", "--kill-child", "--mount-proc"]
            with open(listening, "rb"):
                streams = (listening, sys.stdout.fileno(), sys.stderr.fileno())
                self._shares = await self._outside.start([*steps.on_each_node(os.environ), *parent, *task], streams)

    async def _launch(self, container: Container, words: Sequence[str]) -> tuple[Path, Child]:
        by_srun = words[0] == "srun"
        record = self._node.folder.shared / "ranks" / f"{os.urandom(6).hex()}.json"
        try:
            await self._open_shares()
            write_record(record, await describe(container, self._node, record, share=self._share, by_srun=by_srun))
        except OSError as error:
            raise NotReadyError("CreateContainerError", str(error)) from error
        stdio = Stdio(stdin=by_srun)
        command = await self._hand_over([*words, *steps.task(rank.__name__, str(record))], stdio)
        ended = asyncio.create_task(self._result(command, record))
        # srun answers SIGTERM by killing its tasks, but it copies its standard input to them all.
        control, stdio.stdin = stdio.stdin, None
        child = Child(stdio, ended, _signaller(command, None if control is None else signal_writer(control, ended)))
        await child.connect()
        return record, child

    async def _hand_over(self, argv: Sequence[str], stdio: Stdio) -> Command:
        try:
            command = await self._outside.start(argv, stdio.theirs)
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
                await self._outside.output(sweep + steps.task(sweeper.__name__, self._base, record.stem))
        try:
            failure = os.readlink(record.with_suffix(".failure"))
        except OSError:
            return Exit(code)
        return Exit(KILLED, out_of_memory=True) if failure == rank.OUT_OF_MEMORY else Exit(int(failure))

    async def _beside(self, container: Container, ranks: Child) -> Process:
        """The ranks are out of the agent's reach, so a command gets a container of its own that is like theirs."""
        run = await self._node.runtime.start(replace(container, message_path=""), 0, None)

        async def see_out() -> None:
            await _end_with(ranks, run)
            await run.remove()

        self._tasks.spawn(see_out())
        return run


async def _end_with(leader: Process, follower: Process) -> None:
    waits = [asyncio.ensure_future(process.wait()) for process in (leader, follower)]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    waits[0].cancel()
    follower.signal(signal.SIGKILL)
    await waits[1]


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
