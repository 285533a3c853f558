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


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def command(as_json: bool) -> None:
    """Show the components, each pod's job, and what has been used.

    Without --json, the exit status is 3 if the cluster is not running.
    """
    from hpk.commands.status import overview

    folder = Home.find().cluster
    info = read_info(folder)
    report: Json = overview(folder, info) if info else {"running": False, "components": {}, "pods": []}
    if as_json:
        say(json.dumps(report, indent=2))
    elif not info:
        say("There is no cluster. Start one with `hpk up`.")
    else:
        for notice in (notices := report["notices"] + report["concerns"]):
            say(f"Notice:     {_printable(notice)}")
        if notices:
            say()
        (_show_running if report["running"] else _show_stopped)(report)
        _show_usage(report)
    sys.exit(0 if report["running"] or as_json else 3)


def _show_running(report: Json) -> None:
    where = report["host"] + (f", in job {report['job']}" if report["job"] else "")
    say(
        f"Cluster:    running on {where}"
        + ("; pods run without Slurm (--local)" if report["backend"] == "local" else "")
    )
    if report["api"]:
        say(f"API:        {report['api']}")
    network = report["network"]
    services = "headless Services" if network["headless"] else "ClusterIPs"
    say(f"Network:    {network['mode']}, with {services} ({network['reason']})")
    if report["deadline"]:
        say(f"Lifetime:   stops in {format_duration(max(report['deadline'] - time.time(), 0))}")
    say()
    table(
        ("COMPONENT", "STATE", "PID", "RESTARTS"),
        ((name, _state(entry), entry["pid"] or "-", entry["restarts"]) for name, entry in report["components"].items()),
    )
    say()
    if report["pods"]:
        columns = ("namespace", "name", "phase", "job", "state", "node")
        rows = ([*(pod[column] or "-" for column in columns), _reason(pod)] for pod in report["pods"])
        table(("NAMESPACE", "POD", "PHASE", "JOB", "STATE", "NODE", "REASON"), rows)
    else:
        say(f"Pods cannot be listed: {report['api_problem']}" if report["api_problem"] else "There are no pods.")
    say()


def _state(component: Json) -> str:
    return "running" if component["healthy"] else "not responding" if component["running"] else "starting"


def _reason(pod: Json) -> str:
    text = ": ".join(filter(None, (pod["reason"], pod["message"])))
    return _printable(text[:200])


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _show_stopped(report: Json) -> None:
    say("Cluster:    not running" + (f": {report['stopped_because']}" if report["stopped_because"] else ""))
    if report["as_job"]:
        say("            A job of `hpk up --as-job` may be waiting to take over; `hpk up` waits for it.")
    elif report["jobs_may_run"]:
        say("            Its jobs may still run. `hpk up` adopts them, and `hpk down` ends them.")
    else:
        say("            Start it with `hpk up`.")


def _show_usage(report: Json) -> None:
    for key, label in (("core_hours", "Core-hours:"), ("gpu_hours", "GPU-hours: ")):
        used, cap = report[key]["used"], report[key]["cap"]
        if used or cap or key == "core_hours":
            say(f"{label} {used:.2f} used" + (f" of {cap:g} (slurm.{key})" if cap else ""))
    disk = report["disk"]
    say(f"Disk:       {format_size(disk['free_bytes'])} free on the state folder's filesystem")
    for name in ("state", "volumes", "images", "tools"):
        amount = f"{format_size(disk[name]['bytes'])} in {disk[name]['inodes']} inodes"
        say(f"  {name + ':':<10}{'' if disk[name]['complete'] else 'at least '}{amount}")
