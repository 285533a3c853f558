"""`hpk expose`."""

import shlex

import click

from hpk.cli.options import namespace_option
from hpk.cli.ui import say, table
from hpk.commands.env import choose_namespace
from hpk.commands.home import Home
from hpk.commands.progress import note


@click.command("expose")
@namespace_option
@click.option("--port", default="", help="The Service's port, by number or name. By default, each TCP port.")
@click.option("--ingress", is_flag=True, help="Reach all Ingresses, in the place of one Service.")
@click.option("--api", is_flag=True, help="Reach the API server, and write a kubeconfig for your computer.")
@click.option(
    "--local-port",
    type=click.IntRange(1, 65534),
    metavar="PORT",
    help="The port on your computer, if the usual one is taken. Further ports follow it.",
)
@click.option("--remove", is_flag=True, help="Close the way in. With --api, void each kubeconfig that was written.")
@click.argument("service", required=False)
def command(
    *,
    namespace: str | None,
    port: str,
    ingress: bool,
    api: bool,
    local_port: int | None,
    remove: bool,
    service: str | None,
) -> None:
    """Reach a Service, Ingresses or the API from your computer.

    It prints the ssh command to run there. The way in is a Unix socket that only you can open. It follows the
    Service's pods, and stays across restarts until you remove it. Without SERVICE, list the exposed Services.
    """
    if ingress + api + (service is not None) > 1:
        raise click.UsageError("Give only one of SERVICE, --ingress and --api.")
    if port and (ingress or api):
        raise click.UsageError("--port is a Service's port. The port on your computer is --local-port.")
    if local_port and not (ingress or api or service):
        raise click.UsageError("--local-port goes with SERVICE, --ingress or --api.")
    if ingress and remove:
        raise click.UsageError("The way in closes by itself when the last Ingress is deleted.")
    home = Home.find()
    namespace = choose_namespace(home.cluster, namespace)
    if ingress:
        _ingress(home, local_port)
    elif api:
        _api(home, namespace, local_port, remove=remove)
    else:
        _service(home, namespace, service, port, local_port, remove=remove)


def _service(home: Home, namespace: str, service: str | None, port: str, first: int | None, *, remove: bool) -> None:
    from hpk.commands.expose import expose_service, list_exposed, local_ports, remove_exposed, ssh_line

    folder, info = home.cluster, home.running()
    if service is None:
        if remove:
            raise click.UsageError("say which Service to remove")
        table(("NAMESPACE", "SERVICE", "PORT", "FROM YOUR COMPUTER"), list_exposed(folder, info))
    elif remove:
        remove_exposed(folder, info, namespace, service, port)
    else:
        added = expose_service(folder, info, namespace, service, port)
        note("On your own computer, run:\n")
        say(ssh_line(added, info, first))
        note(f"\nThen open {' or '.join(f'http://localhost:{number}' for number in local_ports(added, first))}")


def _ingress(home: Home, port: int | None) -> None:
    from hpk.commands.expose_ingress import expose_ingresses

    line, addresses = expose_ingresses(home.cluster, home.running(), port)
    note("On your own computer, run:\n")
    say(line)
    note(
        "\nThen open:\n" if addresses else "\nhpk serves no Ingress yet. This line will lead to each one that you make."
    )
    for address in addresses:
        note(f"{address.url}   ({address.ingress})")
    if hosts := sorted({address.host for address in addresses if not address.resolves}):
        note(f"\nA name that does not end in .localhost needs a line in /etc/hosts there: 127.0.0.1 {' '.join(hosts)}")


def _api(home: Home, namespace: str, port: int | None, *, remove: bool) -> None:
    from hpk.commands.expose import login_here
    from hpk.commands.expose_api import expose_api, revoke_api

    folder, info = home.cluster, home.running()
    if remove:
        revoke_api(folder, info)
        return
    line = expose_api(folder, info, namespace, port)
    note(f"Wrote {folder.laptop_kubeconfig}. Keep it to yourself: whoever has it can run programs as you.")
    note("On your own computer, fetch it once:\n")
    note(shlex.join(["scp", f"{login_here()}:{folder.laptop_kubeconfig}", "hpk.kubeconfig"]))
    note("\nKeep this running there:\n")
    say(line)
    note('\nThen use kubectl, Helm or k9s with: export KUBECONFIG="$PWD/hpk.kubeconfig"')
