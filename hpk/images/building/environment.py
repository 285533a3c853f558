"""Writes the Dockerfile that installs an environment.yml or a requirements.txt.

The installer gets the user's own mirrors and certificate authorities from a folder that is mounted while it runs, so
no password of theirs ends up in the image.
"""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.images.building.recipe import Recipe
from hpk.tools.download import CA_VARIABLES, SYSTEM_BUNDLES

BASES = {"pip": "python:3.12-slim", "conda": "debian:12-slim"}
SITE = "/run/hpk"
_PREFIX = "/opt/conda"
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST")
_PIP_FILES = ("$PIP_CONFIG_FILE", "~/.config/pip/pip.conf", "~/.pip/pip.conf", "/etc/pip.conf")
# A line that leads to another file, such as `-r base.txt`, `-e .` or `./wheels/tool.whl`.
_OPTION = r"-[rcef]|--(?:requirement|constraint|editable|find-links)"
_PATH = r"\.|[\w.-]+/|\S+\.(?:whl|gz|zip)\b"
_LOCAL = re.compile(rf"""^[ \t]*(?:- +)?["']?(?:{_OPTION}|{_PATH})|file:""", re.MULTILINE)


def base(recipe: Recipe) -> str:
    return recipe.arguments.get("BASE") or BASES[recipe.kind]


def as_dockerfile(recipe: Recipe, work: Path) -> Recipe:
    """Only the file is copied unless it leads to others, so that a change to the code does not install all again."""
    if _LOCAL.search(recipe.text):
        context, file = recipe.context, recipe.file.parent.resolve() / recipe.file.name
        if not file.is_relative_to(context):
            raise HpkError(f"{recipe.file} names other files, so it must lie inside the context, {context}")
    else:
        context = work / "context"
        context.mkdir()
        file = context / recipe.file.name
        file.write_text(recipe.text)
    inside = Path("/src", file.relative_to(context))
    name = shlex.quote(f"./{inside.name}")
    if recipe.kind == "pip":
        install, after = f"python3 -m pip install --requirement {name}", ""
    else:
        options = f"--rc-file={SITE}/condarc --root-prefix=/tmp/mamba --prefix={_PREFIX} --yes"
        install = f"{SITE}/micromamba create {options} --file={name} && rm -rf /tmp/mamba"
        after = f"ENV PATH={_PREFIX}/bin:$PATH CONDA_PREFIX={_PREFIX}\n"
    script = f". {SITE}/variables && cd {shlex.quote(str(inside.parent))} && {install}"
    text = f"FROM {base(recipe)}\nCOPY . /src\nRUN {json.dumps(['/bin/sh', '-c', script])}\n{after}"
    return replace(recipe, text=text, context=context, arguments={})


def write_site(folder: Path, micromamba: Path | None) -> str:
    """Returns the volume, as Buildah's option wants it."""
    folder.mkdir()
    bundles = _existing(*SYSTEM_BUNDLES, *(f"${name}" for name in (*CA_VARIABLES, "PIP_CERT")))
    (folder / "ca.pem").write_bytes(b"\n".join(path.read_bytes() for path in bundles))
    (folder / "pip.conf").write_bytes(b"".join(path.read_bytes() for path in _existing(*_PIP_FILES)[:1]))
    variables = {name: os.environ[name] for name in _PIP_VARIABLES if name in os.environ}
    variables |= {"PIP_CONFIG_FILE": f"{SITE}/pip.conf", "PIP_NO_CACHE_DIR": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    variables |= {"PIP_BREAK_SYSTEM_PACKAGES": "1", "CONDA_PKGS_DIRS": "/tmp/mamba/pkgs", "HOME": "/tmp/mamba"}
    if bundles:
        variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE", "MAMBA_SSL_VERIFY"), f"{SITE}/ca.pem")
    (folder / "variables").write_text("".join(f"export {n}={shlex.quote(value)}\n" for n, value in variables.items()))
    if micromamba:
        shutil.copy(micromamba, folder / "micromamba")
        (folder / "condarc").write_text(json.dumps(_conda_settings()))
    return f"{folder}:{SITE}:ro"


def _conda_settings() -> object:
    import yaml

    settings = {"channels": ["conda-forge"]}
    for path in _existing("$CONDARC", "~/.condarc")[:1]:
        try:
            settings |= yaml.safe_load(path.read_bytes()) or {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise HpkError(f"cannot use {path}: {error}") from None
    mirror = os.environ.get("HPK_CHANNEL", "").strip()
    return settings | ({"mirrored_channels": {"conda-forge": [mirror]}} if mirror.startswith("http") else {})


def _existing(*names: str) -> list[Path]:
    paths = dict.fromkeys(Path(os.path.expanduser(os.path.expandvars(name).strip())).resolve() for name in names)
    return [path for path in paths if path.is_file()]
