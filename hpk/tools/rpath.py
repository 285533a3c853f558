"""Where crun looks for its libraries.

crun runs again from a copy in memory unless its mount is read-only, and there $ORIGIN is of no use. So it is the one
program that names the tools folder, and must be told when that has moved.
"""

import contextlib
import os
import re
from pathlib import Path

from hpk.tools.paths import Tools

_RELATIVE = b"$ORIGIN/../lib:"
_AS_BUILT = re.compile(rb"(?<=\0)/[^\0]*_placehold[^\0/]*/lib:")
_AS_INSTALLED = re.compile(re.escape(_RELATIVE) + rb"(/[^\0]*)\0[^\0]*/lib:")


def set_rpath(path: Path, prefix: Path) -> None:
    path.write_bytes(_with_rpath(path.read_bytes(), _AS_BUILT, prefix))


def follow_move(tools: Tools) -> None:
    """Does nothing in a folder that is where it was installed, or that we may not change."""
    crun = tools.program("crun")
    draft = crun.with_name(f".crun.{os.getpid()}")
    with contextlib.suppress(OSError):
        found = _AS_INSTALLED.search(program := crun.read_bytes())
        if found and not (os.path.exists(found[1]) and os.path.samefile(found[1], tools.prefix / "lib")):
            try:
                draft.write_bytes(_with_rpath(program, _AS_INSTALLED, tools.prefix))
                draft.chmod(0o755)
                draft.replace(crun)
            finally:
                draft.unlink(missing_ok=True)


def _with_rpath(program: bytes, old_rpath: re.Pattern[bytes], prefix: Path) -> bytes:
    wanted = _RELATIVE + os.fsencode(prefix.absolute() / "lib")

    def replace(old: re.Match[bytes]) -> bytes:
        # Only the string's head is overwritten, since a linker may have made its tail serve as another string.
        new = wanted[: len(old[0]) - 1] + b"\0"
        return new + old[0][len(new) :].replace(b"\0", b"_")

    return old_rpath.sub(replace, program)
