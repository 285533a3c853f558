"""The chart's values, and the OpenSSH command that follows from them."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, StringConstraints

from hpk.base.records import Json
from hpk.state.files import write_atomically

_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-\S+)[ \t]+(AAAA[A-Za-z0-9+/]+=*)")


def public_keys(text: str) -> str:
    """Takes the lines of a .pub file, of known_hosts or of ssh-keyscan, and keeps the keys."""
    if not (keys := _KEY.findall(text)):
        raise ValueError("it holds no public key; write it like 'ssh-ed25519 AAAAC3Nz...'")
    return "\n".join(map(" ".join, keys))


# These go into an ssh_config, so they must be single words.
Word = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^([A-Za-z0-9_:][A-Za-z0-9_.:@-]*)?$")]


class Login(BaseModel, frozen=True):
    host: Word
    port: int = 22
    user: Word = ""
    hostKey: Annotated[str, AfterValidator(public_keys)]


class Values(Login, frozen=True):
    jump: Login | None = None
    command: str
    nodeName: str
    homeServices: bool
    settings: Json


def ssh_command(values: Values, key: Path, folder: Path) -> list[str]:
    """Writes ssh's files into `folder`, and returns the command up to the remote part."""
    logins = {"site": values} | ({"jump": values.jump} if values.jump else {})
    config = [
        f"Host {alias}\n HostName {login.host}\n Port {login.port}\n User {login.user or values.user}\n"
        f" HostKeyAlias {alias}\n"
        for alias, login in logins.items()
    ]
    if values.jump:
        config.append("Host site\n ProxyJump jump\n")
    config.append(
        f'Host *\n IdentityFile "{folder}/key"\n IdentitiesOnly yes\n BatchMode yes\n LogLevel ERROR\n'
        f' UserKnownHostsFile "{folder}/known_hosts"\n GlobalKnownHostsFile /dev/null\n StrictHostKeyChecking yes\n'
        " UpdateHostKeys no\n ConnectTimeout 20\n ServerAliveInterval 10\n ServerAliveCountMax 3\n"
    )
    known = [f"{alias} {line}\n" for alias, login in logins.items() for line in login.hostKey.splitlines()]
    write_atomically(folder / "config", "".join(config).encode())
    write_atomically(folder / "known_hosts", "".join(known).encode())
    # ssh refuses a key that others can read, that has CRLF, or that lacks its last newline.
    write_atomically(folder / "key", key.read_text("utf-8-sig").strip().encode() + b"\n")
    return ["ssh", "-F", str(folder / "config"), "-T", "site"]
