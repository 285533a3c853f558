"""`hpk image`."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from hpk.base.units import format_duration, format_size
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.image import images_in_use, open_store, pull_images, store_with_tools
from hpk.commands.progress import note, step
from hpk.images.catalog import StoredImage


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
    _say_added(entries)


def _say_added(entries: list[StoredImage]) -> None:
    for entry in entries:
        say(entry.name)
    if any(entry.name.endswith(":latest") for entry in entries):
        note("Kubernetes pulls a :latest image every time, unless the pod says imagePullPolicy: IfNotPresent.")


@command.command()
@click.argument("context", default=".", type=click.Path(exists=True, path_type=Path))
@click.option("--tag", "-t", "tags", metavar="NAME", multiple=True, required=True, help="The image's name.")
@click.option("--file", "-f", type=click.Path(path_type=Path), help="What to build, if not the usual file in CONTEXT.")
@click.option("--build-arg", "arguments", metavar="NAME=VALUE", multiple=True, help="The value of an ARG.")
@click.option("--target", default="", metavar="STAGE", help="The stage of a Dockerfile to stop at.")
@click.option("--pull", is_flag=True, help="Ask the registry for the base images, even if they are stored.")
@click.option("--no-cache", is_flag=True, help="Forget the steps of earlier builds on this node.")
@click.option("--as-job", is_flag=True, help="Build in a Slurm job, and show its output.")
@click.option("--job-flags", metavar="FLAGS", help="sbatch flags for that job, such as '--time=2:00:00 --mem=16G'.")
@click.option("--in-job", is_flag=True, hidden=True)
def build(as_job: bool, job_flags: str | None, **options: Any) -> None:
    """Build an image, without root or Docker.

    It is made from a Dockerfile, an Apptainer definition, an environment.yml or a requirements.txt: the first of
    these in the folder CONTEXT, which is the current one by default.
    """
    from hpk.commands.build import Build, build_image

    entries = build_image(Home.find(), Build(**options), job_flags or ("" if as_job else None))
    if not options["in_job"]:
        _say_added(entries)


@command.command()
@click.argument("name")
@click.argument("target", required=False)
def push(name: str, target: str | None) -> None:
    """Send a stored image to a registry, under its own name or as TARGET."""
    from hpk.commands.export import push_image

    say(push_image(Home.find(), name, target or name))


@command.command()
@click.argument("name")
@click.argument("file", required=False, type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--output", "-o", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), help="As FILE.")
def export(name: str, file: Path | None, output: Path | None) -> None:
    """Write a stored image to a file.

    A FILE that ends in .sif is for Apptainer. Any other, or - for standard output, is an archive for `docker load`,
    `podman load` or `hpk image import`.
    """
    from hpk.commands.export import export_image

    if not (file := file or output) and sys.stdout.isatty():
        raise click.UsageError("give a FILE, or redirect the output")
    export_image(Home.find(), name, None if str(file or "-") == "-" else file)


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
