"""The command lines that start steps in an allocation, and what their output means."""

import re

from hpk.base.python import PACKAGE
from hpk.config.settings import SlurmSettings
from hpk.model.flags import flag_words
from hpk.slurm.client import OWN_LIMITS
from hpk.slurm.commands import Result
from hpk.slurm.verdicts import verdict

CENSUS = (PACKAGE / "templates/census.sh").read_text()
_SIZES = "--mem=", "--gres="
_NOT_CREATED = re.compile(r"srun: error: (Unable to (?:create step|confirm allocation).*|Slurm job \d+ has expired)")
_OF_A_TASK = re.compile(r"srun: error: \S+: task \d|srun: Job step aborted|slurmstepd|^hpk: ", re.MULTILINE)


def overlapping(name: str, gpus: int = 0, forms: SlurmSettings | None = None) -> list[str]:
    """Slurm counts whole CPUs only, so steps overlap on all of them, and hpk keeps the count.

    A site that refuses --mem or --gres for jobs may do so for steps. Without them a step has all that the job has.
    """
    memory = ["--mem=0"] if not forms or forms.memory_form == "mem" else []
    gres = [f"--gres=gpu:{gpus}" if gpus else "--gres=none"] if not forms or forms.gpu_form != "none" else []
    return [
        *(f"--job-name={name}", "--overlap", *memory, *gres),
        *("--cpu-bind=none", "--mpi=none", "--input=none", "--chdir=/", "--quiet", *flag_words(OWN_LIMITS)),
    ]


def on_node(node: str) -> list[str]:
    return [f"--nodelist={node}", "--nodes=1", "--ntasks=1"]


def for_runner() -> list[str]:
    """A runner's step has all that its job has on the node, since forked pods run in it. The caller names the node."""
    return ["--nodes=1", "--ntasks=1", *(word for word in overlapping("hpk-runner") if not word.startswith(_SIZES))]


def everywhere(forms: SlurmSettings) -> list[str]:
    """The caller adds the job's number of nodes, as --nodes and --ntasks."""
    return [*overlapping("hpk-census", forms=forms), "--ntasks-per-node=1"]


def read_census(result: Result, nodes: int) -> set[str] | None:
    """The ids of the job's steps that are alive. None unless every node has searched its processes."""
    lines = re.findall(r"^census (.*\.searched.*)$", result.out, re.MULTILINE)
    return {step for line in lines for step in line.split()} if result.ok and len(lines) == nodes else None


def slurms_refusal(output: str) -> str:
    """Why Slurm made no step, if that is what a failed srun says."""
    return next(reversed(_NOT_CREATED.findall(output)), "")


def sites_refusal(output: str) -> str:
    """The last words of a failed srun that shows no sign of a task, as when a site's wrapper or filter refuses it."""
    if _OF_A_TASK.search(output) or verdict("", "", output):
        return ""
    return "; ".join([line.strip() for line in output.splitlines() if re.search(r"\w", line)][-3:])[-300:]
