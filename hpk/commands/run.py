"""`hpk run`: starts a temporary cluster inside an allocation, runs manifests or a program in it, and removes it.

outcome.py decides when the manifests have ended, and hpk.controlplane.temporary removes the state folder.
"""

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.env import variables
from hpk.commands.home import Home, check_files
from hpk.commands.launch import ensure_tools, start_options
from hpk.commands.progress import note, relay, step, warn
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import PodSettings
from hpk.controlplane import sweeper, temporary
from hpk.controlplane.lease import StopRequest
from hpk.controlplane.start import start
from hpk.core.codecs.logs import STDERR
from hpk.state.layout import ClusterFolder
from hpk.state.logs import LogFiles, LogReader
from hpk.tools.paths import Tools

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
MAX_PIPED = 64 << 20
Source = str | bytes  # a path or a URL for kubectl, or the content of a pipe, which can be read only once


def run_temporary(manifests: Sequence[str], assignments: Sequence[str], program: Sequence[str]) -> int:
    """Returns the exit status."""
    job_id = os.environ.get("SLURM_JOB_ID", "").strip()
    if not job_id:
        raise HpkError("`hpk run` needs an allocation: run it inside sbatch, salloc or srun, or use `hpk up`")
    sources = [source_of(manifest) for manifest in manifests]
    home = Home.find()
    settings = home.settings(assignments)
    check_files(settings)
    home.create()
    ensure_tools(home, settings)
    folder = temporary.new_folder(home.runs, job_id)
    run, logs = _Run(folder, sources, program), PodLogs(folder, settings.pods)
    for number in SIGNALS:
        signal.signal(number, run.interrupt)
    if "SLURMD_NODENAME" not in os.environ:
        threading.Thread(target=_end_with, args=(job_id,), daemon=True).start()
    with sweeper.standing_by(folder, job_id):
        try:
            info = start(folder, start_options(home, settings, "allocation"), request=StopRequest())
            status = asyncio.run(run.carry_out(info, logs))
        except (asyncio.CancelledError, HpkError):
            if not run.signal:
                raise
        finally:
            try:
                logs.finish(patient=not run.signal)
            finally:
                temporary.dispose(folder, run.out_of_time)
    return 128 + run.signal if run.signal else status


def _end_with(job_id: str) -> None:
    """salloc's command runs outside the job, and gets no signal when that ends."""
    temporary.await_end(job_id)
    warn(f"job {job_id} has ended")
    os.kill(os.getpid(), signal.SIGTERM)


class PodLogs:
    """Prints the pods' logs, which are removed with the cluster. It reads their files, which outlast the API."""

    def __init__(self, folder: ClusterFolder, settings: PodSettings) -> None:
        self._folder, self._settings = folder, settings
        self._unprinted: dict[str, Json] = {}
        self._printed: set[str] = set()

    def observe(self, pod: Json) -> None:
        """Each pod's logs are printed in one piece, once it has ended."""
        uid = pod["metadata"]["uid"]
        if uid not in self._printed:
            self._unprinted[uid] = pod
            if pod["status"]["phase"] in ("Succeeded", "Failed") and self._have_arrived(pod):
                self._print(uid)

    def finish(self, *, patient: bool) -> None:
        """Print the rest. What another node wrote can take a while to show here."""
        deadline = time.monotonic() + (min(self._settings.file_lag, 30) if patient else 0)
        for uid, pod in list(self._unprinted.items()):
            while not self._have_arrived(pod) and self._folder.pod(uid).root.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            self._print(uid)

    def _have_arrived(self, pod: Json) -> bool:
        clean_ends = ("Completed", "Error")  # a container that was lost with its agent never ends its log
        return all(
            files.ended()
            for entry, files in self._containers(pod)
            if entry["state"].get("terminated", {}).get("reason") in clean_ends
        )

    def _print(self, uid: str) -> None:
        pod = self._unprinted.pop(uid)
        self._printed.add(uid)
        for entry, files in self._containers(pod):
            for first in files.numbers()[:1]:
                note(f"==> {pod['metadata']['name']}/{entry['name']} <==")
                with contextlib.closing(LogReader(files, first, 0)) as reader:
                    while pieces := reader.read(last_try=True):
                        for piece in pieces:
                            relay(piece.data, to_stderr=piece.kind == STDERR)

    def _containers(self, pod: Json) -> Iterator[tuple[Json, LogFiles]]:
        folder = self._folder.pod(pod["metadata"]["uid"])
        for entry in (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())):
            # The id ends with the run's number, which the restart count of a pod that has continued may fall short of.
            attempt = int(entry.get("containerID", "").rpartition("-")[2] or entry["restartCount"])
            yield entry, LogFiles(folder, entry["name"], attempt, self._settings.log_files)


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
        # These are slow to import, so that is done while the API server starts.
        from hpk.commands.outcome import RunFollower, can_end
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
            return await RunFollower(api, awaited, warn, logs.observe).wait(ready.check_components)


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


def source_of(manifest: str) -> Source:
    path = manifest if os.path.exists(manifest) else os.path.expanduser(manifest.strip())
    if "://" in path or os.path.isfile(path) or os.path.isdir(path):
        return path
    if path != "-" and not os.path.exists(path):
        raise HpkError(f"there is no manifest {path}")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as pipe:
        content: bytes = pipe.read(MAX_PIPED + 1)
    if len(content) > MAX_PIPED:
        raise HpkError(f"the manifest {path} is larger than {MAX_PIPED >> 20} MiB")
    return content


async def apply(kubectl: Path, sources: Sequence[Source], scratch: Path, environment: dict[str, str]) -> list[Json]:
    """Returns the objects as they were stored."""
    argv = [str(kubectl), "apply", "--output=json", *_file_flags(sources, scratch)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, env=environment, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate()
    if process.returncode:
        raise HpkError(f"cannot apply the manifests: {errors.decode(errors='replace').strip()}")
    relay(errors, to_stderr=True)
    applied = json.loads(output)
    return list(applied["items"]) if applied["kind"] == "List" else [applied]


def _file_flags(sources: Sequence[Source], scratch: Path) -> Iterator[str]:
    for number, source in enumerate(sources):
        path = source if isinstance(source, str) else str(scratch / f"manifest-{number}.yaml")
        if isinstance(source, bytes):
            Path(path).write_bytes(source)
        quoted = path.replace('"', '""')  # kubectl splits the value at commas, unless it is quoted as in CSV
        yield f'--filename="{quoted}"'
