"""`hpk image`."""

import asyncio
import json
import time
from pathlib import Path

import click

from hpk.base.units import format_duration, format_size
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.image import images_in_use, open_store, pull_images, store_with_tools
from hpk.commands.progress import note, step


@click.group()
def command() -> None:
    """Manage the images that pods run. The cluster need not be up."""


@command.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def pull(names: tuple[str, ...]) -> None:
    """Fetch images from their registries or mirrors.

    Logins come from the files and credential helpers of Docker, Podman, Apptainer and Singularity.
    """
    asyncio.run(pull_images(store_with_tools(Home.find()), names, say))


@command.command("import")
@click.argument("file", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.argument("name", required=False)
@click.option("--name", "-n", "named", metavar="NAME", help="The same as the second argument.")
def import_(file: Path, name: str | None, named: str | None) -> None:
    """Add the images in a file.

    FILE is an OCI or Docker archive (compressed or not), an OCI folder, a SIF file, or - for standard input. Images
    keep the names that the archive gives them, unless you give a NAME. tool_1.0.sif is named tool:1.0.
    """
    store = store_with_tools(Home.find())
    with step(f"Import {file}"):
        entries = asyncio.run(store.import_file(Path("/dev/stdin") if str(file) == "-" else file, name or named))
    for entry in entries:
        say(entry.name)
    if any(entry.name.endswith(":latest") for entry in entries):
        note("Kubernetes pulls a :latest image every time, unless the pod says imagePullPolicy: IfNotPresent.")


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each image's file.")
def list_(as_json: bool) -> None:
    """Show the stored images."""
    catalog = open_store(Home.find()).catalog
    entries = catalog.entries()
    if as_json:
        facts = [
            {"name": e.name, "id": e.image.id, "path": e.image.path, "size": e.size, "imported": e.imported}
            for e in entries
        ]
        say(json.dumps(facts, indent=2))
        return
    rows = (
        (
            entry.name,
            entry.image.id.rpartition(":")[2][:12],
            format_size(entry.size),
            "imported" if entry.imported else "pulled",
            f"{format_duration(max(time.time() - catalog.last_used(entry.image.path), 0))} ago",
        )
        for entry in entries
    )
    table(("NAME", "DIGEST", "SIZE", "SOURCE", "LAST USED"), rows)


@command.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(names: tuple[str, ...]) -> None:
    """Remove images. The cluster's pods keep the ones that they have."""
    home = Home.find()
    store, in_use = open_store(home), images_in_use(home)
    for name in names:
        entry = store.remove(name, in_use)
        say(f"Removed {entry.name}" + ("; its file stays while pods use it" if entry.image.path in in_use else ""))
