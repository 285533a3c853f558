"""`hpk image build`: here, or in a Slurm job that runs the same command."""

import asyncio
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.machine import this_architecture
from hpk.base.python import module_command
from hpk.base.tasks import now
from hpk.commands.home import Home
from hpk.commands.image import pull_image, store_with_tools
from hpk.commands.launch import ensure_extra, tools_for
from hpk.commands.progress import detail, relay, step
from hpk.config.settings import Settings
from hpk.images import names
from hpk.images.builder import job_flags
from hpk.images.building import definition, dockerfile, environment
from hpk.images.building.buildah import Buildah
from hpk.images.building.recipe import Recipe, read_recipe
from hpk.images.building.workspace import Workspace, open_workspace, scratch_base
from hpk.images.catalog import StoredImage
from hpk.images.store import ImageStore
from hpk.model.flags import FlagError, Flags, parse_flags
from hpk.model.plan import Image
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.open import open_client, require
from hpk.slurm.replies import Row
from hpk.tools.paths import Tools

_JOB: Flags = {"mem": "4G"}
_PROGRAMS = {"dockerfile": ("buildah",), "pip": ("buildah",), "conda": ("buildah", "micromamba"), "definition": ()}


@frozen
class Build:
    tags: Sequence[str]
    context: Path
    file: Path | None
    arguments: Sequence[str]  # NAME=VALUE, or NAME for a variable of the environment
    target: str
    pull: bool
    no_cache: bool
    in_job: bool  # this is the command that --as-job runs


