"""What each job of `hpk up --as-job` runs: `python -m hpk.cli.control_job HOME TOOLS TOKEN`."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.cli.launch import start_options
from hpk.commands.home import Home
from hpk.config.settings import Settings
from hpk.controlplane import job
from hpk.controlplane.folder import previous_info
from hpk.controlplane.owner import StopRequest, newest_lease
from hpk.controlplane.start import start
from hpk.controlplane.stop import stop

log = logging.getLogger("job")


def serve(home: Home, token: str, job_id: str) -> None:
    folder = home.cluster
    chain = job.read_chain(folder)
    if not chain or chain.token != token:
        log.info("job %s is no longer wanted", job_id)
        return
    last = newest_lease(folder)
    owner = last.owner() if last else None
    request = None
    if last and owner and last.number > chain.after:  # a successor, which inherits the deadline
        request = StopRequest(deadline=(last.stop_request() or StopRequest()).deadline)
        if owner.ended == "drain":
            job.abandon(folder)
            return
    wish = start_options(home, _settings(home), "slurm")
    stop(folder, "keep")
    start(folder, wish, request=request, job=job_id)
    log.info("job %s has the control plane", job_id)
    _stay(home, chain, job_id)


def _stay(home: Home, chain: job.Chain, job_id: str) -> None:
    """Slurm ends the job when this process ends. On SIGTERM, the supervisor gets its own."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    claim, successor, next_try = newest_lease(home.cluster), "", 0.0
    while claim and claim.alive():
        if not successor and time.monotonic() >= next_try and job.read_chain(home.cluster) == chain:
            try:
                successor = job.submit_successor(home.cluster, chain, job_id)
                log.info("job %s will take over", successor)
            except HpkError as error:
                log.warning("no successor yet: %s", error)
                next_try = time.monotonic() + 60
        time.sleep(1)
    owner = claim.owner() if claim else None
    if owner and owner.ended == "drain" and job.read_chain(home.cluster) == chain:
        job.abandon(home.cluster)
        job.cancel(home.cluster, "--state=PENDING")


def _settings(home: Home) -> Settings:
    """A mistake in config.yaml must not end a running cluster at its hand-over."""
    try:
        return home.settings()
    except HpkError as error:
        if not (previous := previous_info(home.cluster)):
            raise
        log.warning("keeping the last settings: %s", error)
        return previous.settings


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        serve(Home(Path(sys.argv[1]), Path(sys.argv[2])), sys.argv[3], os.environ["SLURM_JOB_ID"])
    except HpkError as error:
        sys.exit(f"error: {error}")
