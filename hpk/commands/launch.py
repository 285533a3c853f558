"""The steps that commands take before they start a cluster or a program."""

import shutil
from typing import Literal

from hpk.base.errors import HpkError
from hpk.commands.home import Home
from hpk.commands.progress import detail, step
from hpk.config.settings import Settings
from hpk.controlplane.start import StartOptions
from hpk.podnet.modes.choice import choose
from hpk.slurm.client import PROGRAMS
from hpk.tools.paths import Tools


def require_slurm(advice: str) -> None:
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise HpkError(f"Slurm's {missing[0]} is not on PATH. {advice}")


def ensure_tools(home: Home) -> None:
    if not Tools(home.tools).installed():
        from hpk.tools.install import install

        with step(f"Installing tools into {home.tools}"):
            install(home.tools, detail)


def start_options(home: Home, settings: Settings, backend: Literal["slurm", "local", "allocation"]) -> StartOptions:
    return StartOptions(settings, choose(settings, home.cluster), home.tools, home.images_for(settings), backend)
