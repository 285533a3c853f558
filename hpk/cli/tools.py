"""hpk tools"""

import click

from hpk.cli.ui import note, say, step
from hpk.commands.home import Home
from hpk.tools.install import install as install_tools


@click.group("tools")
def command() -> None:
    """Manage the programs that hpk runs."""


@command.command()
def install() -> None:
    """Download Kubernetes, Apptainer and the other pinned programs from conda-forge, and check their hashes.

    They go into $HPK_TOOLS, by default $HPK_HOME/tools, which compute nodes must see. $HPK_CHANNEL names a mirror
    of conda-forge, by URL or as a folder. An interrupted install continues where it stopped.
    """
    with step("Install programs"):
        tools = install_tools(Home.find().tools, lambda text: note(f"   {text}"))
    say(f"The programs are in {tools.prefix}")
