"""The probe job. It runs hpk/controlplane/survey.py on a compute node, with a request and a result in its folder."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpk.backends.script import render
from hpk.base.backoff import Backoff
from hpk.base.frozen import frozen
from hpk.base.python import PACKAGE, python_command
from hpk.commands.doctor.finding import FaultError
from hpk.commands.doctor.trial import NAME, QUICKER
from hpk.commands.progress import detail
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane.ready import last_lines
from hpk.controlplane.survey import REQUEST_FILE, RESULT_FILE, ProbeRequest, ProbeResult
from hpk.core.request.job import JobRequest
from hpk.model.flags import Flags
from hpk.slurm.client import Slurm
from hpk.slurm.commands import clean_environment
from hpk.slurm.replies import Row
from hpk.state.files import read_record, remove_tree, write_record
from hpk.state.layout import PodFolder

SCRATCH = "Scratch space"
FILE_LAG = 15  # how long the result may take to appear here once the job has ended


@frozen
class ProbeJob:
    slurm: Slurm
    settings: Settings
    tools: Path
    shared: Sequence[Path]  # folders that the node must see; the first holds the job's files
    addresses: tuple[str, ...]
    flags: Flags | None  # None runs the survey on this host
    timeout: float

    def run(self) -> tuple[ProbeResult, list[str]]:
        """The result, and this host's addresses that the node reached."""
        token = f".hpk-doctor-{os.urandom(8).hex()}"
        folder = PodFolder(self.shared[0] / token)
        with contextlib.ExitStack() as cleanup:
            for place in self.shared:
                place.mkdir(mode=0o700, parents=True, exist_ok=True)
                (place / token).mkdir(mode=0o700)
                cleanup.callback(remove_tree, place / token)
            # Nothing is sent from here. The node's connections wait in the backlog, and the token identifies them.
            listener = cleanup.enter_context(socket.create_server(("", 0)))
            trial = tuple(python_command("hpk.podnet.trial"))
            places, port = tuple(map(str, self.shared)), listener.getsockname()[1]
            write_record(
                folder.root / REQUEST_FILE, ProbeRequest(str(self.tools), places, token, self.addresses, port, trial)
            )
            folder.script.write_text(self._script(folder))
            if self.flags is None:
                self._run_here(folder)
            else:
                self._run_job(folder, self.flags, token)
            return _result(folder), _reached(listener, token)

    def _script(self, folder: PodFolder) -> str:
        template = PACKAGE / "templates/doctor.sh.j2"
        runtime = self.settings.runtime.model_copy(update={"template": template})
        settings = self.settings.model_copy(update={"runtime": runtime})
        needed: dict[str, Any] = {"settings": settings, "tools": self.tools}  # all that the template reads
        return render(folder, ClusterInfo.model_construct(**needed), JobRequest(NAME), step=False)

    def _run_here(self, folder: PodFolder) -> None:
        with subprocess.Popen(["bash", folder.script], env=clean_environment(), start_new_session=True) as script:
            try:
                script.wait(self.timeout)
            except subprocess.TimeoutExpired:
                advice = "Check runtime.prologue, or give a longer --timeout."
                raise FaultError("Batch script", "it did not finish in time", advice) from None
            finally:
                if script.poll() is None:
                    os.killpg(script.pid, signal.SIGKILL)

    def _run_job(self, folder: PodFolder, flags: Flags, token: str) -> None:
        ours: Flags = {"job-name": NAME, "output": "/dev/null", "chdir": "/"}
        reply = asyncio.run(self.slurm.submit_once(folder.script, flags | ours, token))
        if reply.kind == "doubt":
            raise FaultError("Slurm", f"sbatch failed: {reply.text}", "Try later, or ask the site.")
        if reply.kind != "accepted":
            advice = "The site may want slurm.account, slurm.partition or slurm.qos to be set. Try `hpk doctor --fix`."
            raise FaultError("Slurm", f"sbatch failed: {reply.text}", advice)
        try:
            self._await_job(folder, reply.text)
        finally:
            if not folder.exit.exists():
                asyncio.run(self.slurm.cancel([reply.text]))

    def _await_job(self, folder: PodFolder, job: str) -> None:
        start, pauses, shown = time.monotonic(), Backoff(3, 30, 1.5), ""
        next_poll, ended = start + pauses.next(), 0.0
        # The folder is listed because an NFS client remembers that a name it has looked up does not exist.
        while folder.exit.name not in os.listdir(folder.root) and not (ended and time.monotonic() > ended + FILE_LAG):
            if time.monotonic() > start + self.timeout and not ended:
                raise FaultError("Slurm", f"job {job} did not finish in time: {shown or 'no answer'}", QUICKER)
            if time.monotonic() > next_poll and not ended:
                row = asyncio.run(self.slurm.job(job))
                if isinstance(row, Row) and row.over:
                    ended = time.monotonic()
                elif isinstance(row, Row) and row.summary != shown:
                    shown = row.summary
                    detail(f"job {job}: {shown}")
                next_poll = time.monotonic() + pauses.next()
            time.sleep(0.2)


def _result(folder: PodFolder) -> ProbeResult:
    if result := read_record(folder.root / RESULT_FILE, ProbeResult):
        return result
    if not folder.output.exists():
        advice = "Set HPK_HOME to a folder that login and compute nodes share, and that jobs may write to."
        raise FaultError("Shared folders", f"the job could not write to {folder.root.parent}", advice)
    lines = last_lines(folder.output, 3)
    own = [line for line in lines if line.startswith("hpk: ") or "runtime.scratch" in line]
    text = "; ".join(own) or "it ended before it had tried the node"
    if "runtime.scratch" in text:
        raise FaultError(SCRATCH, text, "`hpk doctor --fix` looks for a folder that works.")
    advice = "Check runtime.prologue and runtime.scratch, and that hpk and its Python are on a shared filesystem."
    raise FaultError("Batch script", text, advice, "; ".join(line for line in lines if line not in own))


def _reached(listener: socket.socket, token: str) -> list[str]:
    reached = []
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(200):
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                if connection.recv(100, socket.MSG_DONTWAIT) == token.encode():
                    reached.append(connection.getsockname()[0])
    return reached
