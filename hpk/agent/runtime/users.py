"""Who a container runs as, by its image's /etc/passwd and /etc/group."""

from pathlib import Path
from typing import NamedTuple

from hpk.agent.runtime.base import NotReadyError
from hpk.agent.runtime.paths import in_root
from hpk.base.machine import DEFAULT_PATH
from hpk.model.plan import Container, Security

TERMINAL = {"TERM": "xterm"}
_MAX_TABLE = 10 << 20


class User(NamedTuple):
    uid: int
    gid: int
    home: str


def find_user(root: Path, security: Security, image_user: str) -> User:
    name, _, group = image_user.partition(":") if security.uid is None else (str(security.uid), "", "")
    entry = _entry(root, "passwd", name or "0", columns=6)
    uid = int(entry[2]) if entry else _number(name or "0", "user")
    if security.gid is not None:
        gid = security.gid
    elif group:
        found = _entry(root, "group", group, columns=3)
        gid = int(found[2]) if found else _number(group, "group")
    else:
        gid = int(entry[3]) if entry and entry[3].isdecimal() else 0
    return User(uid, gid, entry[5] if entry and entry[5] else "/")


def environment(container: Container, user: User, hostname: str, *, tty: bool) -> dict[str, str]:
    defaults = {"PATH": DEFAULT_PATH, "HOSTNAME": hostname, "HOME": user.home}
    return defaults | (TERMINAL if tty else {}) | container.env


def _entry(root: Path, table: str, key: str, *, columns: int) -> list[str] | None:
    try:
        path = in_root(root, f"/etc/{table}")
        if not path.is_file():
            return None
        with path.open(errors="replace") as file:
            rows = [line.strip().split(":") for line in file.read(_MAX_TABLE).splitlines()]
    except OSError:
        return None
    column = 2 if key.isdecimal() else 0
    return next((row for row in rows if len(row) >= columns and row[2].isdecimal() and row[column] == key), None)


def _number(text: str, kind: str) -> int:
    if not text.isdecimal():
        raise NotReadyError("CreateContainerError", f'the image has no {kind} called "{text}"')
    return int(text)
