"""Settings for the batch script and the parent container."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from hpk.config.base import Section


def _lines(value: object) -> object:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _program(value: str) -> str:
    return os.path.abspath(os.path.expanduser(os.path.expandvars(value))) if "/" in value else value


def _node_folder(value: str) -> str:
    if value and not value.startswith(("/", "$", "~")):
        raise ValueError(f"{value!r} is relative; write it like /local/$USER or $SLURM_TMPDIR")
    return os.path.expanduser(value)


class RuntimeSettings(Section):
    prologue: Annotated[str, BeforeValidator(_lines)] = ""
    """Shell commands that each job runs first, such as `module load apptainer`."""
    apptainer: Annotated[str, AfterValidator(_program)] = ""
    """The site's own `apptainer` or `singularity`, by name or path, to use in the place of the one in the tools."""
    template: Path | None = None
    """A Jinja template that replaces hpk's batch script."""
    scratch: Annotated[str, AfterValidator(_node_folder)] = ""
    """A node-local folder for writable layers and emptyDirs. `$NAME` is expanded in the job.
    If empty: `$SLURM_TMPDIR`, else `$TMPDIR`, else `/tmp`."""
    parent: Literal["auto", "apptainer", "unshare", "none"] = "auto"
    """What holds a pod's namespaces. `auto` is `apptainer` for a job and `unshare` for a step.
    A node without user namespaces always gets `none`."""
