"""`hpk up`."""

import asyncio
import contextlib
import dataclasses
import os
import time

import click

from hpk.backends.record import read_job
from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.base.units import format_duration
from hpk.cli.options import set_option
from hpk.cli.sbatch_flags import SbatchCommand
from hpk.cli.ui import note, say, step
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, require_slurm, start_options
from hpk.commands.progress import warn
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane import job
from hpk.controlplane.folder import check_format, create, previous_info
from hpk.controlplane.owner import Lease, OwnedError, is_local, newest_lease
from hpk.controlplane.start import StartOptions, check_change, orders_for, start
from hpk.controlplane.stop import stop
from hpk.state.layout import ClusterFolder, PodFolder

LISTED = 20


@click.command(cls=SbatchCommand)
@set_option
@click.option("--local", is_flag=True, help="Run pods as plain processes on this machine, without Slurm.")
@click.option("--as-job", is_flag=True, help="Run the control plane in a Slurm job, with the sbatch flags given.")
def command(assignments: tuple[str, ...], local: bool, as_job: bool, flags: tuple[str, ...]) -> None:
    """Start the cluster, and return once it can take pods.

    Values given with --set are remembered. If the cluster is running and its settings have changed, its control
    plane restarts, and its pods run on.
    """
    if flags and not as_job:
        raise click.UsageError(f"No such option {flags[0]!r}. Settings go with --set, and sbatch flags with --as-job.")
    if local and as_job:
        raise click.UsageError("--local and --as-job exclude each other.")
    home = Home.find()
    folder = home.cluster
    check_format(folder)
    previous = previous_info(folder)
    if previous:
        check_change(previous, home.settings(assignments), previous.backend, jobs_may_run=False)
    settings = home.remember(assignments)
    running = _running(folder)
    if running and previous and (local or as_job):
        check_change(previous, settings, "local" if local else "slurm", jobs_may_run=True)
    adopted = None if running or not previous else _with_live_jobs(folder)
    if as_job:
        _start_as_job(home, settings, flags, running)
    elif running:
        _keep_or_restart(home, settings, running)
    elif job.read_chain(folder) and job.queued(folder) != {}:
        _await_job(folder)
    else:
        _start_here(home, _checked_wish(home, settings, local))
    info = home.running()
    try:
        asyncio.run(_wait(folder, info, previous, adopted))
    except KeyboardInterrupt:
        note("The cluster goes on starting. `hpk down` stops it.")
        raise
    if running and (claim := newest_lease(folder)) and (request := claim.stop_request()):
        claim.order(dataclasses.replace(request, deadline=orders_for(settings).deadline))
    _report(info, settings.cluster.lifetime, fresh=not running)


def _running(folder: ClusterFolder) -> Lease | None:
    """Waits for a control plane that is on its way up or down."""
    claim = newest_lease(folder)
    owner = claim.owner() if claim else None
    if owner and not owner.ended and not is_local(owner):
        note(f"   Checking whether the control plane on {owner.host} still runs")
    while claim and claim.alive(sure=True):
        if (owner := claim.owner()) and owner.components and not owner.stopping:
            return claim
        time.sleep(0.1)
        claim = newest_lease(folder)
    return None


def _checked_wish(home: Home, settings: Settings, local: bool) -> StartOptions:
    if not local:
        require_slurm("Load its module, or run pods on this machine with `hpk up --local`.")
    ensure_tools(home)
    return start_options(home, settings, "local" if local else "slurm")


def _start_here(home: Home, wish: StartOptions) -> None:
    if "SLURM_JOB_ID" in os.environ:
        warn(f"the control plane will end with job {os.environ['SLURM_JOB_ID']}; see `hpk up --as-job` and `hpk run`")
    job.abandon(home.cluster)
    with step("Certificates and ports"):
        try:
            start(home.cluster, wish)
        except OwnedError:  # by another `hpk up`, at the same moment
            if not _running(home.cluster):
                raise


def _keep_or_restart(home: Home, settings: Settings, claim: Lease) -> None:
    info, owner = previous_info(home.cluster), claim.owner()
    if info and _same(info.settings, settings):
        return
    if owner and owner.job:
        warn("the new settings apply from the next hand-over, or at once with `hpk up --as-job`")
        return
    wish = _checked_wish(home, settings, local=bool(info and info.backend == "local"))
    with step("Stopping the control plane, to apply the new settings"):
        stop(home.cluster, "keep")
    _start_here(home, wish)


