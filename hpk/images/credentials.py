"""Registry passwords from imagePullSecrets and from the user's own files, matched as the kubelet matches them."""

import base64
import contextlib
import fnmatch
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import field
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.config.settings import registry_name

log = logging.getLogger(__name__)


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


def from_home() -> tuple[Login, ...]:
    """What `docker login` and `apptainer registry login` have stored."""
    docker = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    logins: list[Login] = []
    for path in (docker / "config.json", Path.home() / ".apptainer/docker-config.json"):
        with contextlib.suppress(OSError, ValueError):
            logins += _parse(path.read_bytes())
    return tuple(logins)


def matching(logins: Sequence[Login], host: str, repository: str) -> list[Login]:
    """The logins that cover the repository, with the most specific first."""
    return sorted((login for login in logins if login.covers(host, repository)), key=lambda login: -len(login.place))


def _parse(text: bytes) -> list[Login]:
    try:
        config = json.loads(text)
        return list(_logins(config.get("auths", config)))
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("not a Docker configuration") from error


def _logins(entries: Json) -> Iterator[Login]:
    for place, entry in entries.items():
        username, password = str(entry.get("username", "")), str(entry.get("password", ""))
        if auth := entry.get("auth"):
            username, _, password = base64.b64decode(auth + "==").decode().partition(":")
        token = str(entry.get("identitytoken", ""))
        host, _, path = place.strip().rpartition("://")[2].partition("/")
        path = f"{path}/".removeprefix("v1/").removeprefix("v2/").rstrip("/")
        if username or password or token:
            yield Login(f"{registry_name(host)}/{path}", username, password, token)
