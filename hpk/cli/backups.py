"""The commands that save and bring back a cluster's objects."""

from pathlib import Path

import click

from hpk.base.units import format_size
from hpk.cli.ui import agreed, say
from hpk.commands.home import Home

_file = click.argument("file", required=False, type=click.Path(path_type=Path))


@click.command()
@_file
def backup(file: Path | None) -> None:
    """Save the cluster's objects, whether it runs or not.

    Without FILE, the backup joins those that hpk makes by itself. It holds all Secrets, and no volume's files.
    """
    from hpk.commands.backup import make_backup

    path = make_backup(Home.find().cluster, file and file.expanduser().resolve())
    say(f"Saved the cluster's objects in {path} ({format_size(path.stat().st_size)}).")


@click.command()
@_file
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--empty", is_flag=True, help="Go on without any objects, for when there is no backup.")
def restore(file: Path | None, yes: bool, empty: bool) -> None:
    """Bring back the newest backup or FILE, and start the cluster.

    Jobs that still run are adopted, and those that the backup does not know are listed and left alone. etcd's present
    files are kept aside.
    """
    from hpk.commands.backup import restore as restore_backup

    def confirm(question: str) -> bool:
        return yes or agreed(question)

    if file and empty:
        raise click.UsageError("FILE and --empty exclude each other.")
    restore_backup(Home.find(), file and file.expanduser().absolute(), confirm, say, empty=empty)
