"""`hpk status`."""

import json
import sys
import time

import click

from hpk.base.records import Json
from hpk.base.units import format_duration, format_size
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.controlplane.folder import read_info
from hpk.controlplane.overview import overview


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def command(as_json: bool) -> None:
    """Show the components, each pod's job, and what has been used.

    Without --json, the exit status is 3 if the cluster is not running.
    """
    folder = Home.find().cluster
    info = read_info(folder)
    status: Json = overview(folder, info) if info else {"running": False, "components": {}, "pods": []}
    if as_json:
        say(json.dumps(status, indent=2))
    elif not info:
        say("There is no cluster. Start one with `hpk up`.")
    else:
        _show_running(status) if status["running"] else _show_stopped(status)
        _show_usage(status)
    sys.exit(0 if status["running"] or as_json else 3)


def _show_running(status: Json) -> None:
    where = status["host"] + (f", in job {status['job']}" if status["job"] else "")
    say(
        f"Cluster:    running on {where}"
        + ("; pods run without Slurm (--local)" if status["backend"] == "local" else "")
    )
    if status["api"]:
        say(f"API:        {status['api']}")
    network = status["network"]
    services = "headless Services" if network["headless"] else "ClusterIPs"
    say(f"Network:    {network['mode']}, with {services} ({network['reason']})")
    if status["deadline"]:
        say(f"Lifetime:   stops in {format_duration(max(status['deadline'] - time.time(), 0))}")
    say()
    table(
        ("COMPONENT", "STATE", "PID", "RESTARTS"),
        (
            (name, "running" if entry["running"] else "starting", entry["pid"] or "-", entry["restarts"])
            for name, entry in status["components"].items()
        ),
    )
    say()
    if status["pods"]:
        columns = ("namespace", "name", "phase", "job", "state", "node")
        rows = ([*(pod[column] or "-" for column in columns), _reason(pod)] for pod in status["pods"])
        table(("NAMESPACE", "POD", "PHASE", "JOB", "STATE", "NODE", "REASON"), rows)
    else:
        say(f"Pods cannot be listed: {status['api_problem']}" if status["api_problem"] else "There are no pods.")
    if status["crash_looping"]:
        say(f"\nCrash-looping, and holding their jobs: {', '.join(status['crash_looping'])}")
    say()


def _reason(pod: Json) -> str:
    text = ": ".join(filter(None, (pod["reason"], pod["message"])))
    return "".join(letter if letter.isprintable() else " " for letter in text[:160])


def _show_stopped(status: Json) -> None:
    say("Cluster:    not running" + (f": {status['stopped_because']}" if status["stopped_because"] else ""))
    if status["as_job"]:
        say("            A job of `hpk up --as-job` may be waiting to take over; `hpk up` waits for it.")
    elif status["jobs_may_run"]:
        say("            Its jobs may still run. `hpk up` adopts them, and `hpk down` ends them.")
    else:
        say("            Start it with `hpk up`.")


def _show_usage(status: Json) -> None:
    hours, disk = status["core_hours"], status["disk"]
    say(f"Core-hours: {hours['used']:.2f} used" + (f" of {hours['cap']:g} (slurm.core_hours)" if hours["cap"] else ""))
    say(f"Disk:       {format_size(disk['free_bytes'])} free on the state folder's filesystem")
    if disk["problem"]:
        say(f"            {disk['problem']}")
    for name in ("state", "volumes", "images", "tools"):
        amount = f"{format_size(disk[name]['bytes'])} in {disk[name]['inodes']} inodes"
        say(f"  {name + ':':<10}{'' if disk[name]['complete'] else 'at least '}{amount}")
