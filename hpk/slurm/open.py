"""Makes the client that the settings ask for: Slurm's programs, aimed at one cluster, or slurmrestd."""

import asyncio
import contextlib
import functools
import os
import shutil

from hpk.base.errors import HpkError
from hpk.config.cluster import Handover
from hpk.config.settings import SlurmSettings
from hpk.core.request.job import default_flags
from hpk.slurm import commands
from hpk.slurm.client import PROGRAMS, Slurm
from hpk.state.layout import ClusterFolder

NO_STEPS = "pools need srun, and slurmrestd (slurm.rest_url) cannot start steps"


def open_client(
    settings: SlurmSettings,
    timeout: float = commands.TIMEOUT,
    *,
    run: commands.Runner | None = None,
    inside: bool = False,
) -> Slurm:
    """With `inside`, the client is for the job that this process is in. That job has srun, and its own cluster."""
    if settings.rest_url and not inside:
        # These import aiohttp, which is slow.
        from hpk.slurm.rest.connection import Connection
        from hpk.slurm.rest.runner import RestRunner
        from hpk.slurm.rest.token import Tokens

        tokens = Tokens(settings.rest_token_file, settings.rest_token_command, timeout / 2)
        runner = RestRunner(Connection(settings.rest_url, tokens), timeout, default_flags(settings))
        return Slurm(runner, no_steps=NO_STEPS)
    cluster = settings.cluster
    if inside and cluster:
        cluster = os.environ.get("SLURM_CLUSTER_NAME", cluster)
    return Slurm(run or functools.partial(commands.run, timeout=timeout), cluster)


def chain_client(folder: ClusterFolder, timeout: float = commands.TIMEOUT) -> Slurm:
    """For the jobs of `hpk up --as-job`, which a shell with other variables must find too."""
    handover = read_handover(folder)
    return open_client(handover.slurm if handover else SlurmSettings(), timeout)


def read_handover(folder: ClusterFolder) -> Handover | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Handover.model_validate_json(folder.handover.read_bytes())
    return None


def enclosing_client(timeout: float = commands.TIMEOUT) -> Slurm:
    """For the job that this process is in, or that it was started from."""
    cluster = os.environ.get("SLURM_CLUSTER_NAME", "") if os.environ.get("SLURM_CLUSTERS") else ""
    return Slurm(functools.partial(commands.run, timeout=timeout), cluster)


def require(settings: SlurmSettings, advice: str) -> None:
    """Raises unless this host has a way to Slurm. `advice` says what to do without its programs."""
    if settings.rest_url:
        if not (version := asyncio.run(open_client(settings, 30).version())).ok:
            raise HpkError(version.complaint)
    elif missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise HpkError(f"Slurm's {missing[0]} is not on PATH. {advice} If the site has slurmrestd, set slurm.rest_url.")
