"""`hpk run`."""

import asyncio
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

import click

from hpk.base.errors import HpkError
from hpk.cli.env import variables
from hpk.cli.manifests import Source, apply, source_of
from hpk.cli.options import set_option
from hpk.cli.pod_logs import PodLogs
from hpk.cli.ui import step
from hpk.commands.home import Home, check_files
from hpk.commands.launch import ensure_tools, start_options
from hpk.commands.progress import warn
from hpk.config.cluster import ClusterInfo
from hpk.controlplane import sweeper, temporary
from hpk.controlplane.owner import StopRequest
from hpk.controlplane.start import start
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-f", "--filename", "manifests", multiple=True, metavar="MANIFEST", help="A file or folder; - is stdin.")
@set_option
@click.argument("program", nargs=-1, metavar="[-- COMMAND]")
def command(manifests: tuple[str, ...], assignments: tuple[str, ...], program: tuple[str, ...]) -> None:
    """Run manifests or a command in a temporary cluster.

    Use it inside sbatch, salloc or srun. It applies the manifests. With a command, it runs that with KUBECONFIG and
    kubectl set. Without one, it waits for the manifests' pods and Jobs, and prints their logs. It returns their exit
    status, and removes the cluster.
    Values given with --set are not remembered.
    """
    if not manifests and not program:
        raise click.UsageError("Give a manifest with -f, or a command after --.")
    job_id = os.environ.get("SLURM_JOB_ID", "").strip()
    if not job_id:
        raise HpkError("`hpk run` needs an allocation: run it inside sbatch, salloc or srun, or use `hpk up`")
    sources = [source_of(manifest) for manifest in manifests]
    home = Home.find()
    settings = home.settings(assignments)
    check_files(settings)
    home.create()
    ensure_tools(home)
    folder = temporary.new_folder(home.root / "runs", job_id)
    run, logs = _Run(folder, sources, program), PodLogs(folder, settings.pods)
    for number in SIGNALS:
        signal.signal(number, run.interrupt)
    if "SLURMD_NODENAME" not in os.environ:
        threading.Thread(target=_end_with, args=(job_id,), daemon=True).start()
    with sweeper.standing_by(folder, job_id):
        try:
            wish = start_options(home, settings, "allocation")
            status = asyncio.run(run.carry_out(start(folder, wish, request=StopRequest()), logs))
        except (asyncio.CancelledError, HpkError):
            if not run.signal:
                raise
        finally:
            try:
                logs.finish(patient=not run.signal)
            finally:
                temporary.dispose(folder, run.out_of_time)
    sys.exit(128 + run.signal if run.signal else status)


def _end_with(job_id: str) -> None:
    """salloc's command runs outside the job, and gets no signal when that ends."""
    temporary.await_end(job_id)
    warn(f"job {job_id} has ended")
    os.kill(os.getpid(), signal.SIGTERM)


class _Run:
    def __init__(self, folder: ClusterFolder, sources: Sequence[Source], program: Sequence[str]) -> None:
        self._folder, self._sources, self._program = folder, sources, program
        self.signal = 0
        self._deadline = math.inf
        self._task: asyncio.Task[object] | None = None

    def interrupt(self, number: int, _: object) -> None:
        first, self.signal = not self.signal, self.signal or number
        if number == signal.SIGTERM:
            self._deadline = min(self._deadline, time.monotonic() + temporary.PATIENCE)
        if first and self._task and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    async def carry_out(self, info: ClusterInfo, logs: PodLogs) -> int:
        # Imported only now, while the API server starts.
        from hpk.controlplane.outcome import Outcome, can_end
        from hpk.controlplane.ready import Readiness
        from hpk.kube.api import Api

        self._task = asyncio.current_task()
        if self.signal:
            raise asyncio.CancelledError
        tools = Tools(info.tools)
        environment = {**os.environ, **variables(self._folder, tools), "KUBECACHEDIR": str(info.sockets / "cache")}
        async with Api(self._folder.kubeconfig) as api:
            ready = Readiness(self._folder, info, api)
            with step(f"Starting a cluster in job {os.environ['SLURM_JOB_ID']}"):
                await ready.api_server()
                await ready.controllers()
                await ready.dns()
                await ready.node()
            if self._program:
                await ready.controller_manager()
            applied = []
            if self._sources:
                arguments = tools.program("kubectl"), self._sources, info.sockets, environment
                try:
                    applied = await apply(*arguments)
                except HpkError:  # pods in a new namespace need the controller manager, which is the last to start
                    await ready.controller_manager()
                    applied = await apply(*arguments)
            if self._program:
                return await _execute(self._program, environment)
            awaited = list(filter(can_end, applied))
            if not awaited:
                warn("the manifests hold no Job and no pod that can end (restartPolicy); running until cancelled")
            return await Outcome(api, awaited, warn, logs.observe).wait(ready.check_components)


async def _execute(program: Sequence[str], environment: dict[str, str]) -> int:
    try:
        process = await asyncio.create_subprocess_exec(*program, env=environment)
    except OSError as error:
        warn(f"cannot run {program[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), 5)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    return 128 - status if status < 0 else status
