"""Command lines for the steps of a parallel job."""

import os
import re
from collections.abc import Mapping, Sequence

from hpk.agent.runtime.mpi.outside import Outside
from hpk.base.python import python_command
from hpk.model.plan import Parallel

_PREFERRED = ("pmix", "pmi2")


def task(module: str, *arguments: str) -> list[str]:
    """The launcher has the prologue's libraries, and hpk's Python needs its own."""
    return ["env", f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}", *python_command(module), *arguments]


def on_each_node(env: Mapping[str, str]) -> list[str]:
    nodes = env.get("SLURM_JOB_NUM_NODES", "1")
    shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
    shape.append("--mem=0")  # with memory for each CPU, Slurm 22.05 refuses even an overlapping step beside the ranks
    if names := env.get("SLURM_JOB_NODELIST"):
        shape.append(f"--nodelist={names}")
    srun = ["env", "-u", "SLURM_HOSTFILE", "-u", "SLURM_DISTRIBUTION", "srun"]  # those two place the ranks
    return [*srun, "--job-name=hpk", "--export=ALL", "--overlap", "--mpi=none", "--quiet", "--wait=0", *shape]


def launcher_words(parallel: Parallel, mpi: str | None, env: Mapping[str, str]) -> list[str]:
    """The pod's own flags come last, so they win."""
    if parallel.launcher == "mpiexec":
        count = env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES", "1")
        return ["mpiexec", "-np", count, *parallel.flags]
    words = ["srun", f"--job-name={parallel.container}", "--export=ALL", "--kill-on-bad-exit=1", "--wait=0"]
    if cpus := env.get("SLURM_CPUS_PER_TASK"):  # which srun 22.05 does not inherit
        words.append(f"--cpus-per-task={cpus}")
    return [*words, *([f"--mpi={mpi}"] if mpi else []), *parallel.flags]


def offered(listing: str) -> list[str]:
    """Of what `srun --mpi=list` printed, the kinds that hpk would choose, best first."""
    words = set(re.findall(r"\w+", listing))
    return [kind for kind in _PREFERRED if kind in words]


async def default_mpi(flags: Sequence[str], outside: Outside) -> str:
    if any(flag == "--mpi" or flag.startswith("--mpi=") for flag in flags):
        return ""
    if chosen := os.environ.get("HPK_MPI"):
        return chosen
    for kind in offered((await outside.output(["srun", "--mpi=list"]))[1]):
        # Slurm lists its pmix plugin even where the library that it needs is missing.
        trial = [*on_each_node({}), f"--mpi={kind}", "true"]
        if kind != "pmix" or (await outside.output(trial))[0] == 0:
            return kind
    return ""
