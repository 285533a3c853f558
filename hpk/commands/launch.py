"""The steps that commands take before they start a cluster or a program."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from hpk.base.errors import HpkError
from hpk.commands.home import Home
from hpk.commands.progress import detail, step
from hpk.config.settings import Settings
from hpk.controlplane.start import StartOptions
from hpk.controlplane.versions import remove_unused
from hpk.podnet.modes.choice import choose
from hpk.state.installation import Installation
from hpk.tools.paths import Tools
from hpk.tools.rpath import follow_move


def ensure_tools(home: Home, settings: Settings | None = None) -> None:
    """`settings` is for a command whose `--set` is not remembered."""
    own = (settings or home.settings()).tools.programs
    if own:
        tools_for(home, own)
    elif not Tools(home.tools).installed():
        from hpk.tools.install import install

        with step(f"Installing tools into {home.tools}"):
            install(home.tools, detail)
    follow_move(Tools(home.tools))


def install_tools(home: Home, optional: Sequence[str]) -> Path:
    from hpk.tools import extras
    from hpk.tools.install import install

    known = extras.names()
    if unknown := set(optional) - {"all", *known}:
        raise HpkError(f"there is no program {min(unknown)!r} to add; there are {', '.join(known)}")
    own = home.settings().tools.programs
    tools = Tools(tools_for(home, own)) if own else install(home.tools, detail)
    for name in known if "all" in optional else optional:
        ensure_extra(home, name)
    return tools.prefix


def tools_for(home: Home, own: Mapping[str, Path]) -> Path:
    """The tools folder to run programs from, which depends on the user's own builds."""
    if not own:
        return home.tools
    from hpk.tools.own import with_own

    return with_own(home.tools, own, home.root / "own-tools", detail).root


def ensure_extra(home: Home, name: str) -> Path:
    """The path of a program that is fetched when first needed."""
    from hpk.tools import extras

    own = home.settings().tools.programs
    return extras.ensure(name, (home.tools, home.root / "tools"), own, lambda text: detail(f"Fetching {text}"))


def remove_old_versions() -> None:
    if installation := Installation.find():
        for version in remove_unused(installation):
            detail(f"Removed {version}, an old version that nothing uses any more")


def start_options(home: Home, settings: Settings, backend: Literal["slurm", "local", "allocation"]) -> StartOptions:
    if installation := Installation.find():
        installation.serve(home.root)
    tools = tools_for(home, settings.tools.programs)
    return StartOptions(settings, choose(settings, home.cluster), tools, home.images_for(settings), backend)
