"""Finds who a container runs as, and lets stock images switch users although only one user is mapped."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.paths import Bind, in_root
from hpk.base.frozen import frozen
from hpk.base.machine import DEFAULT_PATH
from hpk.model.plan import Container, Security

TERMINAL = {"TERM": "xterm"}
_MAX_TABLE = 10 << 20
_SWITCHERS = ("gosu", "su-exec", "setpriv")
_HOST = "/dev/.hpk"  # where switch_user.sh finds the node's own unshare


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


def adapt_to_one_user(root: Path, env: Mapping[str, str]) -> list[Bind]:
    """Change the root filesystem of a container that starts as root. Returns the mounts that the changes need."""
    # apt would try to become its download user, and then check that it really has.
    if (apt := in_root(root, "/etc/apt/apt.conf.d")).is_dir():
        in_root(root, f"/{apt.relative_to(root)}/00hpk").write_text('APT::Sandbox::User "root";\n')
    folders = {in_root(root, folder) for folder in f"{DEFAULT_PATH}:{env['PATH']}".split(":")}
    named = (folder / name for folder in folders for name in _SWITCHERS)
    found = [path for path in named if os.path.lexists(path)]
    # A link to a program such as busybox is left alone: under another name it would not know what to do.
    found = [path for path in found if in_root(root, f"/{path.relative_to(root)}").name.startswith(_SWITCHERS)]
    if not (found and in_root(root, "/bin/sh").is_file() and _unshare()):
        return []
    script = Path(__file__).with_name("switch_user.sh").read_bytes()
    for path in found:
        path.rename(path.with_name(f"{path.name}.hpk-original"))
        path.write_bytes(script)
        path.chmod(0o755)
    return _unshare()


@functools.cache
def _unshare() -> list[Bind]:
    """Bind the node's unshare, with this process's loader and C library, since the image may have none."""
    import shutil

    mapped = set(re.findall(r"/.*", Path("/proc/self/maps").read_text(errors="replace")))
    sources = {
        "unshare": shutil.which("unshare", path=os.defpath),
        "loader": next((path for path in mapped if re.search(r"/ld(-|64)[^/]*\.so[^/]*$", path)), None),
        "libc.so.6": next((path for path in mapped if re.search(r"/libc(-[\d.]+)?\.so[^/]*$", path)), None),
    }
    binds = [Bind(source, f"{_HOST}/{name}", read_only=True) for name, source in sources.items() if source]
    return binds if len(binds) == len(sources) else []
