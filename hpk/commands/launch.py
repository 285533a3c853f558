"""The steps that commands take before they start a cluster or a program."""

from typing import Literal

from hpk.commands.home import Home
from hpk.commands.progress import detail, step
from hpk.config.settings import Settings
from hpk.controlplane.start import StartOptions
from hpk.controlplane.versions import remove_unused
from hpk.podnet.modes.choice import choose
from hpk.state.installation import Installation
from hpk.tools.paths import Tools
from hpk.tools.rpath import follow_move


def ensure_tools(home: Home) -> None:
    if not Tools(home.tools).installed():
        from hpk.tools.install import install

        with step(f"Installing tools into {home.tools}"):
            install(home.tools, detail)
    follow_move(Tools(home.tools))


def remove_old_versions() -> None:
    if installation := Installation.find():
        for version in remove_unused(installation):
            detail(f"Removed {version}, an old version that nothing uses any more")


def start_options(home: Home, settings: Settings, backend: Literal["slurm", "local", "allocation"]) -> StartOptions:
    if installation := Installation.find():
        installation.serve(home.root)
    return StartOptions(settings, choose(settings, home.cluster), home.tools, home.images_for(settings), backend)
