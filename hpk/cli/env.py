"""`hpk env`."""

import ipaddress
import os
import shlex

import click

from hpk.cli.ui import say
from hpk.commands.home import Home
from hpk.controlplane.folder import read_info
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools

SHELLS = ("sh", "bash", "zsh", "ksh", "csh", "tcsh", "fish")


@click.command()
@click.option("--shell", type=click.Choice(SHELLS, case_sensitive=False), default="sh", help="Whose syntax to use.")
def command(shell: str) -> None:
    """Print the variables that kubectl and helm need.

    Use it as: eval "$(hpk env)"
    """
    home = Home.find()
    for name, value in variables(home.cluster, Tools(home.tools)).items():
        say(_assignment(shell, name, value))


def _assignment(shell: str, name: str, value: str) -> str:
    if shell == "fish":  # its single quotes have escapes
        return "set -gx {} '{}';".format(name, value.replace("\\", "\\\\").replace("'", "\\'"))
    if shell in ("csh", "tcsh"):  # its single quotes do not stop history substitution
        return "setenv {} {};".format(name, shlex.quote(value).replace("!", "\\!"))
    return f"export {name}={shlex.quote(value)}"


def variables(folder: ClusterFolder, tools: Tools) -> dict[str, str]:
    path = [str(tools.user_bin), *os.environ.get("PATH", os.defpath).split(":")]
    direct = [entry.strip() for name in ("NO_PROXY", "no_proxy") for entry in os.environ.get(name, "").split(",")]
    direct += ["localhost", "127.0.0.1"]
    if info := read_info(folder):
        direct += [info.host, info.address]
        if ipaddress.ip_address(info.address).is_private:  # the control plane may move to a neighbour
            direct.append(str(ipaddress.ip_network(f"{info.address}/16", strict=False)))
    no_proxy = "*" if "*" in direct else ",".join(dict.fromkeys(filter(None, direct)))
    return {
        "KUBECONFIG": str(folder.kubeconfig),
        "PATH": ":".join(dict.fromkeys(path)),
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }
