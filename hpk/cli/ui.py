"""What commands print. Results go to stdout; progress and warnings go to stderr."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

import click


def say(text: str = "") -> None:
    click.echo(text)


def note(text: str) -> None:
    click.echo(text, err=True)


def warn(text: str) -> None:
    note(f"{click.style('warning:', fg='yellow')} {text}")


def mark(good: bool) -> str:
    if "utf" in (sys.stderr.encoding or "").lower():
        return click.style("✓", fg="green") if good else click.style("✗", fg="red")
    return "+" if good else "x"


@contextlib.contextmanager
def step(text: str) -> Iterator[None]:
    """One line for a piece of work, with a tick once it is done. A terminal also shows it while it runs."""
    live, start, good = sys.stderr.isatty(), time.monotonic(), False
    if live:
        click.echo(f" - {text} ...\r", nl=False, err=True)
    try:
        yield
        good = True
    finally:
        took = time.monotonic() - start
        note(("\x1b[K" if live else "") + f" {mark(good)} {text}" + (f" ({took:.1f} s)" if took >= 1 else ""))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
