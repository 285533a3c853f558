"""`hpk shell`: runs a program on this host as a member of the pod network."""

import os
import re
from collections.abc import Mapping

from hpk.commands.env import checked_name, variables
from hpk.commands.home import Home
from hpk.commands.progress import note
from hpk.model.messages import MemberJoin
from hpk.model.network import DOMAIN
from hpk.podnet.modes.shell import run_inside
from hpk.tools.paths import Tools


def run_shell(home: Home, namespace: str, argv: tuple[str, ...], name: str | None = None) -> int:
    join = MemberJoin(namespace, names=dns_names(name, os.environ))
    info = home.running()
    env = {**os.environ, **variables(home.cluster, Tools(info.tools))}
    if env["no_proxy"] != "*":
        network = info.settings.network
        direct = [env["no_proxy"], f".{namespace}", ".svc", f".{DOMAIN}", network.pod_cidr, network.service_cidr]
        env["no_proxy"] = env["NO_PROXY"] = ",".join(direct)
    if not argv:
        note(f"You are in the pod network, in the namespace {namespace}. Type exit to leave.")
    return run_inside(home.cluster, info.tools, join, argv or (env.get("SHELL") or "/bin/sh",), env)


def dns_names(name: str | None, env: Mapping[str, str]) -> tuple[str, ...]:
    """The name that all of a job's shells share, and below it those of this one's node and task."""
    # Under salloc, the login node has the job's id too.
    node = env.get("SLURMD_NODENAME", "") if env.get("SLURM_JOB_ID", "").isdecimal() else ""
    groups = [checked_name(name, "host in DNS")] if name is not None else []
    if not node:
        return tuple(groups)
    own = [re.sub(r"[^a-z0-9]+", "-", node.partition(".")[0].lower())[:63].strip("-")]
    if "SLURM_STEP_ID" in env and env.get("SLURM_PROCID", "").isdecimal():  # A batch script has only the second.
        own.append(f"task{env['SLURM_PROCID']}")
    groups.append(f"job-{env['SLURM_JOB_ID']}")
    return (*groups, *(f"{label}.{group}" for group in groups for label in own))
