"""Builds an Apptainer definition file with Apptainer."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpk.images import export
from hpk.images.building.as_root import APT_CONFIGURATION
from hpk.images.building.recipe import Recipe
from hpk.images.building.workspace import BuilderError, Workspace
from hpk.model.plan import Image

_HEADER = re.compile(r"[ \t]*(bootstrap|from|registry|namespace)[ \t]*:[ \t]*([^#]*)", re.IGNORECASE)
_ARGUMENT = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_APT_SETUP = f"{{ export APT_CONFIG=/.singularity.d/apt.conf; echo '{APT_CONFIGURATION}' >$APT_CONFIG; }} 2>&-"
_POST_FOR_A_SHELL = re.compile(r"\s*%post(?!\S)(?:(?!.*\s-c\s)|.*\s-c\s+(?:\S*/)?(?:ba|da|a|z|k)?sh(?!\S))")
_SCRIPTS = ("%post", "%setup", "%test", "%pre")


def images(recipe: Recipe) -> list[str]:
    """Those that its stages take from a registry."""
    return list(dict.fromkeys(name for name, _ in _docker_stages(recipe)))


def build(recipe: Recipe, bases: Mapping[str, Image], workspace: Workspace) -> Path:
    """Returns a SIF file. Apptainer gets a copy of the definition that starts from hpk's own images."""
    lines, work = recipe.text.split("\n"), workspace.work
    folders = {name: work / f"base-{number}" for number, name in enumerate(bases)}
    for name, folder in folders.items():
        workspace.show(f"Unpacking {name}")
        export.write_layout(bases[name], folder, workspace.tools.program("unsquashfs"), compress=False)
    for name, header in _docker_stages(recipe):
        for key, number in header.items():
            # The comment keeps the arguments of the old line in use, or Apptainer would warn of them.
            start = {"bootstrap": "Bootstrap: oci", "from": f"From: {folders[name]}"}.get(key, "")
            lines[number] = f"{start} # {lines[number]}".lstrip()
    for number, _, line in _lines(recipe):
        if _POST_FOR_A_SHELL.match(line):
            lines[number] += f"\n{_APT_SETUP}"
    (work / "definition").write_text("\n".join(lines))
    command: list[str | Path] = [
        *(workspace.tools.program("apptainer"), "build", "--ignore-fakeroot-command", "--ignore-subuid"),
        *("--disable-cache", "--warn-unused-build-args", "--mksquashfs-args=-no-xattrs -processors 4 -mem 256M"),
    ]
    (work / "arguments").write_text("".join(f"{name}={value}\n" for name, value in recipe.arguments.items()))
    command += [f"--build-arg-file={work}/arguments", work / "image.sif", work / "definition"]
    try:
        workspace.run(command, {"APPTAINER_TMPDIR": work}, folder=recipe.context, watch=workspace.show)
    except BuilderError as error:
        raise recipe.failure(*_failed_line(recipe, error), str(error).removeprefix("FATAL:").strip()) from None
    return work / "image.sif"


def _lines(recipe: Recipe) -> Iterator[tuple[int, str, str]]:
    """Each line's index, its section or "" in a header, and its text."""
    section = ""
    for number, line in enumerate(recipe.text.split("\n")):
        if line.lower().startswith("bootstrap:"):
            section = ""
        elif line.lstrip().startswith("%"):
            section = line.split()[0].lower()
        yield number, section, line


def _docker_stages(recipe: Recipe) -> Iterator[tuple[str, dict[str, int]]]:
    """For each stage that starts from a registry, the image, and the index of each line of its header."""
    stages: list[tuple[dict[str, tuple[int, str]], dict[str, str]]] = []  # its header, and its arguments' defaults
    for number, section, line in _lines(recipe):
        if not section and (found := _HEADER.match(line)):
            if not stages or found[1].lower() in stages[-1][0]:
                stages.append(({}, {}))
            stages[-1][0][found[1].lower()] = number, found[2].strip()
        elif section == "%arguments" and stages and "=" in line:
            name, _, value = line.partition("=")
            stages[-1][1][name.strip()] = value.strip().strip("\"'")
    for header, defaults in stages:
        fields = {key: _expand(text, defaults | dict(recipe.arguments)) for key, (_, text) in header.items()}
        if fields.get("bootstrap", "").lower() == "docker" and fields.get("from"):
            parts = (
                fields.get(key, "").removeprefix("docker://").strip("/") for key in ("registry", "namespace", "from")
            )
            yield "/".join(filter(None, parts)), {key: number for key, (number, _) in header.items()}


def _expand(text: str, values: Mapping[str, str]) -> str:
    return _ARGUMENT.sub(lambda found: values.get(found[1], found[0]), text)


def _failed_line(recipe: Recipe, error: BuilderError) -> tuple[int | None, str]:
    """The shell traces each command. The last one is looked for in the section that failed, or else that is named."""
    failed = re.search(r"%(?:post|setup|test|pre|files)\b", str(error))
    traces = [line.lstrip("+ ") for line in error.lines if line.startswith("+")]
    own = [(number + 1, line.strip()) for number, section, line in _lines(recipe) if failed and section == failed[0]]
    words = re.sub("['\"]", "", traces[-1]).split() if traces and failed and failed[0] in _SCRIPTS else []
    while words:  # The trace has variables replaced, so its end may differ from the line's.
        wanted = " ".join(words)
        matches = [(n, line) for n, line in own if wanted in " ".join(re.sub("['\"]", "", line).split())]
        if matches := [match for match in matches if not match[1].startswith("#")]:
            return matches[min(traces.count(traces[-1]), len(matches)) - 1]
        words.pop()
    return own[0] if own else (None, "")
