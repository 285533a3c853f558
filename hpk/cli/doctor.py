"""`hpk doctor`."""

import sys

import click

from hpk.base.units import parse_duration
from hpk.cli.options import SbatchCommand, set_option
from hpk.cli.ui import say
from hpk.commands.doctor.checks import examine
from hpk.commands.home import Home
from hpk.commands.progress import mark
from hpk.model.flags import read_words


@click.command(cls=SbatchCommand)
@set_option
@click.option("--timeout", type=parse_duration, default="5m", metavar="TIME", help="How long to wait for the job: 5m.")
def command(assignments: tuple[str, ...], timeout: int, flags: tuple[str, ...]) -> None:
    """Try what the site allows, and say what to do about each gap.

    It looks here and in a short job. The next `hpk up` uses what it finds, and values given with --set are
    remembered. The exit status is 1 if pods cannot run.
    """
    home, job_flags = Home.find(), read_words(flags)
    levels = []
    for finding in examine(home, home.remember(assignments), job_flags, timeout):
        sign = click.style("!", fg="yellow") if finding.level == "limit" else mark(finding.level == "ok")
        say(f" {sign} {finding.topic + ':':<20}{finding.text}")
        if finding.advice:
            say(f"{'':<23}{finding.advice}")
        levels.append(finding.level)
    if "fault" in levels:
        say(f"Pods cannot run as Slurm jobs until each line marked {mark(False)} is mended.")
        sys.exit(1)
    say("Pods can run here" + (", with the limits marked !." if "limit" in levels else ".") + " Next: hpk up")
