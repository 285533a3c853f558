"""`hpk up`: starts the control plane here or as a job, unless it runs, and waits until it can take pods."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.base.units import format_duration
from hpk.commands.env import suggestion
from hpk.commands.home import Home, check_files
from hpk.commands.launch import ensure_tools, remove_old_versions, start_options
from hpk.commands.progress import detail, note, step, warn
from hpk.commands.relocate import settle_home
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane import job
from hpk.controlplane.changes import check_change
from hpk.controlplane.folder import check_format, create, previous_info
from hpk.controlplane.lease import Lease, OwnedError, is_local, newest_lease
from hpk.controlplane.relocation import live_jobs
from hpk.controlplane.start import StartOptions, lifetime_request, start
from hpk.controlplane.stop import stop
from hpk.etcd.health import require_intact
from hpk.slurm.open import require
from hpk.state.installation import this_version
from hpk.state.layout import ClusterFolder, PoolFolder

LISTED = 20  # the most workloads that are named as about to be resubmitted

Say = Callable[[str], None]


def bring_up(
    home: Home, assignments: tuple[str, ...], flags: tuple[str, ...], say: Say, *, local: bool, as_job: bool
) -> None:
    """`say` gets the lines of the result. Some come early, so that the user can stop workloads before they run."""
    folder = home.cluster
    check_format(folder)
    settle_home(home)
    settings = home.settings(assignments)
    check_files(settings)
    running, previous = _running(folder), previous_info(folder)
    require_intact(folder, running=bool(running))
    if previous:
        _check_change(folder, previous, settings, running, local=local, as_job=as_job)
    home.create()
    taken = home.adopt(settings, as_job=as_job)
    home.remember(assignments)  # This comes after all that can refuse the settings.
    for line in () if local else taken:
        say(line)
    adopted = None if running or not previous else _with_live_jobs(folder)
    if as_job:
        _start_as_job(home, settings, flags, running)
    elif running:
        _keep_or_restart(home, settings, running)
    elif job.read_chain(folder) and job.queued(folder) != {}:
        _await_job(folder)
    else:
        _start_here(home, _checked_options(home, settings, local))
    if not running and home.running().version != this_version() and job.read_chain(folder):
        _start_as_job(home, settings, (), newest_lease(folder))  # Another version had submitted that job.
    info = home.running()
    try:
        asyncio.run(_wait(folder, info, previous, adopted, say))
    except KeyboardInterrupt:
        note("The cluster goes on starting. `hpk down` stops it.")
        raise
    if running and (lease := newest_lease(folder)) and (request := lease.stop_request()):
        lease.set_stop_request(dataclasses.replace(request, deadline=lifetime_request(settings).deadline))
    remove_old_versions()
    _report(info, settings.cluster.lifetime, say, fresh=not running)


def _check_change(
    folder: ClusterFolder,
    previous: ClusterInfo,
    settings: Settings,
    running: Lease | None,
    *,
    local: bool,
    as_job: bool,
) -> None:
    """Refuses before the settings are remembered, and before a running control plane is stopped."""
    lease = newest_lease(folder)
    owner = lease.owner() if lease else None
    backend = "local" if local else previous.backend if running and not as_job else "slurm"
    renamed = previous.settings.node.name != settings.node.name
    can_restart = running and owner and not owner.job and not as_job
    check_change(
        previous,
        settings,
        backend,
        jobs_may_run=bool(lease and not (owner and owner.ended == "drain")),
        has_jobs=lambda: bool(live_jobs(folder)),
        node_is_empty=bool(renamed and can_restart and asyncio.run(_has_no_pods(folder))),
    )


async def _has_no_pods(folder: ClusterFolder) -> bool:
    from hpk.kube.api import Api, path_of

    async with Api(folder.kubeconfig) as api:
        return not (await api.request("GET", path_of("pods"), params={"limit": "1"}))["items"]


def _running(folder: ClusterFolder) -> Lease | None:
    """The lease of the running control plane. If one is starting or stopping, this waits until it has done so."""
    lease = newest_lease(folder)
    owner = lease.owner() if lease else None
    if owner and not owner.ended and not is_local(owner):
        detail(f"Checking whether the control plane on {owner.host} still runs")
    while lease and lease.alive(sure=True):
        if (owner := lease.owner()) and owner.components and not owner.stopping:
            return lease
        time.sleep(0.1)
        lease = newest_lease(folder)
    return None


def _checked_options(home: Home, settings: Settings, local: bool) -> StartOptions:
    if not local:
        require(settings.slurm, "Load its module, or run pods on this machine with `hpk up --local`.")
    ensure_tools(home)
    return start_options(home, settings, "local" if local else "slurm")


def _start_here(home: Home, options: StartOptions) -> None:
    if "SLURM_JOB_ID" in os.environ:
        warn(f"the control plane will end with job {os.environ['SLURM_JOB_ID']}; see `hpk up --as-job` and `hpk run`")
    job.abandon(home.cluster)
    with step("Certificates and ports"):
        try:
            start(home.cluster, options)
        except OwnedError:  # Another `hpk up` may have started it at the same moment.
            if not _running(home.cluster):
                raise


def _keep_or_restart(home: Home, settings: Settings, lease: Lease) -> None:
    info, owner = previous_info(home.cluster), lease.owner()
    upgrade = bool(info and info.version != this_version())
    if info and _same(info.settings, settings) and not upgrade:
        return
    if owner and owner.job:
        if upgrade:  # Each job submits its successor with its own version, so a hand-over would change nothing.
            _start_as_job(home, settings, (), lease)
        else:
            warn("the new settings apply from the next hand-over, or at once with `hpk up --as-job`")
        return
    options = _checked_options(home, settings, local=bool(info and info.backend == "local"))
    why = "which is of another version" if upgrade else "to apply the new settings"
    with step(f"Stopping the control plane, {why}"):
        stop(home.cluster, "keep")
    _start_here(home, dataclasses.replace(options, node_is_empty=True))  # or its name is the same; see `_check_change`


def _same(running: Settings, wanted: Settings) -> bool:
    """The lifetime does not count, since the supervisor reads it from the stop request, and needs no restart."""
    ignored = {"cluster": {"lifetime"}}
    return running.model_dump(mode="json", exclude=ignored) == wanted.model_dump(mode="json", exclude=ignored)


def _start_as_job(home: Home, settings: Settings, words: tuple[str, ...], running: Lease | None) -> None:
    require(settings.slurm, "Load its module.")
    folder, flags = home.cluster, job.chain_flags(settings, words)
    chain, info = job.read_chain(folder), previous_info(folder)
    same = chain and (chain.flags == flags or not words)
    if same and running and info and _same(info.settings, settings) and info.version == this_version():
        return
    ensure_tools(home)
    create(folder)
    if not (same and not running and job.queued(folder)):
        if chain:
            job.cancel(folder, "--state=PENDING")
        program = module_command("hpk.cli.control_job", home.root, home.tools)
        detail(f"Submitted job {job.begin(folder, chain.flags if chain and same else flags, program)}")
    _await_job(folder)


def _await_job(folder: ClusterFolder) -> None:
    """Ctrl-C leaves the job in the queue; another `hpk up` waits for it again."""
    chain, said, backoff = job.read_chain(folder), "", Backoff(2, 30, 1.5)
    next_poll = time.monotonic() + backoff.next()
    with step("Waiting for the control plane's job"):
        while True:
            lease = newest_lease(folder)
            owner = lease.owner() if lease and chain and lease.number > chain.after else None
            if lease and owner and owner.components and not owner.stopping and lease.alive():
                return
            if time.monotonic() >= next_poll:
                jobs = job.queued(folder)
                if jobs == {}:
                    raise HpkError("the control plane's job has ended; see `hpk logs job`")
                state = "; ".join(f"job {key}: {text}" for key, text in (jobs or {}).items()) or "Slurm does not answer"
                if state != said:
                    detail(f"{state}")
                said, next_poll = state, time.monotonic() + backoff.next()
            time.sleep(0.2)


def _with_live_jobs(folder: ClusterFolder) -> set[str]:
    """The UIDs of the pods whose jobs were left running, and have not ended since."""
    return {each.uid for each in live_jobs(folder) if not isinstance(each, PoolFolder)}


async def _wait(
    folder: ClusterFolder, info: ClusterInfo, previous: ClusterInfo | None, adopted: set[str] | None, say: Say
) -> None:
    # These are slow to import, so that is done while the API server starts.
    from hpk.commands.workloads import to_resubmit
    from hpk.controlplane.ready import Readiness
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
            with contextlib.suppress(ApiError):
                await api.request("DELETE", path_of("nodes", name=previous.settings.node.name))


def _report(info: ClusterInfo, lifetime: int, say: Say, *, fresh: bool) -> None:
    way = "plain processes (--local)" if info.backend == "local" else "Slurm jobs"
    state = "up" if fresh else "running"
    say(f"The cluster is {state} on {info.host}. Pods run as {way}, with the {info.network.mode} network.")
    if lifetime:
        say(f"It stops {format_duration(lifetime)} after the latest `hpk up` (cluster.lifetime).")
    say(f"Next: {suggestion()}")
