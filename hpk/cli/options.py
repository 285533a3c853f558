"""Options that several commands share."""

from typing import Any

import click

set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting: a dotted key and a YAML value."
)
namespace_option = click.option("-n", "--namespace", help="The namespace. By default, the one that kubectl uses.")


class SbatchCommand(click.Command):
    """Passes the flags that it does not know on to sbatch. -h counts only as a whole word, since -phimem holds it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings.update(ignore_unknown_options=True, help_option_names=["--help"])
        self.params.append(click.Argument(["flags"], nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH FLAGS]"))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, ["--help" if word == "-h" else word for word in args])
