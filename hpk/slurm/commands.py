"""Runs Slurm's programs with a deadline, in an environment that cannot change what they do."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Protocol

from hpk.base.frozen import frozen

TIMEOUT = 60.0
NOT_FOUND, _NOT_EXECUTABLE = 127, 126
# Starting a process blocks until its program is found and loaded, and PATH may name a stalled mount. A thread would
# not help, since Python before 3.11.5 holds its global lock meanwhile. This local program does the search instead.
_ENV = "/usr/bin/env"
_INPUTS = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")
_OF_AN_OUTER_JOB = ("APPTAINER", "SINGULARITY", "PMI_", "PMIX_", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "GPU_DEVICE_ORDINAL")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")  # these say how to reach Slurm
COMPLAINING = re.compile(
    r"\b(?:error|fatal|failed|failure|refused|rejected|denied|invalid|not (?:allowed|permitted|supported))\b",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LONGEST = 1000  # characters that are kept of what a program printed on one stream


@frozen
class Result:
    code: int | None  # None if the program was killed, so that what it did is unknown
    out: str = ""
    err: str = ""

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def complaint(self) -> str:
        """What it printed, on one line. Sites' filters and wrappers complain on either stream."""
        text = "; ".join(filter(None, map(_gist, ("" if self.code is None else self.out, self.err))))
        return text or ("no answer in time" if self.code is None else f"exit status {self.code}")


class Runner(Protocol):
    async def __call__(self, argv: Sequence[str], *, give_up_on: str = "") -> Result: ...


def clean_environment(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment without what would resize a job, filter a listing, or tie a new job to hpk's own."""
    dropped = _INPUTS + _OF_AN_OUTER_JOB
    clean = {name: value for name, value in environment.items() if name in _KEPT or not name.startswith(dropped)}
    if "SLURM_JOB_ID" in environment:
        clean.pop("TMPDIR", None)  # it may be that job's own, on another node
    return clean


async def run(argv: Sequence[str], *, timeout: float = TIMEOUT, give_up_on: str = "") -> Result:
    """Never raises. It ends the program at the deadline, or once its error output matches `give_up_on`."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            _ENV,
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            cwd="/",
            env=clean_environment(),
            start_new_session=True,  # a site's wrapper script is ended together with what it started
        )
    except OSError as error:
        return Result(None, err=f"{argv[0]} could not be started: {error.strerror}")
    assert process.stdout and process.stderr
    out, err, code = bytearray(), bytearray(), None
    reading = asyncio.create_task(_collect(process.stdout, out))
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if await _collect(process.stderr, err, give_up_on.encode()):
                    await reading
                    code = await process.wait()
    finally:
        if code is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(reading, process.wait()), 1)
    errors = err.decode(errors="replace")
    if code in (NOT_FOUND, _NOT_EXECUTABLE) and errors.removeprefix("/usr/bin/").startswith("env: "):
        if code == NOT_FOUND and argv[0] in errors:
            return Result(NOT_FOUND, err=f"{argv[0]} is not on PATH")
        return Result(None, err=f"{argv[0]} could not be started: {errors.rpartition(': ')[2].strip()}")
    return Result(None if code is None or code < 0 else code, out.decode(errors="replace"), errors)


def plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\r", "")


def _gist(output: str) -> str:
    """The output on one line. If it is long, a site's banner gives way to the complaint that it surrounds."""
    lines = [line for line in plain(output).splitlines() if re.search(r"[^\W_]", line.split("error: ", 1)[-1])]
    words = [" ".join(line.split("error: ", 1)[-1].split()) for line in lines]
    text = "; ".join(dict.fromkeys(words))
    if len(text) <= _LONGEST:
        return text
    last = max((place for place, line in enumerate(lines) if COMPLAINING.search(line)), default=len(lines) - 1)
    start = max(min(text.index(words[last]) - _LONGEST // 2, len(text) - _LONGEST), 0)
    return text[start : start + _LONGEST]


async def _collect(stream: asyncio.StreamReader, into: bytearray, stop: bytes = b"") -> bool:
    """True at the end of the stream, and False on meeting `stop`."""
    while data := await stream.read(1 << 16):
        into += data
        if stop and re.search(stop, into):
            return False
    return True
