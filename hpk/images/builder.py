"""Has layers converted into a file of the store, by a child process or by a Slurm job."""

import asyncio
import contextlib
import hashlib
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hpk.base.python import module_command
from hpk.config.settings import Settings
from hpk.images import sif
from hpk.images.catalog import Catalog
from hpk.images.convert import Recipe
from hpk.images.errors import PullError
from hpk.images.flatten import Layer
from hpk.model.flags import Flags, flag_words, merge_flags, parse_flags
from hpk.slurm import commands
from hpk.state.files import write_record

_CHILDREN = 2  # at once; each takes some 200 MB on the login node
_JOB: Flags = {"nodes": "1", "ntasks": "1", "cpus-per-task": "2", "mem": "2G", "time": "60"}
_LONGEST_JOB = 2 * 86400  # seconds, queueing included


class Builder:
    def __init__(self, catalog: Catalog, sqfstar: Path, settings: Settings) -> None:
        self._catalog, self._sqfstar, self._settings = catalog, sqfstar, settings
        self._children = asyncio.Semaphore(_CHILDREN)

    def key(self, config: bytes) -> str:
        """The configuration lists the layers' digests, which the conversion checks, so it fixes the whole image."""
        return f"{hashlib.sha256(config).hexdigest()}-{self._settings.images.compression}"

    def has(self, key: str) -> bool:
        """A file that was cut short is deleted, so that it is built again."""
        try:
            sif.read(self._catalog.file(key))
        except FileNotFoundError:
            return False
        except PullError:
            self._catalog.delete(str(self._catalog.file(key)))
            return False
        self._catalog.mark_used(str(self._catalog.file(key)))
        return True

    async def build(self, config: bytes, layers: Sequence[Layer], workshop: Path) -> None:
        images, attempt = self._settings.images, workshop / f"attempt-{os.urandom(4).hex()}"
        recipe, draft, log = (attempt.with_suffix(suffix) for suffix in (".json", ".sif", ".log"))
        command = list(module_command("hpk.images.convert", recipe))
        try:
            write_record(
                recipe,
                Recipe(
                    layers=tuple(layers),
                    config=json.dumps(json.loads(config).get("config") or {}),
                    architecture=images.wanted_architecture,
                    compression=images.compression,
                    max_size=images.max_size,
                    sqfstar=str(self._sqfstar),
                    output=str(draft),
                ),
            )
            if failure := await (self._run_job if images.convert_as_job else self._run_child)(command, log):
                raise PullError(_last_line(log) or failure)
            self._catalog.publish(draft, self.key(config))
        finally:
            for path in (recipe, draft, log):
                path.unlink(missing_ok=True)

    async def _run_child(self, command: list[str], log: Path) -> str:
        """What went wrong, if anything."""
        async with self._children:
            with log.open("wb") as errors:
                child = await asyncio.create_subprocess_exec(*command, stdin=subprocess.DEVNULL, stderr=errors)
            try:
                code = await child.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
        if code < 0:
            return f"signal {-code} ended its conversion; if this node has limits, set images.convert_as_job=true"
        return f"its conversion ended with {code}; is the disk or quota full?" if code else ""

    async def _run_job(self, command: list[str], log: Path) -> str:
        slurm, name = self._settings.slurm, f"hpk-image-{os.urandom(4).hex()}"
        site = {"account": slurm.account, "partition": slurm.partition, "qos": slurm.qos}
        flags = merge_flags(
            {flag: value for flag, value in site.items() if value},
            parse_flags(slurm.flags),
            _JOB,
            parse_flags(self._settings.images.convert_flags),
            {"job-name": name, "output": "/dev/null", "no-requeue": None, "wait": None},
            {"wrap": f"exec {shlex.join(command)} 2>{shlex.quote(str(log))}"},
        )
        result = commands.Result(None)
        try:
            result = await commands.run(["sbatch", *flag_words(flags)], timeout=_LONGEST_JOB)
        finally:
            if not result.ok:  # sbatch may have ended before its job
                await commands.run(["scancel", f"--user={os.getuid()}", f"--name={name}"], timeout=10)
        return "" if result.ok else f"its conversion job failed (see images.convert_flags): {result.complaint}"


def _last_line(log: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return log.read_text(errors="replace").strip().rpartition("\n")[2][:1000]
    return ""
