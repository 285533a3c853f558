"""`hpk doctor`."""

import fcntl
import shutil
import sys
import tempfile
from collections.abc import Iterator

import click

from hpk.base.errors import HpkError
from hpk.base.units import format_size, parse_duration
from hpk.cli.launch import ensure_tools
from hpk.cli.options import set_option
from hpk.cli.sbatch_flags import SbatchCommand
from hpk.cli.ui import mark, note, say
from hpk.commands.home import Home
from hpk.config.settings import Settings
from hpk.controlplane import findings, host
from hpk.controlplane.findings import Finding
from hpk.controlplane.folder import create
from hpk.controlplane.start import reachable_file
from hpk.controlplane.survey import filesystem_type
from hpk.controlplane.visit import Visit, VisitError
from hpk.model.flags import Flags, read_words
from hpk.podnet import choice
from hpk.slurm import commands
from hpk.state.files import write_atomically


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
    for finding in _examine(home, home.remember(assignments), job_flags, timeout):
        sign = click.style("!", fg="yellow") if finding.level == "limit" else mark(finding.level == "ok")
        say(f" {sign} {finding.topic + ':':<20}{finding.text}")
        if finding.advice:
            say(f"{'':<23}{finding.advice}")
        levels.append(finding.level)
    if "fault" in levels:
        say(f"Pods cannot run as Slurm jobs until each line marked {mark(False)} is mended.")
        sys.exit(1)
    say("Pods can run here" + (", with the limits marked !." if "limit" in levels else ".") + " Next: hpk up")


def _examine(home: Home, settings: Settings, flags: Flags, timeout: int) -> Iterator[Finding]:
    create(home.cluster)
    yield _home(home)
    try:
        ensure_tools(home)
        yield Finding("Tools", "ok", str(home.tools))
    except HpkError as error:
        yield Finding("Tools", "fault", str(error), "Set HPK_TOOLS to a folder that was installed on another machine.")
        return
    slurm = _slurm()
    yield slurm
    if slurm.level != "ok":
        note("   Trying this host in the place of a compute node")
    addresses = host.addresses(str(settings.cluster.address or ""))
    shared = list(dict.fromkeys(filter(None, (home.cluster.root, home.images_for(settings), settings.volumes.folder))))
    job_flags = flags if slurm.level == "ok" else None
    visit = Visit(settings, home.tools, shared, addresses, job_flags, timeout, lambda text: note(f"   {text}"))
    try:
        answer, reached = visit.make()
    except VisitError as error:
        yield Finding(error.topic, "fault", str(error), error.advice)
        return
    yield from findings.about_node(answer)
    yield from findings.about_addresses(settings, addresses, reached)
    choice.remember(home.cluster, choice.Finding(answer.node, answer.network))
    if reached:
        write_atomically(reachable_file(home.cluster), reached[0].encode())
    network = choice.choose(settings, home.cluster)
    fast = network.mode == "overlay" and answer.fast_path and settings.network.fast_path != "off"
    yield Finding("Network mode", "ok", f"{network.mode}{', with the fast path' if fast else ''} ({network.reason})")


def _home(home: Home) -> Finding:
    free = shutil.disk_usage(home.root).free
    text = f"{home.root} ({filesystem_type(home.root)}, {format_size(free)} free)"
    try:
        with tempfile.TemporaryFile(dir=home.root) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        advice = "etcd needs flock, if only within one host (Lustre's localflock will do). Move HPK_HOME."
        return Finding("Home", "fault", f"cannot lock a file in {text}: {error.strerror}", advice)
    if free < 1 << 30:
        return Finding(
            "Home", "limit", text, "Tools, etcd and a few images need over 1Gi. Make room, or move HPK_HOME."
        )
    return Finding("Home", "ok", text)


def _slurm() -> Finding:
    version = commands.run_now(["sbatch", "--version"], timeout=20)
    if not version.ok:
        return Finding("Slurm", "fault", version.complaint, "Load Slurm's module, or use `hpk up --local`.")
    listing = commands.run_now(["sinfo", "--noheader", "--format=%P"], timeout=30)
    if not listing.ok:
        return Finding("Slurm", "fault", listing.complaint, "Slurm does not answer. Try later, or ask the site.")
    return Finding("Slurm", "ok", f"{version.out.strip()}; partitions: {' '.join(listing.out.split())}")
