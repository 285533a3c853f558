"""Registry passwords from imagePullSecrets and from the user's own files, matched as the kubelet matches them."""

import base64
import fnmatch
import json
import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import field
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.config.settings import registry_name

log = logging.getLogger(__name__)

_HELPER_TIMEOUT = 30
_DOCKER_HUB = "https://index.docker.io/v1/"  # what `docker login` calls it


@frozen
class Login:
    place: str  # a host, which may have wildcards, and perhaps the start of a repository's path
    username: str
    password: str = field(repr=False)
    identity_token: str = field(default="", repr=False)

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()

    def covers(self, host: str, repository: str) -> bool:
        own_host, _, path = self.place.partition("/")
        patterns, labels = own_host.split("."), host.split(".")
        same_host = len(patterns) == len(labels) and all(map(fnmatch.fnmatchcase, labels, patterns))
        return (own_host == host or same_host) and repository.startswith(path)


def from_secrets(secrets: Sequence[Json]) -> tuple[Login, ...]:
    logins: list[Login] = []
    for secret in secrets:
        data = secret.get("data") or {}
        try:
            logins += _parse(base64.b64decode(data.get(".dockerconfigjson") or data.get(".dockercfg") or "e30="))
        except ValueError:
            log.warning("the pull secret %s is not a Docker configuration", secret.get("metadata", {}).get("name"))
    return tuple(logins)


def from_home(hosts: Sequence[str]) -> tuple[list[Login], list[str]]:
    """What the user's container tools have stored, and why a file or a helper that was asked for `hosts` failed.

    Only these files may name a helper. A pull secret never makes hpk run a program.
    """
    logins: list[Login] = []
    problems: list[str] = []
    for path in filter(os.path.isfile, _login_files()):
        try:
            text = path.read_bytes() or b"{}"
            for helper, server in _helpers(text, hosts):
                try:
                    logins += _ask(helper, server)
                except (OSError, ValueError, subprocess.TimeoutExpired) as error:
                    problems.append(f"{helper}, which {path} names, failed: {error}")
            logins += _parse(text)
        except (OSError, ValueError) as error:
            problems.append(f"cannot use {path}: {getattr(error, 'strerror', error)}")
    return logins, problems


def matching(logins: Sequence[Login], host: str, repository: str) -> list[Login]:
    """The logins that cover the repository, with the most specific first."""
    return sorted((login for login in logins if login.covers(host, repository)), key=lambda login: -len(login.place))


def _login_files() -> list[Path]:
    def place(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable, "").strip() or default).expanduser()

    return [
        place("DOCKER_CONFIG", "~/.docker") / "config.json",
        place("REGISTRY_AUTH_FILE", f"/run/containers/{os.getuid()}/auth.json"),
        place("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}") / "containers/auth.json",
        place("XDG_CONFIG_HOME", "~/.config") / "containers/auth.json",
        place("APPTAINER_CONFIGDIR", "~/.apptainer") / "docker-config.json",
        place("SINGULARITY_CONFIGDIR", "~/.singularity") / "docker-config.json",
        Path.home() / ".dockercfg",
    ]


def _helpers(text: bytes, hosts: Sequence[str]) -> list[tuple[str, str]]:
    """Each helper to ask, with the name under which it knows the host."""
    try:
        config = json.loads(text)
        own = {_host(server): (helper, server) for server, helper in (config.get("credHelpers") or {}).items()}
        spelled = {"docker.io": _DOCKER_HUB} | {_host(server): server for server in config.get("auths") or {}}
        asked = [own.get(host) or (config.get("credsStore"), spelled.get(host, host)) for host in hosts]
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("not a Docker configuration") from error
    return [(f"docker-credential-{helper}", server) for helper, server in asked if helper]


def _host(server: str) -> str:
    return registry_name(server.strip().rpartition("://")[2].partition("/")[0])


def _ask(helper: str, server: str) -> list[Login]:
    # A shell loads the program, since Python may hold its global lock until then, and the helper's mount may stall.
    command = ["/bin/sh", "-c", 'exec "$0" get', helper]
    result = subprocess.run(command, input=server, capture_output=True, text=True, timeout=_HELPER_TIMEOUT, check=False)
    if result.returncode:
        if "credentials not found" in result.stdout + result.stderr:
            return []
        raise OSError(f"{(result.stderr or result.stdout).strip() or result.returncode!s:.200}")
    reply = json.loads(result.stdout)
    if not isinstance(reply, dict):
        raise ValueError("its answer is not a login")
    username, secret = str(reply.get("Username", "")), str(reply.get("Secret", ""))
    entry = {"identitytoken": secret} if username == "<token>" else {"username": username, "password": secret}
    return list(_logins({server: entry}))


def _parse(text: bytes) -> list[Login]:
    try:
        config = json.loads(text)
        return list(_logins(config.get("auths", config) or {}))
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("not a Docker configuration") from error


def _logins(entries: Json) -> Iterator[Login]:
    """An entry that makes no sense is passed over, so that it does not cost the other registries their logins."""
    for place, entry in entries.items():
        try:
            username, password, token = (str(entry.get(key) or "") for key in ("username", "password", "identitytoken"))
            if auth := entry.get("auth"):
                # `echo USER:PASSWORD | base64` leaves a line's end.
                username, _, password = base64.b64decode(auth + "==").decode().rstrip("\r\n").partition(":")
        except (AttributeError, TypeError, ValueError):
            continue
        host, _, path = place.strip().rpartition("://")[2].partition("/")
        path = f"{path}/".removeprefix("v1/").removeprefix("v2/").rstrip("/")
        if username or password or token:
            yield Login(f"{registry_name(host)}/{path}", username, password, token)
