"""`hpk up`."""

import asyncio
import contextlib
import os
import time

import click

from hpk.cli.home import Home, set_option
from hpk.cli.launch import ensure_tools, require_slurm, wish_for
from hpk.cli.ui import note, say, step, warn
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane.folder import check_format, previous_info
from hpk.controlplane.owner import OwnedError, newest_claim
from hpk.controlplane.start import orders_for, start
from hpk.errors import HpkError


@click.command()
@set_option
@click.option("--local", is_flag=True, help="Run pods as plain processes on this machine, without Slurm.")
def command(assignments: tuple[str, ...], local: bool) -> None:
    """Start the cluster, and return once it can take pods."""
    home = Home.find()
    check_format(home.cluster)
    settings = home.remember(assignments)
    claim = newest_claim(home.cluster)
    if not (claim and claim.alive(sure=True)):
        if not local:
            require_slurm("Load its module, or run pods on this machine with `hpk up --local`.")
        ensure_tools(home)
        with step("Preparing certificates and ports"):
            start(home.cluster, wish_for(home, settings, "local" if local else "slurm"))
    asyncio.run(_wait(home, home.running()))


async def _wait(home: Home, info: ClusterInfo) -> None:
    from hpk.controlplane.ready import Readiness
    from hpk.kube.api import Api

    async with Api(home.cluster.kubeconfig) as api:
        ready = Readiness(home.cluster, info, api)
        with step("API server"):
            await ready.api_server()
        with step("Controllers and DNS"):
            await ready.controllers()
            await ready.dns()
        with step("Node"):
            await ready.node()
