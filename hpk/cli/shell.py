"""`hpk shell`."""

import os
import sys

import click

from hpk.cli.env import variables
from hpk.cli.expose import namespace_option
from hpk.cli.ui import note
from hpk.commands.home import Home
from hpk.model.network import DOMAIN
from hpk.podnet.shell import run_inside
from hpk.tools.paths import Tools


@click.command(context_settings={"allow_interspersed_args": False})
@namespace_option
@click.argument("argv", nargs=-1, metavar="[-- COMMAND [ARGUMENT]...]")
def command(namespace: str, argv: tuple[str, ...]) -> None:
    """Run your shell, or a command, inside the pod network.

    It runs on this host, as you and with your files. It reaches pods and Services by address and by name, and kubectl
    is on its PATH.
    """
    home = Home.find()
    info = home.running()
    env = {**os.environ, **variables(home.cluster, Tools(info.tools))}
    if env["no_proxy"] != "*":
        network = info.settings.network
        direct = [env["no_proxy"], f".{namespace}", ".svc", f".{DOMAIN}", network.pod_cidr, network.service_cidr]
        env["no_proxy"] = env["NO_PROXY"] = ",".join(direct)
    if not argv:
        note(f"You are in the pod network, in the namespace {namespace}. Type exit to leave.")
    sys.exit(run_inside(home.cluster, info.tools, namespace, argv or (env.get("SHELL") or "/bin/sh",), env))