def build_image(home: Home, build: Build, sbatch_flags: str | None) -> list[StoredImage]:
    """Builds in a job unless `sbatch_flags` is None. What needs the network is fetched here, before that."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the builder or the job is ended too
    settings, references = home.settings(), [names.parse(tag) for tag in build.tags]
    if any(reference.pinned for reference in references):
        raise HpkError("a name for -t cannot have a digest; write it like tool:1.0")
    if settings.images.wanted_architecture != this_architecture():
        raise HpkError(f"images.architecture is {settings.images.architecture}, which this machine cannot build for")
    recipe = read_recipe(build.context, build.file, _arguments(build.arguments))
    if build.target and recipe.kind != "dockerfile":
        raise HpkError(f"--target is for a Dockerfile, and {recipe.file} is none")
    try:
        flags = None if sbatch_flags is None else parse_flags(sbatch_flags)
    except FlagError as error:
        raise HpkError(f"--job-flags: {error}") from None
    store = store_with_tools(home, convert_here=build.in_job)
    programs = {name: ensure_extra(home, name) for name in _PROGRAMS[recipe.kind]}
    bases = asyncio.run(_bases(store, _base_names(recipe, build.target), build.pull))
    if flags is not None:
        require(settings.slurm, "Load its module, or build here without --as-job.")
        asyncio.run(_build_in_job(home, settings, _command(home, build, recipe), flags))
        return [entry for entry in map(store.catalog.find, references) if entry]
    tools, base = Tools(tools_for(home, settings.tools.programs)), scratch_base(settings.runtime.scratch)
    with open_workspace(base, tools, detail, fresh=build.no_cache) as workspace:
        with step(f"Build {recipe.file}"):
            product = _run_builder(recipe, bases, build.target, programs, workspace)
        with step(f"Store {references[0]}"):
            return asyncio.run(store.add_built(product, references))


def _arguments(words: Sequence[str]) -> dict[str, str]:
    arguments = {}
    for name, assigned, value in (word.partition("=") for word in words):
        if not (name := name.strip()):
            raise HpkError(f"--build-arg takes NAME=VALUE, not {assigned + value!r}")
        if assigned or name in os.environ:
            arguments[name] = value if assigned else os.environ[name]
    return arguments


def _base_names(recipe: Recipe, target: str) -> list[str]:
    if recipe.kind == "dockerfile":
        uses = dockerfile.uses(recipe.text, recipe.arguments, this_architecture(), target)
        return list(dict.fromkeys(use.image for use in uses))
    return definition.images(recipe) if recipe.kind == "definition" else [environment.base(recipe)]


async def _bases(store: ImageStore, wanted: Sequence[str], pull: bool) -> dict[str, Image]:
    return {name: (None if pull else store.find(name)) or await pull_image(store, name) for name in wanted}


def _run_builder(
    recipe: Recipe, bases: dict[str, Image], target: str, programs: dict[str, Path], workspace: Workspace
) -> Path:
    if recipe.kind == "definition":
        return definition.build(recipe, bases, workspace)
    buildah = Buildah(programs["buildah"], workspace)
    if recipe.kind == "dockerfile":
        return buildah.build(recipe, bases, target)
    site = environment.write_site(workspace.work / "site", programs.get("micromamba"))
    return buildah.build(environment.as_dockerfile(recipe, workspace.work), bases, volumes=[site])


def _command(home: Home, build: Build, recipe: Recipe) -> str:
    """For a shell. A value that the user kept off the command line, which others can read, stays off it."""
    hidden = {
        name: value for name, value in recipe.arguments.items() if name in build.arguments and name.isidentifier()
    }
    words = [
        *(f"--tag={tag}" for tag in build.tags),
        *(f"--build-arg={name}" + ("" if name in hidden else f"={value}") for name, value in recipe.arguments.items()),
        *(f"--file={recipe.file.absolute()}", f"--target={build.target}", "--in-job"),
        *(["--no-cache"] if build.no_cache else []),
    ]
    variables = hidden | {"HPK_HOME": str(home.root), "HPK_TOOLS": str(home.tools)}
    assignments = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return " ".join((*assignments, shlex.join(module_command("hpk", "image", "build", *words, recipe.context))))


async def _build_in_job(home: Home, settings: Settings, command: str, wanted: Flags) -> None:
    slurm, name = open_client(settings.slurm), f"hpk-build-{os.urandom(4).hex()}"
    flags = job_flags(settings, await slurm.site() or Site(), _JOB, wanted)
    with tempfile.TemporaryDirectory(prefix="build-", dir=home.root, ignore_cleanup_errors=True) as work:
        script, log, status = Path(work, "job.sh"), Path(work, "log"), Path(work, "status")
        log.touch()
        status.touch()  # now, since an NFS client would remember that a name did not exist
        script.write_text(
            f"#!/usr/bin/env bash\nexec >>{shlex.quote(str(log))} 2>&1\n{settings.runtime.prologue}\n"
            f"{command}\nstatus=$?\necho $status >{shlex.quote(str(status))}\nexit $status\n"
        )
        try:
            reply = await slurm.submit_once(script, flags | {"job-name": name, "output": "/dev/null"}, name)
            if reply.kind != "accepted":
                raise HpkError(f"cannot submit the build (see --job-flags): {reply.text}")
            detail(f"Submitted job {reply.text}")
            ending = await _follow(slurm, reply.text, log, status)
        finally:
            if not status.read_text():
                await open_client(settings.slurm, timeout=10).cancel_named(name)
    if ending:
        raise HpkError(f"the build's job {reply.text} {ending}")


async def _follow(slurm: Slurm, job: str, log: Path, status: Path) -> str:
    """Passes on the job's output until it ends. Returns what went wrong, if anything."""
    pauses, next_poll, position, shown, ended = Backoff(3, 30, 1.5), now() + 3, 0, "", None
    while True:
        code = status.read_text().strip()
        with log.open("rb") as file:  # anew each time, which makes NFS fetch what another host wrote
            file.seek(position)
            relay(file.read(), to_stderr=True)
            position = file.tell()
        if code:
            return "" if code == "0" else "failed"
        if ended:
            return f"ended as {ended.state or 'unknown'}; --job-flags can give it more time or memory"
        if now() > next_poll:
            if isinstance(row := await slurm.job(job), Row):
                ended = row if row.over else None
                if not position and row.summary != shown:
                    detail(f"job {job}: {(shown := row.summary)}")
            next_poll = now() + pauses.next()
        await asyncio.sleep(0.5)
