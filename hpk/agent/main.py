"""The agent's start and end: take the pod's lock, run it, and leave the last report."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from hpk.agent.pod import Pod
from hpk.agent.runtime.node.scratch import BatchScript
from hpk.agent.standby import stand_by
from hpk.agent.uplink import Reporter, Uplink
from hpk.base.errors import HpkError
from hpk.base.shortage import RETRY_SECONDS, short_of_tasks
from hpk.core.lifecycle.result import job_status
from hpk.model.cause import Cause
from hpk.model.plan import Plan
from hpk.model.report import CONTINUING, TERMINATED, TIME_LIMIT, Report
from hpk.model.variables import JobVariables, job_variables
from hpk.state.files import read_record, write_record
from hpk.state.layout import PodFolder

TWIN = 75  # the exit status when another job has the pod
PLAN_WAIT = 120  # for a shared filesystem to show the plan on this node
TASKS_WAIT = 60  # for the user to have the tasks that the batch script needs to clear up
ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, *ENDING)


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until the loop can handle them.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each peer on the pod network needs one.
    folder, scratch = PodFolder(Path(sys.argv[1])), Path(sys.argv[2])
    job = job_variables()
    try:
        plan = _wait_for_plan(folder)
        if not _take_lock(folder, job.job_id):
            os._exit(TWIN)
    except (HpkError, OSError) as error:
        sys.exit(f"hpk: {error}")
    script = BatchScript(scratch)
    status = asyncio.new_event_loop().run_until_complete(_run(folder, scratch, plan, job, script))
    deadline = time.monotonic() + TASKS_WAIT
    while short_of_tasks() and time.monotonic() < deadline:  # bash gives up on a fork after 15 s.
        time.sleep(RETRY_SECONDS)
    if status and not script.leave_result(status):
        os._exit(1 if status == TWIN else status)
    os._exit(0)  # The end of PID 1 ends all else, and tidying the interpreter would only delay the job's end.


def _wait_for_plan(folder: PodFolder) -> Plan:
    deadline = time.monotonic() + PLAN_WAIT
    while True:
        try:
            if plan := read_record(folder.plan, Plan):
                return plan
            problem = HpkError(f"{folder.plan} is missing; is the state folder on a filesystem that this node shares?")
        except HpkError as error:
            problem = error
        if time.monotonic() > deadline or signal.sigpending().intersection(ENDING):
            raise problem
        time.sleep(0.2)


def _take_lock(folder: PodFolder, job_id: str) -> bool:
    """Of all jobs for one pod, requeued ones included, only the first gets True."""
    try:
        descriptor = os.open(folder.lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    try:
        with open(descriptor, "w") as file:
            file.write(job_id)
    except OSError as error:  # The lock is held all the same, since the file exists.
        print(f"hpk: cannot write {folder.lock}: {error.strerror}", file=sys.stderr)
    return True


async def _stand_by(folder: PodFolder, plan: Plan, script: BatchScript) -> Plan:
    interrupted, loop = asyncio.Event(), asyncio.get_running_loop()

    def signalled(number: signal.Signals) -> None:
        if number not in (signal.SIGUSR1, signal.SIGCONT):
            interrupted.set()

    _handle_signals(loop, script, signalled)
    return await stand_by(folder, plan, interrupted)


def _handle_signals(
    loop: asyncio.AbstractEventLoop, script: BatchScript, signalled: Callable[[signal.Signals], None]
) -> None:
    for number in SIGNALS:
        loop.add_signal_handler(number, signalled, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    script.relay_signals(loop, signalled)


def _end_of_job(plan: Plan, job: JobVariables, began: float) -> int:
    """In seconds since the epoch, or 0 if there is no limit. Slurm has had its own variable since 23.02."""
    if plan.ends_at or "." in job.job_id or not plan.time_limit:
        return int(plan.ends_at)
    given = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(given) if given.isdecimal() else int(began + plan.time_limit)


async def _run(folder: PodFolder, scratch: Path, plan: Plan, job: JobVariables, script: BatchScript) -> int:
    """Return the status for the job."""
    began = time.time()
    if plan.standby_until and (plan := await _stand_by(folder, plan, script)).standby_until and not plan.stop:
        # The kubelet may have just made this term the current one. It must then see that nothing has run.
        failure = Cause(CONTINUING, f"Job {job.job_id} ended before it could take the pod up.")
        with contextlib.suppress(OSError):
            write_record(
                folder.report, Report(1, job.job_id, job.node, began, term=plan.term, failure=failure, finished=True)
            )
        return 0
    uplink = Uplink(folder, plan)
    reporter = Reporter(folder, uplink.link, job.job_id, job.node, plan.term, _end_of_job(plan, job, began))
    pod = Pod(folder, scratch, uplink, reporter)

    def signalled(number: signal.Signals) -> None:
        if number == signal.SIGUSR1:
            uplink.poll_soon()
        elif number == signal.SIGUSR2:
            pod.stop(Cause(TIME_LIMIT, f"Job {job.job_id} reached its time limit."))
        elif number == signal.SIGCONT:
            # Slurm sends SIGCONT before SIGTERM, and a container may get its SIGTERM, and exit, before the agent does.
            pod.doubt()
        else:
            reporter.give_up_soon()
            means = "" if number == signal.SIGTERM else f", with {number.name}"
            pod.stop(Cause(TERMINATED, f"Slurm signalled job {job.job_id} to end{means}."))

    loop = asyncio.get_running_loop()
    _handle_signals(loop, script, signalled)
    if job.warning_at:  # Slurm cannot send its warning to just the agent of a step.
        loop.call_later(job.warning_at - time.time(), signalled, signal.SIGUSR2)

    listening, reporting = asyncio.create_task(uplink.run()), asyncio.create_task(reporter.run())
    await pod.run()
    reporting.cancel()
    report = await reporter.finish(pod.logs_stored())
    listening.cancel()
    try:
        await pod.close()
    except Exception:  # noqa: BLE001 - the pod has its result, which this must not change
        traceback.print_exc()
    return job_status(uplink.plan, report)
