"""`hpk delete`."""

import click

from hpk.base.errors import HpkError
from hpk.cli.ui import say, step
from hpk.commands.home import Home
from hpk.controlplane.folder import check_format
from hpk.controlplane.stop import shut_down
from hpk.state.volumes import Volumes, remove_cluster


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def command(yes: bool) -> None:
    """Stop the cluster, and remove its objects and volumes.

    Settings, tools and images stay.
    """
    folder = Home.find().cluster
    check_format(folder)
    if not folder.root.exists():
        say("There is no cluster.")
        return
    question = f"Remove {folder.root}, with all objects and the files of {len(Volumes(folder).paths())} volume(s)?"
    if not yes and not _agreed(question):
        raise HpkError("nothing was removed; answer y, or pass --yes")
    with step("Ending jobs and stopping the cluster"):
        shut_down(folder, "drain")
    with step("Removing objects and volumes"):
        remove_cluster(folder)


def _agreed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        return False
