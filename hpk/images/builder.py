"""Runs convert.py, as a child process or as a Slurm job, to turn an image's layers into a file of the store."""

import asyncio
import contextlib
import hashlib
import json
import math
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.python import module_command
from hpk.base.tasks import now
from hpk.base.threads import in_thread
from hpk.config.settings import Settings
from hpk.core.request.forms import site_flags
from hpk.core.request.job import default_flags, max_time
from hpk.images import sif
from hpk.images.catalog import Catalog
from hpk.images.convert import Recipe
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.model.flags import FlagError, Flags, merge_flags, parse_flags
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.open import open_client
from hpk.slurm.replies import Row
from hpk.state.files import write_record

_CHILDREN = 2  # at once; each takes some 200 MB on the login node
_JOB: Flags = {"nodes": "1", "ntasks": "1", "cpus-per-task": "2", "mem": "2G"}
_USUAL_TIME = 3600
_LONGEST_JOB = 2 * 86400  # seconds, queueing included


class Builder:
    def __init__(self, catalog: Catalog, sqfstar: Path, settings: Settings) -> None:
        self._catalog, self._sqfstar, self._settings = catalog, sqfstar, settings
        self._children = asyncio.Semaphore(_CHILDREN)

    def key(self, config: bytes) -> str:
        """The configuration lists the layers' digests, which the conversion checks, so it fixes the whole image."""
        return f"{hashlib.sha256(config).hexdigest()}-{self._settings.images.compression}"

    def has(self, key: str) -> bool:
        """Whether the file is there. One that was cut short is deleted, so that it is built again."""
        try:
            sif.read(self._catalog.file(key))
        except FileNotFoundError:
            return False
        except PullError:
            self._catalog.delete(str(self._catalog.file(key)))
            return False
        self._catalog.mark_used(str(self._catalog.file(key)))
        return True

    async def build(self, config: bytes, layers: Sequence[Layer], workshop: Path, *, owners: bool = True) -> None:
        images, attempt = self._settings.images, workshop / f"attempt-{os.urandom(4).hex()}"
        recipe, draft, log = (attempt.with_suffix(suffix) for suffix in (".json", ".sif", ".log"))
        script = f"exec {shlex.join(module_command('hpk.images.convert', recipe))} 2>{shlex.quote(str(log))}"
        instructions = Recipe(
            layers=tuple(layers),
            config=json.dumps(json.loads(config).get("config") or {}),
            architecture=images.wanted_architecture,
            compression=images.compression,
            max_size=images.max_size,
            sqfstar=str(self._sqfstar),
            output=str(draft),
            owners=owners,
        )
        try:
            await in_thread(write_record, recipe, instructions)
            if failure := await (self._run_job(script, draft) if images.convert_as_job else self._run_child(script)):
                raise PullError(await in_thread(_last_line, log) or failure)
            await in_thread(self._catalog.publish, draft, self.key(config))
        finally:
            for path in (recipe, draft, log):
                await in_thread(path.unlink, missing_ok=True)

    async def _run_child(self, script: str) -> str:
        """Returns what went wrong, if anything. The shell opens the log and loads Python, since either may stall."""
        async with self._children:
            child = await asyncio.create_subprocess_exec("/bin/sh", "-c", script, stdin=subprocess.DEVNULL)
            try:
                code = await child.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
        if code < 0:
            return f"signal {-code} ended its conversion; if this node has limits, set images.convert_as_job=true"
        return f"its conversion ended with {code}; is the disk or quota full?" if code else ""

    async def _run_job(self, script: str, draft: Path) -> str:
        """Returns what went wrong, if anything."""
        slurm = await in_thread(open_client, self._settings.slurm)  # The first client imports a module.
        name = f"hpk-image-{os.urandom(4).hex()}"
        try:
            flags = job_flags(
                self._settings, await slurm.site() or Site(), parse_flags(self._settings.images.convert_flags)
            )
        except FlagError as error:
            return f"its conversion job has bad flags (see images.convert_flags): {error}"
        ended = None
        try:
            reply = await slurm.submit_once(script, flags | {"job-name": name, "output": "/dev/null"}, name)
            ended = await _await_end(slurm, reply.text) if reply.kind == "accepted" else None
        finally:
            if not ended:
                await open_client(self._settings.slurm, timeout=10).cancel_named(name)
        if ended and ended.state in ("COMPLETED", ""):
            with contextlib.suppress(PullError, FileNotFoundError):  # If Slurm has forgotten the job, the file tells.
                await in_thread(sif.read, draft)
                return ""
        outcome = f"ended as {ended.state or 'unknown'}" if ended else "did not end in time"
        why = f"job {reply.text} {outcome}" if reply.kind == "accepted" else reply.text
        return f"its conversion job failed (see images.convert_flags): {why}"


def job_flags(settings: Settings, site: Site, *wanted: Flags) -> Flags:
    """For a job that converts or builds an image."""
    general = {name: value for name, value in default_flags(settings.slurm).items() if name != "time"}
    flags = site_flags(merge_flags(general, _JOB, *wanted), settings.slurm, site)
    # slurm.time is lower than this where the site's filter allows less than the partition does.
    seconds = min(_USUAL_TIME, max_time(flags, site) or _USUAL_TIME, max(settings.slurm.time, 600))
    return {"time": str(math.ceil(seconds / 60))} | flags


async def _await_end(slurm: Slurm, job_id: str) -> Row | None:
    deadline, pauses = now() + _LONGEST_JOB, Backoff(1, 30, 1.5)
    while now() < deadline:
        await asyncio.sleep(pauses.next())
        if isinstance(row := await slurm.job(job_id), Row) and row.over:
            return row
    return None


def _last_line(log: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return log.read_text(errors="replace").strip().rpartition("\n")[2][:1000]
    return ""
