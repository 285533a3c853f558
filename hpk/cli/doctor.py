"""`hpk doctor`."""

import json
import signal
import sys
from collections.abc import Sequence

import click

from hpk.base.units import parse_duration
from hpk.cli.options import SbatchCommand, set_option
from hpk.cli.ui import say
from hpk.commands.doctor.checks import Doctor
from hpk.commands.doctor.finding import Finding
from hpk.commands.home import Home
from hpk.commands.progress import mark
from hpk.model.flags import read_words


@click.command(cls=SbatchCommand)
@set_option
@click.option("--fix", is_flag=True, help="Find the settings that the site needs, and write them.")
@click.option("--json", "as_json", is_flag=True, help="Print a report for the site's support, without secrets.")
@click.option("--timeout", type=parse_duration, default="5m", metavar="TIME", help="How long to wait for a job: 5m.")
def command(assignments: tuple[str, ...], fix: bool, as_json: bool, timeout: int, flags: tuple[str, ...]) -> None:
    """Try what the site allows, and say what to do about each gap.

    It looks here and in a short job, and then runs a pod. The next `hpk up` uses what it finds. Values given with
    --set are remembered, and with --fix so are sbatch flags. The exit status is 1 if pods cannot run.
    """
    home, job_flags = Home.find(), read_words(flags)
    for number in (signal.SIGTERM, signal.SIGHUP):  # As after Ctrl-C, its jobs and its temporary cluster must end.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & would have it ignored.
    doctor = Doctor(home, home.remember(assignments), job_flags, timeout, _ask if fix else None)
    levels = set()
    for finding in doctor.examine():
        levels.add(finding.level)
        if not as_json:
            _show(finding)
    if as_json:
        say(json.dumps(doctor.report(), indent=2))
    elif "fault" in levels:
        say(f"Pods cannot run as Slurm jobs until each line marked {mark(False)} is mended.")
    else:
        say("Pods can run here" + (", with the limits marked !." if "limit" in levels else ".") + " Next: hpk up")
    sys.exit(1 if "fault" in levels else 0)


def _show(finding: Finding) -> None:
    sign = click.style("!", fg="yellow") if finding.level == "limit" else mark(finding.level == "ok")
    say(f" {sign} {finding.topic + ':':<20}{finding.text}")
    for line in filter(None, (finding.output, finding.advice)):
        say(f"{'':<23}{line}")


def _ask(setting: str, known: Sequence[str]) -> str:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return ""
    question = f"The site needs {setting}. Which one" + (f" ({', '.join(known)})" if known else "")
    return str(click.prompt(question, default="", show_default=False, prompt_suffix="? ", err=True))
