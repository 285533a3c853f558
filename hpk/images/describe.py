"""What a SIF file says about how to run it."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

from hpk.base.machine import DEFAULT_PATH
from hpk.images import oci, sif
from hpk.model.plan import Image

_RUNSCRIPT = "/.singularity.d/runscript"
_DEFINED_ENVIRONMENT = ".singularity.d/env/9[01]-environment.sh"  # a definition file's %environment
_INHERITED_ENVIRONMENT = ".singularity.d/env/10-docker*.sh"  # the base image's, as NAME="${NAME:-"value"}"
_UNLESS_SET = re.compile(r""""\$\{\w+:-(".*")\}"$""", re.MULTILINE)
_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?([A-Za-z_]\w*)=((?:"[^"`\\]*"|'[^']*'|[^\s"'`;&|()\\])*)\s*(?:#.*)?""")
_PIECE = re.compile(r"""'([^']*)'|"([^"]*)"|([^'"]+)""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_MAX_SCRIPT, _MAX_VALUE = 2**16, 2**15


def converted(path: Path, image_id: str, config: oci.Config) -> Image:
    return _image(image_id, path, sif.SQUASHFS_OFFSET, config.config, config.architecture)


def with_volumes(image: Image) -> Image:
    """Complete the record of an image that was stored before hpk kept its VOLUME paths."""
    if image.volumes is not None:
        return image
    config = oci.read(oci.RunConfig, sif.read(Path(image.path)).config or b"{}", f"the configuration in {image.path}")
    return replace(image, volumes=config.volumes)


def foreign(path: Path, image_id: str, architecture: str, unsquashfs: Path) -> Image:
    """Describes a SIF file that hpk did not build. It may come from an OCI image or from a definition file."""
    found = sif.read(path)
    if found.architecture not in (architecture, ""):
        raise oci.wrong_platform(f"linux/{found.architecture}", architecture)
    config = oci.read(oci.RunConfig, found.config or b"{}", f"the configuration in {path}")
    inherited = "" if found.config else _text(path, found.offset, _INHERITED_ENVIRONMENT, unsquashfs)
    defined = _UNLESS_SET.sub(r"\1", inherited) + _text(path, found.offset, _DEFINED_ENVIRONMENT, unsquashfs)
    config = config.model_copy(update={"env": with_assignments(config.env, defined)})
    # Apptainer keeps the base image's configuration when a %runscript replaces its command.
    runscript = _text(path, found.offset, _RUNSCRIPT, unsquashfs)
    if runscript and "OCI_ENTRYPOINT" not in runscript:
        config = config.model_copy(update={"entrypoint": (_RUNSCRIPT,), "cmd": ()})
    return _image(image_id, path, found.offset, config, found.architecture)


def with_assignments(environment: tuple[str, ...], script: str) -> tuple[str, ...]:
    """Applies the script's plain assignments. Nothing in it is run."""
    values = {name: value for name, _, value in (item.partition("=") for item in environment)}

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        return values.get(name) or variable[3] or (DEFAULT_PATH if name == "PATH" else "")

    for line in script.splitlines():
        if (assignment := _ASSIGNMENT.fullmatch(line)) and "$(" not in line:
            pieces = _PIECE.findall(assignment[2])
            expanded = (literal or _VARIABLE.sub(value_of, quoted or bare) for literal, quoted, bare in pieces)
            values[assignment[1]] = "".join(expanded)[:_MAX_VALUE]
    return tuple(f"{name}={value}" for name, value in values.items())


def _text(path: Path, offset: int, pattern: str, unsquashfs: Path) -> str:
    """Empty if the image has no such file."""
    unsquashfs.stat()  # A missing program must raise an error, and not pass for a missing file.
    command = [str(unsquashfs), "-offset", str(offset), "-processors", "1", "-cat", str(path), pattern]
    # A shell loads the program, since Python may hold its global lock until then, and the tools' mount may stall.
    with subprocess.Popen(
        ["/bin/sh", "-c", 'exec "$@"', "sh", *command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as reader:
        assert reader.stdout
        text = reader.stdout.read(_MAX_SCRIPT)
        reader.kill()
    return text.decode(errors="replace")


def _image(image_id: str, path: Path, offset: int, config: oci.RunConfig, architecture: str) -> Image:
    return Image(image_id, str(path), offset, architecture=architecture, **config.model_dump())
