"""Writes the Dockerfile that installs an environment.yml or a requirements.txt.

The installer gets the user's own mirrors and certificate authorities from a folder that is mounted while it runs, so
no password of theirs ends up in the image.
"""

import configparser
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.images.building.recipe import Recipe
from hpk.tools.download import CA_VARIABLES, SYSTEM_BUNDLES

BASES = {"pip": "python:3.12-slim", "conda": "debian:12-slim"}
SITE = "/run/hpk"
_PREFIX = "/opt/conda"
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST")
_SITE_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf")
# A line that leads to another file, such as `-r base.txt`, `-e .` or `./wheels/tool.whl`.
_OPTION = r"-[rcef]|--(?:requirement|constraint|editable|find-links)"
_PATH = r"\.|[\w.-]+/|\S+\.(?:whl|gz|zip)\b"
_LOCAL = re.compile(rf"""["']?(?:{_OPTION}|{_PATH})""")
_COMMENT = re.compile(r"(?:^|\s)#.*")


def base(recipe: Recipe) -> str:
    return recipe.arguments.get("BASE") or BASES[recipe.kind]


def as_dockerfile(recipe: Recipe, work: Path) -> Recipe:
    """Only the file is copied unless it leads to others, so that a change to the code does not install all again."""
    if any("file:" in line or (_LOCAL.match(line) and "://" not in line) for line in _sources(recipe)):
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


def _sources(recipe: Recipe) -> Iterator[str]:
    """The lines that could name a file. In conda's own, as in nvidia/label/cuda-12.1.0, a slash is not a path's."""
    if recipe.kind == "pip":
        yield from (_COMMENT.sub("", line).strip() for line in recipe.text.split("\n"))
        return
    try:
        document = yaml.safe_load(recipe.text)
        for item in (*(document.get("channels") or ()), *(document.get("dependencies") or ())):
            if isinstance(item, dict):
                yield from map(str, item.get("pip") or ())
            elif str(item).startswith((".", "file:")):
                yield str(item)
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        return  # micromamba says what is wrong.


def write_site(folder: Path, micromamba: Path | None) -> str:
    """Returns the volume, as Buildah's option wants it."""
    folder.mkdir()
    pip, conda = _pip_settings(), _conda_settings() if micromamba else {}
    named = (*(section.get("cert", "") for section in pip.values()), str(conda.get("ssl_verify", "")))
    bundles = _existing(*SYSTEM_BUNDLES, *(f"${name}" for name in (*CA_VARIABLES, "PIP_CERT")), *named)
    (folder / "ca.pem").write_bytes(b"\n".join(path.read_bytes() for path in bundles))
    with (folder / "pip.conf").open("w", encoding="utf-8", errors="surrogateescape") as file:
        pip.write(file)
    variables = {name: os.environ[name] for name in _PIP_VARIABLES if name in os.environ}
    variables |= {"PIP_CONFIG_FILE": f"{SITE}/pip.conf", "PIP_NO_CACHE_DIR": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    variables |= {"PIP_BREAK_SYSTEM_PACKAGES": "1", "CONDA_PKGS_DIRS": "/tmp/mamba/pkgs", "HOME": "/tmp/mamba"}
    if bundles:
        variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE", "MAMBA_SSL_VERIFY"), f"{SITE}/ca.pem")
    (folder / "variables").write_text("".join(f"export {n}={shlex.quote(value)}\n" for n, value in variables.items()))
    if micromamba:
        shutil.copy(micromamba, folder / "micromamba")
        (folder / "condarc").write_text(json.dumps(conda))
    return f"{folder}:{SITE}:ro"


def _pip_settings() -> configparser.RawConfigParser:
    """Merged as pip merges them, so that a file of the user's does not hide the mirror in the site's."""
    settings = configparser.RawConfigParser()
    settings.optionxform = lambda name: name.lower().replace("_", "-")  # type: ignore[assignment, method-assign]
    own = _existing("~/.pip/pip.conf", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf")
    for path in (*_existing(*_SITE_PIP_FILES), *(_existing("$PIP_CONFIG_FILE") or own)):
        try:
            settings.read_string(path.read_text(encoding="utf-8-sig", errors="surrogateescape"))
        except configparser.Error:  # Its text would quote the line, which may hold a password.
            raise HpkError(f"cannot use {path}; `pip config list` says what is wrong with it") from None
    return settings


def _conda_settings() -> Json:
    settings: Json = {"channels": ["conda-forge"]}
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
