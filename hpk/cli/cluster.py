"""The commands that start, inspect and stop a cluster. Each imports its logic when it runs, so that all start fast."""

from pathlib import Path

import click

from hpk.cli.options import SbatchCommand, set_option
from hpk.cli.ui import agreed, say
from hpk.commands.home import Home
from hpk.commands.progress import step


@click.command(cls=SbatchCommand)
@set_option
@click.option("--local", is_flag=True, help="Run pods as plain processes on this machine, without Slurm.")
@click.option("--as-job", is_flag=True, help="Run the control plane in a Slurm job, with the sbatch flags given.")
def up(assignments: tuple[str, ...], local: bool, as_job: bool, flags: tuple[str, ...]) -> None:
    """Start the cluster, and return once it can take pods.

    Values given with --set are remembered. If the cluster is running with other settings or another version of hpk,
    its control plane restarts, and its pods run on.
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

    if not delete_cluster(Home.find().cluster, lambda question: yes or agreed(question)):
        say("There is no cluster.")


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
    """Add this Slurm site to another Kubernetes, as a tainted Node.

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
@click.argument("names", metavar="[NAME]...", nargs=-1)
def install(names: tuple[str, ...]) -> None:
    """Download Kubernetes, Apptainer and the other pinned programs, and check their hashes.

    They go into $HPK_TOOLS, by default $HPK_HOME/tools, which compute nodes must see. $HPK_CHANNEL names a mirror
    of conda-forge, by URL or as a folder. An interrupted install continues where it stopped.

    Each NAME adds a program that is otherwise fetched when first needed, such as buildah; `all` adds every one.
    """
    from hpk.commands.launch import install_tools

    with step("Install programs"):
        prefix = install_tools(Home.find(), [name.strip().lower() for name in names])
    say(f"The programs are in {prefix}")
