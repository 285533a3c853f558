"""The `hpk` command. It imports only the module of the subcommand that is run."""

import difflib
import errno
import importlib
import sys
from typing import cast

import click

from hpk.base.errors import HpkError

COMMANDS = [
    *("up", "down", "delete", "backup", "restore", "env", "status", "usage", "logs", "doctor"),
    *("run", "interactive", "plan", "shell", "expose", "pool", "image", "join", "tools", "completion"),
]
# These modules hold several commands, each under its name. Any other is `command` in a module of its own name.
MODULES = {
    "cluster": ("up", "down", "delete", "logs", "join", "tools"),
    "backups": ("backup", "restore"),
    "access": ("env", "run", "shell"),
}
LIKELY = {"start": "up", "stop": "down", "help": "--help", "version": "--version", "ssh": "shell"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in MODULES.items():
            if cmd_name in names:
                return cast(click.Command, getattr(importlib.import_module(f"hpk.cli.{module}"), cmd_name))
        if cmd_name in COMMANDS:
            return cast(click.Command, importlib.import_module(f"hpk.cli.{cmd_name}").command)
        word = cmd_name.lower()
        nearest = [LIKELY[word]] if word in LIKELY else difflib.get_close_matches(word, COMMANDS, 1)
        if nearest and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {nearest[0]!r}?")
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="hpk", message="hpk %(version)s")
def hpk() -> None:
    """A private Kubernetes whose pods run as your own Slurm jobs."""


def main() -> None:
    try:
        hpk(prog_name="hpk")
    except (HpkError, OSError) as error:  # an OSError names its file and its cause
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk or quota is full: " if full else ""
        click.echo(f"{click.style('error:', fg='red')} {cause}{error}", err=True)
        sys.exit(1)
