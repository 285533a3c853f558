"""Finds who a container runs as: its user, groups and capabilities."""

from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.paths import in_root
from hpk.base.frozen import frozen
from hpk.base.machine import DEFAULT_PATH
from hpk.model.plan import Container, Security

TERMINAL = {"TERM": "xterm"}
_MAX_TABLE = 10 << 20
_DEFAULT_CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID
    SYS_CHROOT
"""
_OTHER_CAPABILITIES = """
    AUDIT_CONTROL AUDIT_READ BLOCK_SUSPEND BPF CHECKPOINT_RESTORE DAC_READ_SEARCH IPC_LOCK IPC_OWNER LEASE
    LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE NET_ADMIN NET_BROADCAST PERFMON SYSLOG SYS_ADMIN SYS_BOOT SYS_MODULE SYS_NICE
    SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM
"""


@frozen
class User:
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
        gid = _number(group, "group") if (found := group_number(root, group)) is None else found
    else:
        gid = int(entry[3]) if entry and entry[3].isdecimal() else 0
    return User(uid, gid, entry[5] if entry and entry[5] else "/")


def groups_of(root: Path, user: User, security: Security) -> list[int]:
    """Return all its groups, the primary one first."""
    entry = _entry(root, "passwd", str(user.uid), columns=3) if security.image_groups else None
    listed = (int(row[2]) for row in _rows(root, "group", columns=4) if entry and entry[0] in row[3].split(","))
    return list(dict.fromkeys((user.gid, *listed, *security.groups)))


def group_number(root: Path, name: str) -> int | None:
    entry = _entry(root, "group", name, columns=3)
    return int(entry[2]) if entry else None


def capabilities(security: Security) -> set[str]:
    """Follow containerd's order: ALL is added, ALL is dropped, names are added, and then names are dropped."""
    known = set((_DEFAULT_CAPABILITIES + _OTHER_CAPABILITIES).split())
    held = known if "ALL" in security.add_capabilities else set(_DEFAULT_CAPABILITIES.split())
    if "ALL" in security.drop_capabilities:
        held = set()
    return (held | known.intersection(security.add_capabilities)).difference(security.drop_capabilities)


def environment(container: Container, user: User, hostname: str, *, tty: bool) -> dict[str, str]:
    defaults = {"PATH": DEFAULT_PATH, "HOSTNAME": hostname, "HOME": user.home}
    return defaults | (TERMINAL if tty else {}) | container.env


def _entry(root: Path, table: str, key: str, *, columns: int) -> list[str] | None:
    column = 2 if key.isdecimal() else 0
    return next((row for row in _rows(root, table, columns=columns) if row[column] == key), None)


def _rows(root: Path, table: str, *, columns: int) -> list[list[str]]:
    try:
        path = in_root(root, f"/etc/{table}")
        if not path.is_file():
            return []
        with path.open(errors="replace") as file:
            rows = [line.strip().split(":") for line in file.read(_MAX_TABLE).splitlines()]
    except OSError:
        return []
    return [row for row in rows if len(row) >= columns and row[2].isdecimal()]


def _number(text: str, kind: str) -> int:
    if not text.isdecimal():
        raise NotReadyError("CreateContainerError", f'the image has no {kind} called "{text}"')
    return int(text)