def _same(running: Settings, wanted: Settings) -> bool:
    """The lifetime does not count, since the supervisor gets it as an order."""
    ignored = {"cluster": {"lifetime"}}
    return running.model_dump(mode="json", exclude=ignored) == wanted.model_dump(mode="json", exclude=ignored)


def _start_as_job(home: Home, settings: Settings, words: tuple[str, ...], running: Lease | None) -> None:
    require_slurm("Load its module.")
    folder, flags = home.cluster, job.chain_flags(settings, words)
    chain, info = job.read_chain(folder), previous_info(folder)
    same = chain and (chain.flags == flags or not words)
    if same and running and info and _same(info.settings, settings):
        return
    ensure_tools(home)
    create(folder)
    if not (same and not running and job.queued(folder)):
        if chain:
            job.cancel(folder, "--state=PENDING")
        program = module_command("hpk.cli.control_job", home.root, home.tools)
        note(f"   Submitted job {job.begin(folder, chain.flags if chain and same else flags, program)}")
    _await_job(folder)


def _await_job(folder: ClusterFolder) -> None:
    """Ctrl-C leaves the job in the queue; another `hpk up` waits for it again."""
    chain, said, pause, next_look = job.read_chain(folder), "", 2.0, time.monotonic() + 2
    with step("Waiting for the control plane's job"):
        while True:
            claim = newest_lease(folder)
            owner = claim.owner() if claim and chain and claim.number > chain.after else None
            if claim and owner and owner.components and not owner.stopping and claim.alive():
                return
            if time.monotonic() >= next_look:
                jobs = job.queued(folder)
                if jobs == {}:
                    raise HpkError("the control plane's job has ended; see `hpk logs job`")
                state = "; ".join(f"job {key}: {text}" for key, text in (jobs or {}).items()) or "Slurm does not answer"
                if state != said:
                    note(f"   {state}")
                said, pause = state, min(pause * 1.5, 30)
                next_look = time.monotonic() + pause
            time.sleep(0.2)


def _with_live_jobs(folder: ClusterFolder) -> set[str]:
    """The UIDs of the pods whose jobs were left running, and have not ended since."""
    pods = (PodFolder(path) for path in folder.pods.glob("*"))
    return {pod.uid for pod in pods if (record := read_job(pod)) and record.alive and not pod.exit.exists()}


async def _wait(
    folder: ClusterFolder, info: ClusterInfo, previous: ClusterInfo | None, adopted: set[str] | None
) -> None:
    # Imported only now, while the API server starts.
    from hpk.controlplane.ready import Readiness
    from hpk.controlplane.workloads import to_resubmit
    from hpk.kube.api import Api, ApiError, path_of

    async with Api(folder.kubeconfig) as api:
        ready = Readiness(folder, info, api)
        with step("API server"):
            await ready.api_server()
        if adopted:
            say(f"Adopting the jobs of {len(adopted)} pod(s).")
        if adopted is not None and (lines := await to_resubmit(api, adopted)):
            say("About to resubmit (stop one with `kubectl delete`, or all with `hpk down`):")
            for line in lines[:LISTED] + ([f"and {len(lines) - LISTED} more"] if lines[LISTED:] else []):
                say(f"  {line}")
        with step("Controllers and DNS"):
            await ready.controllers()
            await ready.controller_manager()
            await ready.dns()
        with step(f"Node {info.settings.node.name}"):
            await ready.node()
        if previous and previous.settings.node.name != info.settings.node.name:
            with contextlib.suppress(ApiError):  # its pods are then collected, and their controllers replace them
                await api.request("DELETE", path_of("nodes", name=previous.settings.node.name))


def _report(info: ClusterInfo, lifetime: int, *, fresh: bool) -> None:
    way = "plain processes (--local)" if info.backend == "local" else "Slurm jobs"
    state = "up" if fresh else "running"
    say(f"The cluster is {state} on {info.host}. Pods run as {way}, with the {info.network.mode} network.")
    if lifetime:
        say(f"It stops {format_duration(lifetime)} after the latest `hpk up` (cluster.lifetime).")
    say('Next: eval "$(hpk env)"')
