"""Makes the ranks of an Argo step look like one command to Argo.

Argo runs a container's command under `argoexec emissary`, which waits for the containers that it depends on, runs the
command, saves its outputs and then writes ctr/NAME/exitcode in a volume. That file tells Argo's other containers that
this one has ended. Only rank 0 runs the emissary, so the other ranks do its waiting themselves (`may_start`). The
emissary gets a folder of its own as ctr/NAME, and the agent fills the real one when all ranks have ended (`publish`).
"""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpk.agent.runtime.node.paths import Bind, host_path, in_root
from hpk.base.frozen import frozen
from hpk.state.files import write_atomically

_POLL_SECONDS = 0.5
_VOLUME = "/var/run/argo"


@frozen
class Emissary:
    volume: str  # where the nodes have /var/run/argo
    container: str

    @property
    def real(self) -> Path:
        return in_root(Path(self.volume), f"ctr/{self.container}")

    @property
    def private(self) -> Path:
        return in_root(Path(self.volume), f"ctr/{self.container}.ranks")  # No container's name has a dot.


def wrapped(argv: Sequence[str]) -> tuple[str, ...]:
    """Return the command that the emissary would run, or nothing if this is not the emissary."""
    if os.path.basename(argv[0]) == "argoexec" and tuple(argv[1:2]) == ("emissary",) and "--" in argv:
        return tuple(argv[argv.index("--") + 1 :])
    return ()


def find(argv: Sequence[str], container: str, binds: Sequence[Bind]) -> Emissary | None:
    volume = host_path(_VOLUME, binds, None) if wrapped(argv) else None
    return Emissary(str(volume), container) if volume else None


def hide_end(emissary: Emissary) -> Bind:
    """Make the folders, open to the pod's other users as Argo's own are, and return the mount that swaps them."""
    for folder in (emissary.real.parent, emissary.real, emissary.private):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o777)
    return Bind(str(emissary.private), f"{_VOLUME}/ctr/{emissary.container}")


def relay(emissary: Emissary) -> int:
    """Pass on the files that end a debugging pause. Return the signal that Argo asks for through a file, or 0."""
    with contextlib.suppress(OSError, ValueError):
        for name in {"before", "after"}.intersection(os.listdir(emissary.real)):
            (emissary.real / name).rename(emissary.private / name)
        number = int(_read(emissary.real / "signal") or "")
        (emissary.real / "signal").unlink()
        return number if 0 < number < signal.NSIG else 0
    return 0


def publish(emissary: Emissary, code: int) -> None:
    """The code is that of all ranks. It is written even if rank 0 was killed, so that nothing waits for ever."""
    for name in {"stdout", "combined"}.intersection(os.listdir(emissary.private)):
        (emissary.private / name).rename(emissary.real / name)
    write_atomically(emissary.real / "exitcode", b"%d" % code, mode=0o644)


def may_start(emissary: Emissary, env: Mapping[str, str], stopped: Callable[[], bool]) -> bool:
    """Wait for all that the emissary waits for. False if it would not run the command, or the rank is stopped."""
    volume = Path(emissary.volume)

    def wait(path: Path, is_final: Callable[[str], bool]) -> str:
        while not stopped():
            if (text := _read(path)) is not None and is_final(text):
                return text
            time.sleep(_POLL_SECONDS)
        return ""

    supervised = env.get("ARGO_WAIT_FOR_READY") == "true"  # The template and the inputs then come while the pod runs.
    if supervised and wait(volume / "status", lambda text: text in ("READY", "FAILED")) != "READY":
        return False
    for name in _dependencies(in_root(volume, "template"), emissary.container):
        if wait(in_root(volume, f"ctr/{name}/exitcode"), lambda text: text.lstrip("-").isdecimal()) != "0":
            return False
    if env.get("ARGO_DEBUG_PAUSE_BEFORE") == "true":
        wait(emissary.private / "before", lambda _: True)
    return not stopped()


def offloaded_arguments(env: Mapping[str, str], binds: Sequence[Bind]) -> tuple[str, ...]:
    """Argo moves long arguments to a file, from which the emissary adds them to the command."""
    name = env.get("ARGO_CONTAINER_ARGS_FILE")
    path = host_path(name, binds, None) if name else None
    return tuple(json.loads(path.read_bytes())) if path else ()


def _dependencies(template: Path, container: str) -> list[str]:
    try:
        members = json.loads(template.read_bytes())["containerSet"]["containers"]
        return [name for member in members if member["name"] == container for name in member.get("dependencies") or ()]
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # It is not a set, or the emissary will complain.
        return []


def _read(path: Path) -> str | None:
    """Return the first line, or None if there is no such file yet."""
    try:
        for folder in (path.parent.parent, path.parent):
            os.listdir(folder)  # Opening a folder makes NFS forget that a name in it was missing.
        return path.read_text(errors="replace").partition("\n")[0].strip()
    except OSError:
        return None
