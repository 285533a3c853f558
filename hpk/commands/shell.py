"""`hpk shell`: runs a program on this host as a member of the pod network."""

import os

from hpk.commands.env import variables
from hpk.commands.home import Home
from hpk.commands.progress import note
from hpk.model.network import DOMAIN
from hpk.podnet.modes.shell import run_inside
from hpk.tools.paths import Tools


def run_shell(home: Home, namespace: str, argv: tuple[str, ...]) -> int:
    info = home.running()
    env = {**os.environ, **variables(home.cluster, Tools(info.tools))}
    if env["no_proxy"] != "*":
        network = info.settings.network
        direct = [env["no_proxy"], f".{namespace}", ".svc", f".{DOMAIN}", network.pod_cidr, network.service_cidr]
        env["no_proxy"] = env["NO_PROXY"] = ",".join(direct)
    if not argv:
        note(f"You are in the pod network, in the namespace {namespace}. Type exit to leave.")
    return run_inside(home.cluster, info.tools, namespace, argv or (env.get("SHELL") or "/bin/sh",), env)
