"""The command lines that start steps in an allocation, and what their output means."""

import re
import shlex
from collections.abc import Mapping, Sequence

from hpk.base.python import PACKAGE
from hpk.config.settings import SlurmSettings
from hpk.model.flags import flag_words
from hpk.slurm.client import OWN_LIMITS
from hpk.slurm.commands import Result
from hpk.slurm.verdicts import verdict
from hpk.state.layout import PodFolder

CENSUS = (PACKAGE / "templates/census.sh").read_text()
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


def everywhere(forms: SlurmSettings) -> list[str]:
    """The caller adds the job's number of nodes, as --nodes and --ntasks."""
    return [*overlapping("hpk-census", forms=forms), "--ntasks-per-node=1"]


def read_census(result: Result, nodes: int) -> set[str] | None:
    """The ids of the job's steps that are alive. None unless every node has searched its processes."""
    lines = re.findall(r"^census (.*\.searched.*)$", result.out, re.MULTILINE)
    return {step for line in lines for step in line.split()} if result.ok and len(lines) == nodes else None


def relayed(argv: Sequence[str], variables: Mapping[str, str], folder: PodFolder) -> str:
    """The shell code with which a pool's script starts a step, and leaves srun's status unless the step was a twin."""
    command = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *argv])
    output, draft, launched = (
        shlex.quote(str(path)) for path in (folder.output, f"{folder.launched}~", folder.launched)
    )
    return (
        f"{command} >>{output} 2>&1 </dev/null; status=$?\n"
        f"((status == 75)) || {{ echo $status >{draft} && mv -f -- {draft} {launched}; }}\n"
    )


def slurms_refusal(output: str) -> str:
    """Why Slurm made no step, if that is what a failed srun says."""
    return next(reversed(_NOT_CREATED.findall(output)), "")


def sites_refusal(output: str) -> str:
    """The last words of a failed srun that shows no sign of a task, as when a site's wrapper or filter refuses it."""
    if _OF_A_TASK.search(output) or verdict("", "", output):
        return ""
    return "; ".join([line.strip() for line in output.splitlines() if re.search(r"\w", line)][-3:])[-300:]
