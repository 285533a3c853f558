"""Sends the survey of `hpk doctor` to a compute node, and brings back its answer."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hpk.backends.script import render
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.python import PACKAGE, python_command
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings
from hpk.controlplane.job import listed
from hpk.controlplane.ready import last_lines
from hpk.controlplane.survey import ANSWER, QUESTION, Answer, Question
from hpk.core.request.job import JobRequest, default_flags
from hpk.model.flags import Flags, flag_words, merge_flags
from hpk.slurm import commands
from hpk.state.files import read_record, remove_tree, write_record
from hpk.state.layout import PodFolder

SIZE: Flags = {"nodes": "1", "ntasks": "1", "mem": "512M", "time": "5"}
FILE_LAG = 15  # how long the answer may take to appear here once the job has ended


class VisitError(HpkError):
    def __init__(self, topic: str, message: str, advice: str) -> None:
        super().__init__(message)
        self.topic, self.advice = topic, advice


@frozen
class Visit:
    settings: Settings
    tools: Path
    shared: Sequence[Path]  # the first holds the job's files
    addresses: tuple[str, ...]
    flags: Flags | None  # None runs the survey on this host
    timeout: float
    tell: Callable[[str], None]

    def make(self) -> tuple[Answer, list[str]]:
        """The answer, and this host's addresses that the node reached."""
        token = f".hpk-doctor-{os.urandom(8).hex()}"
        folder = PodFolder(self.shared[0] / token)
        with contextlib.ExitStack() as cleanup:
            for place in self.shared:
                place.mkdir(mode=0o700, parents=True, exist_ok=True)
                (place / token).mkdir(mode=0o700)
                cleanup.callback(remove_tree, place / token)
            # It says nothing to anyone. The node's connections wait in its queue, to be told by the token.
            listener = cleanup.enter_context(socket.create_server(("", 0)))
            trial = tuple(python_command("hpk.podnet.trial"))
            places, port = tuple(map(str, self.shared)), listener.getsockname()[1]
            write_record(folder.root / QUESTION, Question(str(self.tools), places, token, self.addresses, port, trial))
            folder.script.write_text(self._script(folder))
            if self.flags is None:
                subprocess.run(["bash", folder.script], env=commands.clean_environment(), timeout=self.timeout)
            else:
                self._run_job(folder, self.flags)
            return _answer(folder), _reached(listener, token)

    def _script(self, folder: PodFolder) -> str:
        template = PACKAGE / "templates/doctor.sh.j2"
        runtime = self.settings.runtime.model_copy(update={"template": template})
        settings = self.settings.model_copy(update={"runtime": runtime})
        needed: dict[str, Any] = {"settings": settings, "tools": self.tools}  # no cluster runs; a script needs no more
        return render(folder, ClusterInfo.model_construct(**needed), JobRequest("hpk-doctor"), step=False)

    def _run_job(self, folder: PodFolder, flags: Flags) -> None:
        ours: Flags = {"job-name": "hpk-doctor", "output": "/dev/null", "chdir": "/", "parsable": None}
        words = flag_words(merge_flags(SIZE, default_flags(self.settings.slurm), flags) | ours)
        submitted = commands.run_now(["sbatch", *words, str(folder.script)])
        if not submitted.ok:
            advice = "Check the flags. The site may want slurm.account, slurm.partition or slurm.qos to be set."
            raise VisitError("Slurm", f"sbatch failed: {submitted.complaint}", advice)
        job = (submitted.out.split() or ["?"])[-1].partition(";")[0]
        try:
            self._await_job(folder, job)
        finally:
            if not folder.exit.exists():
                commands.run_now(["scancel", job], timeout=20)

    def _await_job(self, folder: PodFolder, job: str) -> None:
        start, pause, said = time.monotonic(), 3.0, ""
        next_look, ended = start + pause, 0.0
        while "exit" not in os.listdir(folder.root) and not (ended and time.monotonic() > ended + FILE_LAG):
            if time.monotonic() > start + self.timeout and not ended:
                advice = "Try a quicker partition, as in `hpk doctor --partition=debug`, or a longer --timeout."
                raise VisitError("Slurm", f"job {job} did not finish in time: {said or 'no answer'}", advice)
            if time.monotonic() > next_look and not ended:
                state = listed(job, "%T %R")
                if state == "":
                    ended = time.monotonic()
                elif state and state != said:
                    said = state
                    self.tell(f"job {job}: {said}")
                pause = min(pause * 1.5, 30)
                next_look = time.monotonic() + pause
            time.sleep(0.2)


def _answer(folder: PodFolder) -> Answer:
    if answer := read_record(folder.root / ANSWER, Answer):
        return answer
    if not folder.output.exists():
        advice = "Set HPK_HOME to a folder that login and compute nodes share, and that jobs may write to."
        raise VisitError("Shared folders", f"the job could not write to {folder.root.parent}", advice)
    advice = "Check runtime.prologue and runtime.scratch, and that hpk and its Python are on a shared filesystem."
    raise VisitError("Batch script", "; ".join(last_lines(folder.output, 3)) or "it ended without a word", advice)


def _reached(listener: socket.socket, token: str) -> list[str]:
    reached = []
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(200):
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                if connection.recv(100, socket.MSG_DONTWAIT) == token.encode():
                    reached.append(connection.getsockname()[0])
    return reached
