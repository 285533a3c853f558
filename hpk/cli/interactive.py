"""`hpk interactive`."""

import sys

import click

from hpk.cli.options import namespace_option
from hpk.commands.env import choose_namespace
from hpk.commands.home import Home


@click.command("interactive", context_settings={"allow_interspersed_args": False})
@namespace_option
@click.option("--cpus", default="", metavar="N", help="CPUs, such as 4.")
@click.option("--memory", default="", metavar="SIZE", help="Memory, such as 8Gi.")
@click.option("--gpus", type=click.IntRange(0), default=0, metavar="N", help="GPUs.")
@click.option("--time", default="", metavar="TIME", help="The job's time limit, such as 30 (minutes) or 2:00:00.")
@click.option("--flags", default="", metavar="FLAGS", help="Further sbatch flags, such as --flags='-p debug'.")
@click.option("-e", "--env", multiple=True, metavar="NAME=VALUE", help="Set a variable.")
@click.option(
    "-v",
    "--volume",
    "volumes",
    multiple=True,
    metavar="SOURCE[:PATH]",
    help="Mount a folder, such as ./data, or a PersistentVolumeClaim, by its name.",
)
@click.argument("image")
@click.argument("argv", nargs=-1, metavar="[-- COMMAND [ARGUMENT]...]")
def command(
    *,
    namespace: str | None,
    cpus: str,
    memory: str,
    gpus: int,
    time: str,
    flags: str,
    env: tuple[str, ...],
    volumes: tuple[str, ...],
    image: str,
    argv: tuple[str, ...],
) -> None:
    """Run a pod on your terminal, once its turn in the queue comes.

    It waits for as long as that takes, and shows why. Without COMMAND, it runs the image's own. It returns the
    command's exit status, and deletes the pod, also if you give up with Ctrl-C. Options go before IMAGE.
    """
    from hpk.commands.interactive import PodOptions, manifest, run_interactive

    if argv and argv[0] != "--" and argv[0].startswith("-"):
        raise click.UsageError(f"Options such as {argv[0]} go before the image.")
    home = Home.find()
    options = PodOptions(
        image, argv[1:] if argv[:1] == ("--",) else argv, cpus, memory, gpus, time, flags, env, volumes
    )
    pod = manifest(options, terminal=sys.stdin.isatty() and sys.stdout.isatty())
    sys.exit(run_interactive(home.cluster, home.running(), choose_namespace(home.cluster, namespace), pod))
