"""Builds the command lines of a parallel job's steps, and has the launcher run them."""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpk.agent.runtime.interface import StartError
from hpk.agent.runtime.mpi import launcher
from hpk.base.libc import memfd_create
from hpk.base.python import python_command
from hpk.model.plan import Parallel
from hpk.model.variables import job_variables

_START_SECONDS = 120
_OUTPUT_SECONDS = 60
_LOST = 255
_PREFERRED = ("pmix", "pmi2")


class Command:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.ended = asyncio.create_task(self._wait())

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(b"%d" % number)

    async def _wait(self) -> int:
        with self._connection, contextlib.suppress(OSError):
            return int(await asyncio.get_running_loop().sock_recv(self._connection, 16) or _LOST)
        return _LOST


class LauncherClient:
    def __init__(self, scratch: Path) -> None:
        self._address = launcher.address(scratch)

    async def start(self, argv: Sequence[str], streams: Sequence[int]) -> Command:
        """Raises StartError."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_START_SECONDS):
                while connection.connect_ex(self._address):  # The launcher may still be starting.
                    await asyncio.sleep(0.02)
                socket.send_fds(connection, [json.dumps([argv, job_variables().library_path]).encode()], streams)
                answer = json.loads(await asyncio.get_running_loop().sock_recv(connection, launcher.MAX_REQUEST))
        except (OSError, ValueError) as error:
            answer = {"error": f"the batch script's launcher does not answer ({error!r})"}
        if answer:
            connection.close()
            raise StartError(f"cannot run {argv[0]}: {answer['error']}")
        return Command(connection)

    async def output(self, argv: Sequence[str]) -> tuple[int, str]:
        """Return the exit code, and all that the command printed."""
        with open(os.devnull, "rb") as null, open(memfd_create("output"), "r+b") as printed:
            command = await self.start(argv, (null.fileno(), printed.fileno(), printed.fileno()))
            try:
                code = await asyncio.wait_for(command.ended, _OUTPUT_SECONDS)  # Hanging up ends the command.
            except TimeoutError:
                code = _LOST
            printed.seek(0)
            return code, printed.read().decode(errors="replace")


def task(module: str, *arguments: str) -> list[str]:
    """Run a module of hpk with the agent's library path, since the launcher passes on the prologue's."""
    return ["env", f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}", *python_command(module), *arguments]


def on_each_node(env: Mapping[str, str]) -> list[str]:
    nodes = env.get("SLURM_JOB_NUM_NODES", "1")
    shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
    shape.append("--mem=0")  # With memory for each CPU, Slurm 22.05 refuses even an overlapping step beside the ranks.
    if names := env.get("SLURM_JOB_NODELIST"):
        shape.append(f"--nodelist={names}")
    srun = ["env", "-u", "SLURM_HOSTFILE", "-u", "SLURM_DISTRIBUTION", "srun"]  # Both are meant for the ranks.
    return [*srun, "--job-name=hpk", "--export=ALL", "--overlap", "--mpi=none", "--quiet", "--wait=0", *shape]


def launcher_words(parallel: Parallel, mpi: str | None, env: Mapping[str, str]) -> list[str]:
    """The pod's own flags come last, so they win."""
    if parallel.launcher == "mpiexec":
        count = env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES", "1")
        return ["mpiexec", "-np", count, *parallel.flags]
    words = ["srun", f"--job-name={parallel.container}", "--export=ALL", "--kill-on-bad-exit=1", "--wait=0"]
    if cpus := env.get("SLURM_CPUS_PER_TASK"):  # srun 22.05 does not inherit this from the job.
        words.append(f"--cpus-per-task={cpus}")
    return [*words, *([f"--mpi={mpi}"] if mpi else []), *parallel.flags]


def offered(listing: str) -> list[str]:
    """Of what `srun --mpi=list` printed, the kinds that hpk would choose, best first."""
    words = set(re.findall(r"\w+", listing))
    return [kind for kind in _PREFERRED if kind in words]


async def default_mpi(flags: Sequence[str], client: LauncherClient) -> tuple[str, str]:
    """Return the value for --mpi, and a warning if hpk would have chosen PMIx and could not."""
    if any(flag == "--mpi" or flag.startswith("--mpi=") for flag in flags):
        return "", ""
    if chosen := job_variables().mpi:
        return chosen, ""
    kinds, why = offered((await client.output(["srun", "--mpi=list"]))[1]), "srun does not offer it"
    if "pmix" in kinds:
        # Slurm lists its pmix plugin even where the library that it needs is missing.
        code, printed = await client.output([*on_each_node({}), "--mpi=pmix", "true"])
        if code == 0:
            return "pmix", ""
        why = f"a trial step failed: {' '.join(printed.split())[:300]}"
    kind = "pmi2" if "pmi2" in kinds else ""
    effect = "With Open MPI, each rank may run alone as rank 0. Set slurm.mpi to choose"
    return (
        kind,
        f"The ranks start with {'PMI2' if kind else 'the default of the site'} and not PMIx, since {why}. {effect}.",
    )
