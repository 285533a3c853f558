"""The commands that put a cluster to use. Each imports its logic when it runs, so that all start fast."""

import shlex
import sys

import click

from hpk.cli.options import namespace_option, set_option
from hpk.cli.ui import say
from hpk.commands.env import choose_namespace, variables
from hpk.commands.home import Home
from hpk.controlplane.folder import read_info
from hpk.tools.paths import Tools

SHELLS = ("sh", "bash", "zsh", "ksh", "csh", "tcsh", "fish")


@click.command()
@click.option("--shell", type=click.Choice(SHELLS, case_sensitive=False), default="sh", help="Whose syntax to use.")
def env(shell: str) -> None:
    """Print the variables that kubectl and helm need.

    Use it as: eval "$(hpk env)"
    """
    home = Home.find()
    info = read_info(home.cluster)
    tools = Tools(info.tools if info and info.settings.tools.programs else home.tools)
    for name, value in variables(home.cluster, tools).items():
        say(_assignment(shell, name, value))


def _assignment(shell: str, name: str, value: str) -> str:
    if shell == "fish":  # its single quotes have escapes
        return "set -gx {} '{}';".format(name, value.replace("\\", "\\\\").replace("'", "\\'"))
    if shell in ("csh", "tcsh"):  # its single quotes do not stop history substitution
        return "setenv {} {};".format(name, shlex.quote(value).replace("!", "\\!"))
    return f"export {name}={shlex.quote(value)}"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-f", "--filename", "manifests", multiple=True, metavar="MANIFEST", help="A file or folder; - is stdin.")
@set_option
@click.argument("program", nargs=-1, metavar="[-- COMMAND]")
def run(manifests: tuple[str, ...], assignments: tuple[str, ...], program: tuple[str, ...]) -> None:
    """Run manifests or a command in a temporary cluster.

    Use it inside sbatch, salloc or srun. It applies the manifests. With a command, it runs that with KUBECONFIG and
    kubectl set. Without one, it waits for the manifests' pods and Jobs, and prints their logs. It returns their exit
    status, and removes the cluster.
    Values given with --set are not remembered.
    """
    from hpk.commands.run import run_temporary

    if not manifests and not program:
        raise click.UsageError("Give a manifest with -f, or a command after --.")
    sys.exit(run_temporary(manifests, assignments, program))


@click.command(context_settings={"allow_interspersed_args": False})
@namespace_option
@click.option("--name", help="A name in cluster DNS by which pods reach it.")
@click.argument("argv", nargs=-1, metavar="[-- COMMAND [ARGUMENT]...]")
def shell(namespace: str | None, name: str | None, argv: tuple[str, ...]) -> None:
    """Run your shell, or a command, inside the pod network.

    It runs on this host, as you and with your files. It reaches pods and Services by address and by name, and kubectl
    is on its PATH. In a Slurm job, pods reach it as NODE.job-ID.
    """
    from hpk.commands.shell import run_shell

    home = Home.find()
    sys.exit(run_shell(home, choose_namespace(home.cluster, namespace), argv, name))
