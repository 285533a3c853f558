"""Builds a Dockerfile with Buildah."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpk.base.machine import this_architecture
from hpk.images import export
from hpk.images.building import dockerfile
from hpk.images.building.as_root import APT_CONFIGURATION
from hpk.images.building.recipe import Recipe
from hpk.images.building.workspace import BuilderError, Workspace
from hpk.model.plan import Image
from hpk.state.files import remove_tree

_STEP = re.compile(r"(?:\[(\d+)/\d+\] )?STEP (\d+)/\d+: ")
_NOISE = re.compile(r"(?:--> )?[0-9a-f]{12,64}$|Error: building at STEP|subprocess exited with|.*A driver was picked")
_POLICY = '{"default": [{"type": "insecureAcceptAnything"}]}'  # Its only input is what hpk has pulled and checked.


class Buildah:
    def __init__(self, program: Path, workspace: Workspace) -> None:
        self._program, self._workspace = program, workspace
        self._empty, self._policy = workspace.work / "empty.conf", workspace.work / "policy.json"
        self._empty.touch()
        self._policy.write_text(_POLICY)
        # It insists on finding its network helper, which it never runs for a chroot.
        (workspace.work / "netavark").symlink_to("/bin/false")
        self._loaded: dict[str, str] = {}  # for each image that the Dockerfile names, its name in the cache
        self._step: tuple[int, int] | None = None

    def build(self, recipe: Recipe, bases: Mapping[str, Image], target: str = "", volumes: Sequence[str] = ()) -> Path:
        """Returns an archive of the image."""
        work, uses = self._workspace.work, dockerfile.uses(recipe.text, recipe.arguments, this_architecture(), target)
        self._loaded = {name: self._load(image) for name, image in bases.items()}
        starts = {use.step: self._loaded[use.image] for use in uses if use.step.keyword == "FROM"}
        sources = {use.image: self._loaded[use.image] for use in uses if use.step.keyword != "FROM"}
        (work / "Dockerfile").write_text(dockerfile.with_bases(recipe.text, starts))
        (work / "apt.conf").write_text(APT_CONFIGURATION)
        # Every user of the node can read a command line. The file cannot hold several lines, such as a key has.
        long = {name: value for name, value in recipe.arguments.items() if "\n" in value}
        short = (f"{name}={value}\n" for name, value in recipe.arguments.items() if name not in long)
        (work / "arguments").write_bytes(os.fsencode("".join(short)))
        ignore = recipe.file.with_name(f"{recipe.file.name}.dockerignore").absolute()
        options = [
            # A chroot needs no further namespaces. Docker's format has SHELL and HEALTHCHECK.
            *("--isolation=chroot", "--format=docker", "--layers", "--force-rm", "--pull=never"),
            *("--identity-label=false", f"--signature-policy={self._policy}"),
            *(f"--file={work}/Dockerfile", f"--iidfile={work}/id"),
            f"--volume={work}/apt.conf:/etc/apt/apt.conf.d/99hpk:ro",
            *(f"--volume={volume}" for volume in volumes),
            *(f"--build-arg-file={work}/arguments", *(f"--build-arg={name}" for name in long)),
            *(f"--build-context={name}=container-image://{loaded}" for name, loaded in sources.items()),
            *([f"--target={target}"] if target else []),
            *([f"--ignorefile={ignore}"] if ignore.exists() else []),
        ]
        try:
            self._run("build", *options, recipe.context, watch=True, arguments=long)
        except BuilderError as error:
            step = self._failed_step(recipe) if recipe.kind == "dockerfile" else None  # Else the lines are hpk's.
            cause = re.sub(r'^Error: (?:building at STEP ".*?": )?', "", str(error))
            raise recipe.failure(step.line if step else None, str(step), cause) from None
        image, archive = (work / "id").read_text().strip(), work / "image.tar"
        self._run("push", "--quiet", f"--signature-policy={self._policy}", image, f"docker-archive:{archive}")
        return archive

    def _load(self, image: Image) -> str:
        """Puts a stored image into Buildah's cache, unless it is there, and returns its name in that."""
        found = Path(image.path).stat()
        version = hashlib.sha256(repr((image.path, found.st_size, found.st_mtime_ns)).encode()).hexdigest()
        name, folder = f"localhost/hpk:{version[:24]}", self._workspace.work / "base"
        try:
            self._run("images", "--quiet", name)
        except BuilderError:
            self._workspace.show(f"Unpacking {image.id.partition('@')[0]}")
            export.write_layout(image, folder, self._workspace.tools.program("unsquashfs"), compress=False)
            self._run("tag", self._run("pull", "--quiet", f"--signature-policy={self._policy}", "oci:base"), name)
            remove_tree(folder)
        return name

    def _run(self, *words: str | Path, watch: bool = False, arguments: Mapping[str, str] | None = None) -> str:
        places = f"--root={self._workspace.cache}/storage", f"--runroot={self._workspace.work}/run"
        variables: dict[str, str | Path] = {
            **(arguments or {}),
            **dict.fromkeys(("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "CONTAINERS_REGISTRIES_CONF"), self._empty),
            "CONTAINERS_HELPER_BINARY_DIR": self._workspace.work,
            # This says that it is in its namespace already. It then picks the kernel's overlay, FUSE's, or copying.
            "_CONTAINERS_USERNS_CONFIGURED": "done",
        }
        return self._workspace.run(
            [self._program, "--log-level=error", *places, *words], variables, watch=self._watch if watch else None
        )

    def _watch(self, line: str) -> None:
        if found := _STEP.match(line):
            self._step = int(found[1] or 1) - 1, int(found[2]) - 1
        if not _NOISE.match(line):
            for name, loaded in self._loaded.items():
                line = line.replace(loaded, name)
            self._workspace.show(line)

    def _failed_step(self, recipe: Recipe) -> dockerfile.Step | None:
        try:
            return dockerfile.stages(recipe.text)[self._step[0]][self._step[1]] if self._step else None
        except IndexError:  # a step that the base image added with ONBUILD
            return None
