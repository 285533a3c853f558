"""Commands that pass the flags which they do not know on to sbatch."""

from typing import Any

import click


class SbatchCommand(click.Command):
    """-h asks for help only as a word of its own, since click would also find it in -phimem."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings.update(ignore_unknown_options=True, help_option_names=["--help"])
        self.params.append(click.Argument(["flags"], nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH FLAGS]"))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, ["--help" if word == "-h" else word for word in args])
