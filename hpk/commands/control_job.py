"""What each job of `hpk up --as-job` does: take over the control plane, submit a successor, and stay while it runs.

A lost reply from Slurm can leave a job with two successors. Each is told its predecessor, and stops no other job's
control plane, so the twin that comes second leaves. Jobs that were told none always take over: the first of a chain,
and those that an earlier release of hpk submitted.
"""

import asyncio
import contextlib
import logging
import signal
import time

from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.commands.home import Home
from hpk.commands.launch import start_options
from hpk.config.settings import Settings
from hpk.controlplane import job
from hpk.controlplane.changes import check_change
from hpk.controlplane.folder import previous_info
from hpk.controlplane.lease import OwnedError, StopRequest, newest_lease
from hpk.controlplane.relocation import live_jobs
from hpk.controlplane.start import start
from hpk.controlplane.stop import stop_lease
from hpk.slurm.open import chain_client, read_handover

log = logging.getLogger("job")
RETRY_SECONDS = 60
POD_CHECK_SECONDS = 10


def serve(home: Home, job_id: str, token: str, predecessor: str = "") -> None:
    chain = job.read_chain(home.cluster)
    if chain and chain.token == token and _take_over(home, chain, job_id, predecessor):
        log.info("job %s has the control plane", job_id)
        _stay(home, chain, job_id)
        _wait_for_pods(home, job_id)
    else:
        log.info("job %s is no longer wanted", job_id)


def _take_over(home: Home, chain: job.Chain, job_id: str, predecessor: str) -> bool:
    folder, request = home.cluster, None
    last = newest_lease(folder)
    owner = last.owner() if last else None
    if last and owner and last.number > chain.after:  # This job is a successor, so it inherits the deadline.
        request = StopRequest(deadline=(last.stop_request() or StopRequest()).deadline)
        if owner.ended == "drain":
            job.abandon(folder)
            return False
    options = start_options(home, _settings(home), "slurm")
    # Only the lease that was examined is stopped, since a twin may take the next one at any moment. It then removes
    # this one. While another job's control plane lives, `start` refuses.
    if last and not (predecessor and owner and owner.job not in ("", predecessor)):
        with contextlib.suppress(FileNotFoundError):
            stop_lease(last, "keep")
    try:
        start(folder, options, request=request, job=job_id)
    except OwnedError as error:
        log.info("%s", error)
        return False
    return True


def _stay(home: Home, chain: job.Chain, job_id: str) -> None:
    """Slurm ends the job when this process ends. SIGTERM is ignored, since the supervisor gets its own."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    folder, program = home.cluster, module_command("hpk.cli.control_job", home.root, home.tools)
    lease, successor, next_try = newest_lease(folder), "", 0.0
    while lease and lease.alive():
        if not successor and time.monotonic() >= next_try and job.read_chain(folder) == chain:
            try:
                successor = asyncio.run(
                    job.submit_successor(chain_client(folder), folder, chain, job_id, program, retry=next_try > 0)
                )
                log.info("job %s will take over", successor)
            except HpkError as error:
                log.warning("no successor yet: %s", error)
                next_try = time.monotonic() + RETRY_SECONDS
        time.sleep(1)
    owner = lease.owner() if lease else None
    if owner and owner.ended == "drain" and job.read_chain(folder) == chain:
        job.abandon(folder)
        job.cancel(folder, "--state=PENDING")


def _wait_for_pods(home: Home, job_id: str) -> None:
    """Packed pods may run in this job's spare room. The next control plane moves them."""
    if job_id in job.hosts(home.cluster):
        log.info("job %s stays until its pods have left", job_id)
        while job_id in job.hosts(home.cluster):
            time.sleep(POD_CHECK_SECONDS)


def _settings(home: Home) -> Settings:
    """A mistake in config.yaml must not end a running cluster at its hand-over."""
    previous = previous_info(home.cluster)
    try:
        handover = read_handover(home.cluster)
        settings = home.settings(defaults=handover.defaults if handover else None)
        if previous:
            check_change(
                previous, settings, "slurm", jobs_may_run=False, has_jobs=lambda: bool(live_jobs(home.cluster))
            )
        return settings
    except HpkError as error:
        if not previous:
            raise
        log.warning("keeping the last settings: %s", error)
        return previous.settings
