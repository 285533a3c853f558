"""Runs a command as root in a user namespace that also maps the user's subordinate ids, as Podman does.

Root is the user, and ids from 1 up are those of the user's ranges in order. The maps are the same each time, so files
keep their owners from one pod to the next.
"""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from hpk.base import libc
from hpk.base.errors import HpkError
from hpk.base.python import python_command

Range = tuple[int, int]  # the first id, and how many
_TIMEOUT = 60  # A directory service may hold the ranges.


def command(bundle: Path | None = None) -> list[str]:
    """The words to put before a command."""
    return python_command("hpk.base.subids", bundle)


def parse(text: str, owners: tuple[str, ...]) -> list[Range]:
    """Read those lines of a subuid or subgid file that are for one of `owners`. A repeated line counts once."""
    rows = (line.strip().split(":") for line in text.splitlines())
    own = (row for row in rows if len(row) == 3 and row[0] in owners and all(map(_is_number, row[1:])))
    return list(dict.fromkeys((int(first), int(count)) for _, first, count in own if int(count)))


def ranges(kind: str) -> list[Range]:
    """`kind` is uid or gid. Raises HpkError if the user has none."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = str(os.getuid())
    table = Path(f"/etc/sub{kind}")
    found = parse(table.read_text(errors="replace"), (name, str(os.getuid()))) if os.access(table, os.R_OK) else []
    if not found and shutil.which("getsubids"):  # It knows of ranges that are kept in a directory, such as FreeIPA.
        argv = ["getsubids", *(["-g"] if kind == "gid" else []), name]
        lines = subprocess.run(argv, capture_output=True, text=True, timeout=_TIMEOUT, check=False).stdout.splitlines()
        found = parse("\n".join(":".join(line.split()[1:]) for line in lines), (name,))
    if not found:
        raise HpkError(f"{name} has no range in {table}")
    return found


def enter() -> None:
    """Move this process, which must have one thread, into such a namespace. Raises HpkError."""
    maps = [_map_command("uid", os.getuid()), _map_command("gid", os.getgid())]
    # The programs that write the maps are setuid, so they must be started from outside the namespace.
    waiting = ["sh", "-c", 'read -r _ && exec "$@"', "sh"]
    writers = [subprocess.Popen([*waiting, *argv], stdin=subprocess.PIPE, stderr=subprocess.PIPE) for argv in maps]
    try:
        libc.unshare(libc.CLONE_NEWUSER)
    except OSError as error:
        raise HpkError(f"cannot make a user namespace: {error.strerror}") from error
    for writer in writers:
        said = writer.communicate(b"\n")[1].decode(errors="replace").strip()
        if writer.returncode:
            raise HpkError(said or f"writing the map of ids ended with status {writer.returncode}")


def main() -> NoReturn:
    try:
        enter()
        os.execvp(sys.argv[1], sys.argv[1:])
    except (HpkError, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"hpk: many users cannot be had on {os.uname().nodename}: {error}")


def _map_command(kind: str, own: int) -> list[str]:
    words, next_id = [os.getpid(), 0, own, 1], 1
    for first, count in ranges(kind):
        words += [next_id, first, count]
        next_id += count
    if not (program := shutil.which(f"new{kind}map")):
        raise HpkError(f"new{kind}map is not installed")
    return [program, *map(str, words)]


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10
