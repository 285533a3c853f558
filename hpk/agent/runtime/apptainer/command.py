"""The `apptainer exec` for one container."""

import glob
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from hpk.agent.runtime.binds import Bind
from hpk.base.frozen import frozen
from hpk.tools.paths import Tools

_MAX_STRING = (128 << 10) - len("SINGULARITYENV_=\0")  # the kernel's limit for one variable


@frozen
class Apptainer:
    program: str
    environment: dict[str, str]  # its own
    setuid: bool


@frozen
class Launch:
    apptainer: Apptainer
    image: str  # a SIF file or a folder
    argv: tuple[str, ...]
    env: dict[str, str]
    working_dir: str
    binds: tuple[Bind, ...]
    flags: tuple[str, ...] = ()


def find_apptainer(tools: Tools) -> Apptainer:
    """The one that the batch script chose."""
    name, path = os.environ["HPK_APPTAINER"], os.environ["PATH"]
    if name == str(tools.program("apptainer")):
        return Apptainer(name, {"PATH": f"{tools.runtime_bin}:{path}"}, setuid=False)
    program = shutil.which(name) or name
    prefix = glob.escape(str(Path(os.path.realpath(program)).parent.parent))
    setuid = any(glob.glob(f"{prefix}/lib*/{middle}*/bin/starter-suid") for middle in ("", "*/"))
    return Apptainer(program, {"PATH": path, "LD_LIBRARY_PATH": os.environ["HPK_LIBRARY_PATH"]}, setuid)


def command(launch: Launch) -> list[str]:
    words = [launch.apptainer.program, "--silent", "exec", "--no-eval", "--no-mount", "home,tmp,cwd,hostfs,bind-paths"]
    home = launch.env.get("HOME", "/")
    words += ["--home", home if home.startswith("/") and ":" not in home else "/", "--pwd", launch.working_dir]
    for bind in launch.binds:
        fields = ["type=bind", f"src={bind.source}", f"dst={bind.target}", *(["ro"] if bind.read_only else [])]
        words += ["--mount", _csv(fields)]
    return [*words, *launch.flags, launch.image, *launch.argv]


def environment(launch: Launch) -> dict[str, str]:
    """Variables travel in the environment, since any user can read a command line.

    With the prefix they do not affect Apptainer itself. Those that cannot take it pass through as they are.
    """
    prefix = "SINGULARITYENV_" if "singularity" in Path(launch.apptainer.program).name else "APPTAINERENV_"
    variables = {}
    for name, value in launch.env.items():
        fits = name.isascii() and name.isidentifier() and len(os.fsencode(name + value)) <= _MAX_STRING
        variables[prefix + name if fits else name] = value
    variables.pop(prefix + "HOME", None)
    return variables | launch.apptainer.environment


def _csv(fields: Sequence[str]) -> str:
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)
