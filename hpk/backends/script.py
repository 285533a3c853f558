"""Renders the batch script of a pod or a pool. Slurm's flags are not in it: they go on the command line."""

import errno
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from hpk.backends.record import JobRecord, store_job
from hpk.base import subids
from hpk.base.errors import HpkError
from hpk.base.python import PACKAGE, python_command
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.core.request.parallel import is_parallel
from hpk.model.plan import Plan
from hpk.slurm import srun
from hpk.slurm.allocation import Allocation
from hpk.state.bundles import current_bundle
from hpk.state.files import read_record, write_atomically
from hpk.state.layout import PodFolder, PoolFolder
from hpk.tools.paths import Tools

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)


class Shell(str):
    """Text that is already shell code. Every other value is quoted."""


def write_job(folder: PodFolder, info: ClusterInfo, request: JobRequest, record: JobRecord) -> bool:
    """Write all that must be on disk before sbatch or srun runs. Blocks, and raises OSError or HpkError."""
    if isinstance(folder, PoolFolder):
        write_runners(folder, info)
        script = folder.runners.read_text()
    else:
        script = render(folder, info, request, step=bool(record.pool), bundle=current_bundle(folder.cluster))
    write_atomically(folder.script, script.encode(), mode=0o700)
    store_job(folder, record)
    return True


def write_runners(
    folder: PoolFolder,
    info: ClusterInfo,
    host: Allocation | None = None,
    cluster_flags: Sequence[str] = (),
    *,
    ends_idle: bool = True,
) -> None:
    """`host` is the job that gets the runners, if that is not the one whose batch script this is."""
    values = {
        "cluster": folder.cluster.root,
        "pool": folder.root,
        "patience": info.settings.pools.idle + 90 if ends_idle else 0,
    }
    arrays = {
        "runner": python_command("hpk.agent.runner.main", current_bundle(folder.cluster)),
        "srun": ["srun", *([*cluster_flags, f"--jobid={host.job_id}"] if host else []), *srun.for_runner()],
        "nodes": [each.node for each in host.nodes] if host else [],
    }
    lines = [
        "#!/usr/bin/env bash",
        "set +o errexit +o nounset +o noclobber +o noglob +o pipefail +o posix +o monitor +o allexport",
        "export -n SHELLOPTS BASHOPTS",
        *(f"{name}={_quoted(value)}" for name, value in values.items()),
        *(f"{name}=({_quoted(words)})" for name, words in arrays.items()),
        (PACKAGE / "templates/runners.sh").read_text(),
    ]
    write_atomically(folder.runners, "\n".join(lines).encode(errors="surrogateescape"))
    folder.nodes.mkdir(mode=0o700, exist_ok=True)


def write_forker(folder: PoolFolder, info: ClusterInfo) -> Path:
    """The script is named for its text, by which a runner knows that its forker is out of date."""
    bundle = current_bundle(folder.cluster)
    values = _values(info, "", step=True, bundle=bundle) | {
        "pod_folder": Shell('"$1"'),
        "agent": python_command("hpk.agent.runner.forker", bundle),
    }
    text = _environment().get_template("forker.sh.j2").render(values).encode()
    path = folder.root / f"forker-{hashlib.sha256(text).hexdigest()[:12]}.sh"
    if not path.exists():
        write_atomically(path, text)
    return path


def render(folder: PodFolder, info: ClusterInfo, request: JobRequest, *, step: bool, bundle: Path | None = None) -> str:
    """`step` is for a pod in a pool or an allocation. Raises HpkError if the site's template is faulty."""
    settings, plan = info.settings.runtime, read_record(folder.plan, Plan)
    cni = plan.network.cni if plan and plan.network.mode == "cni" and info.settings.network.cni else ""
    values = _values(info, cni, step=step, bundle=bundle) | {
        "pod_folder": folder.root,
        "job": request,
        "many_users": subids.command(bundle) if plan and plan.many_users else [],
        "launcher": python_command("hpk.agent.runtime.mpi.launcher", bundle) if is_parallel(request) else [],
    }
    try:
        return _template(settings.template).render(values)
    except (jinja2.TemplateError, OSError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO):
            raise  # The filesystem is at fault and not the template, so the pod must wait rather than fail.
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise HpkError(f"cannot use runtime.template ({settings.template}{line}): {error}") from error


def _values(info: ClusterInfo, cni: str, *, step: bool, bundle: Path | None) -> dict[str, object]:
    """Those that do not depend on the pod."""
    settings, tools = info.settings.runtime, Tools(info.tools)
    parent = "apptainer" if cni else settings.parent
    if parent == "auto":
        parent = "unshare" if step else "apptainer"
    site_apptainer = settings.apptainer or ("apptainer" if cni else "")  # Only a setuid one can join a network.
    if site_apptainer:
        environment = Shell('LD_LIBRARY_PATH="$HPK_LIBRARY_PATH"')
    else:
        environment = Shell(f'PATH={shlex.quote(str(tools.runtime_bin))}:"$PATH"')
    return {
        "step": step,
        "machine": os.uname().machine,
        "prologue": settings.prologue,
        "scratch": _expanding(settings.scratch),
        "parent": parent,
        "apptainer": site_apptainer or tools.program("apptainer"),
        "cni": cni,
        "many_users": [],
        "site_apptainer": site_apptainer,
        "apptainer_environment": environment,
        "library_path": _python_library_path(),
        "mpi": info.settings.slurm.mpi,
        "agent": python_command("hpk.agent.main", bundle),
    }


def _template(path: Path | None) -> jinja2.Template:
    return _compiled(path.read_text("utf-8-sig")) if path else _environment().get_template("job.sh.j2")


@functools.lru_cache(maxsize=1)
def _compiled(text: str) -> jinja2.Template:
    return _environment().from_string(text)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PACKAGE / "templates"),
        undefined=jinja2.StrictUndefined,
        finalize=_quoted,
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        comment_start_string="{##",  # The usual {# occurs in the shell's ${#name}.
    )
    environment.filters["shell"] = Shell
    return environment


def _quoted(value: object) -> str:
    if isinstance(value, Shell):
        return value
    return shlex.join(map(str, value)) if isinstance(value, list | tuple) else shlex.quote(str(value))


def _expanding(path: str) -> Shell:
    """Quote all but $NAME. A variable that is not set ends the script, which names it."""
    pieces, done = [], 0
    for match in _VARIABLE.finditer(path):
        pieces += [path[done : match.start()], Shell(f'"${{{match[1] or match[2]}:?is needed by runtime.scratch}}"')]
        done = match.end()
    return Shell("".join(_quoted(piece) for piece in [*pieces, path[done:]] if piece))


@functools.cache
def _python_library_path() -> str:
    """The part of LD_LIBRARY_PATH that this Python has needed, as one from a module may."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    loaded = {os.path.dirname(line[line.index("/") :]) for line in lines if "/" in line}
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return ":".join(folder for folder in folders if folder.startswith("/") and os.path.realpath(folder) in loaded)
