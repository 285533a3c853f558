"""`hpk down`."""

import click

from hpk.cli.ui import say, step
from hpk.commands.home import Home
from hpk.controlplane.folder import check_format
from hpk.controlplane.stop import shut_down


@click.command()
@click.option("--keep-running", is_flag=True, help="Leave the jobs running, for the next `hpk up` to adopt.")
def command(keep_running: bool) -> None:
    """End the cluster's jobs and processes. Its objects and volumes stay."""
    folder = Home.find().cluster
    check_format(folder)
    if not folder.root.exists():
        say("There is no cluster.")
        return
    with step("Stopping the cluster" if keep_running else "Ending jobs and stopping the cluster"):
        shut_down(folder, "keep" if keep_running else "drain")
    if keep_running:
        say("Jobs go on running. `hpk up` adopts them, and `hpk down` ends them.")
    else:
        say("Objects and volumes are kept for the next `hpk up`.")
