"""The commands that start, inspect and stop a cluster. Each imports its logic when it runs, so that all start fast."""

import json
import sys
import time
from pathlib import Path

import click

from hpk.base.records import Json
from hpk.base.units import format_duration, format_size
from hpk.cli.options import SbatchCommand, set_option
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.progress import detail, step
from hpk.controlplane.folder import read_info


@click.command(cls=SbatchCommand)
@set_option
@click.option("--local", is_flag=True, help="Run pods as plain processes on this machine, without Slurm.")
@click.option("--as-job", is_flag=True, help="Run the control plane in a Slurm job, with the sbatch flags given.")
def up(assignments: tuple[str, ...], local: bool, as_job: bool, flags: tuple[str, ...]) -> None:
    """Start the cluster, and return once it can take pods.

    Values given with --set are remembered. If the cluster is running and its settings have changed, its control
    plane restarts, and its pods run on.
    """
    from hpk.commands.up import bring_up

    if flags and not as_job:
        raise click.UsageError(f"No such option {flags[0]!r}. Settings go with --set, and sbatch flags with --as-job.")
    if local and as_job:
        raise click.UsageError("--local and --as-job exclude each other.")
    bring_up(Home.find(), assignments, flags, say, local=local, as_job=as_job)


@click.command()
@click.option("--keep-running", is_flag=True, help="Leave the jobs running, for the next `hpk up` to adopt.")
def down(keep_running: bool) -> None:
    """End the cluster's jobs and processes. Its objects and volumes stay."""
    from hpk.commands.down import bring_down

    if not bring_down(Home.find().cluster, keep_running=keep_running):
        say("There is no cluster.")
    elif keep_running:
        say("Jobs go on running. `hpk up` adopts them, and `hpk down` ends them.")
    else:
        say("Objects and volumes are kept for the next `hpk up`.")


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def delete(yes: bool) -> None:
    """Stop the cluster, and remove its objects and volumes.

    Settings, tools and images stay.
    """
    from hpk.commands.down import delete_cluster

    if not delete_cluster(Home.find().cluster, lambda question: yes or _agreed(question)):
        say("There is no cluster.")


def _agreed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        return False


@click.command()
@click.argument("component", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines.")
@click.option("-n", "--tail", type=click.IntRange(0), help="How many lines. Default: all of one component, 20 of each.")
def logs(component: str | None, follow: bool, tail: int | None) -> None:
    """Show the log of one component, or the end of each one's.

    The components are etcd, apiserver, controller-manager, coredns, controllers, kubelet and supervisor.
    For a pod's log, use `kubectl logs`.
    """
    from hpk.commands.logs import log_lines

    for line in log_lines(Home.find().cluster, component, tail, follow=follow):
        say(line)


@click.command()
@click.option("--kubeconfig", type=click.Path(path_type=Path), help="The cluster to join, which this host can reach.")
@click.option("--node-name", help="The Node's name in that cluster. By default, the setting node.name.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting for this Node only.")
@click.option("--leave", is_flag=True, help="End the Node's jobs, and remove it.")
@click.option("--tunnel", is_flag=True, help="Reach the cluster through standard input and output, as the chart does.")
def join(
    kubeconfig: Path | None, node_name: str | None, assignments: tuple[str, ...], leave: bool, tunnel: bool
) -> None:
    """Add this Slurm site to an existing Kubernetes, as a tainted Node.

    The Node's state is in $HPK_HOME/joined/NAME. With HPK_HOME set to that, `hpk status`, `hpk logs` and `hpk down`
    work on it.
    """
    from hpk.commands.join import join_directly, leave_cluster, node_settings, serve_tunnel

    if [bool(kubeconfig), leave, tunnel].count(True) != 1:
        raise click.UsageError("Give one of --kubeconfig FILE, --leave and --tunnel.")
    home = Home.find()
    if tunnel:
        serve_tunnel(home)
        return
    settings = node_settings(home, node_name, assignments)
    node = settings.node.name
    if kubeconfig:
        join_directly(home, settings, kubeconfig.expanduser())
        say(f"Pods that tolerate the taint virtual-kubelet.io/provider can now run on {node}.")
        say(f"To end its jobs and remove it: hpk join --leave --node-name {node}")
    elif not leave_cluster(home.joined(node), node):
        say(f"This account has not joined a cluster as {node}.")


@click.group()
def tools() -> None:
    """Manage the programs that hpk runs."""


@tools.command()
def install() -> None:
    """Download Kubernetes, Apptainer and the other pinned programs from conda-forge, and check their hashes.

    They go into $HPK_TOOLS, by default $HPK_HOME/tools, which compute nodes must see. $HPK_CHANNEL names a mirror
    of conda-forge, by URL or as a folder. An interrupted install continues where it stopped.
    """
    from hpk.tools.install import install as install_tools

    with step("Install programs"):
        installed = install_tools(Home.find().tools, detail)
    say(f"The programs are in {installed.prefix}")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def status(as_json: bool) -> None:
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
        (
            (name, "running" if entry["running"] else "starting", entry["pid"] or "-", entry["restarts"])
            for name, entry in report["components"].items()
        ),
    )
    say()
    if report["pods"]:
        columns = ("namespace", "name", "phase", "job", "state", "node")
        rows = ([*(pod[column] or "-" for column in columns), _reason(pod)] for pod in report["pods"])
        table(("NAMESPACE", "POD", "PHASE", "JOB", "STATE", "NODE", "REASON"), rows)
    else:
        say(f"Pods cannot be listed: {report['api_problem']}" if report["api_problem"] else "There are no pods.")
    if report["crash_looping"]:
        say(f"\nCrash-looping, and holding their jobs: {', '.join(report['crash_looping'])}")
    say()


def _reason(pod: Json) -> str:
    text = ": ".join(filter(None, (pod["reason"], pod["message"])))
    return "".join(letter if letter.isprintable() else " " for letter in text[:160])


def _show_stopped(report: Json) -> None:
    say("Cluster:    not running" + (f": {report['stopped_because']}" if report["stopped_because"] else ""))
    if report["as_job"]:
        say("            A job of `hpk up --as-job` may be waiting to take over; `hpk up` waits for it.")
    elif report["jobs_may_run"]:
        say("            Its jobs may still run. `hpk up` adopts them, and `hpk down` ends them.")
    else:
        say("            Start it with `hpk up`.")


def _show_usage(report: Json) -> None:
    hours, disk = report["core_hours"], report["disk"]
    say(f"Core-hours: {hours['used']:.2f} used" + (f" of {hours['cap']:g} (slurm.core_hours)" if hours["cap"] else ""))
    say(f"Disk:       {format_size(disk['free_bytes'])} free on the state folder's filesystem")
    if disk["problem"]:
        say(f"            {disk['problem']}")
    for name in ("state", "volumes", "images", "tools"):
        amount = f"{format_size(disk[name]['bytes'])} in {disk[name]['inodes']} inodes"
        say(f"  {name + ':':<10}{'' if disk[name]['complete'] else 'at least '}{amount}")
