"""Reads a kubeconfig's current context into what a client needs."""

import base64
import ssl
from pathlib import Path
from typing import Any

import yaml

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.libc import memfd_create
from hpk.base.records import Json


@frozen
class Credentials:
    server: str
    tls: ssl.SSLContext
    authority: bytes  # PEM; empty where the system's CAs serve
    server_name: str | None = None
    token: str = ""
    token_file: Path | None = None

    def headers(self) -> dict[str, str]:
        """Reads the token's file, if there is one, because the token in it is renewed."""
        token = self.token_file.read_text().strip() if self.token_file else self.token
        return {"Authorization": f"Bearer {token}"} if token else {}


def load_credentials(path: Path) -> Credentials:
    try:
        config = yaml.safe_load(path.read_bytes())
        context = _named(config, "context", config["current-context"])
        return _credentials(
            path, _named(config, "cluster", context["cluster"]), _named(config, "user", context["user"])
        )
    except KeyError as error:
        raise HpkError(f"the kubeconfig {path} lacks {error}") from error
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise HpkError(f"cannot use the kubeconfig {path}: {error}") from error


def _named(config: Json, kind: str, name: str) -> Any:
    return {entry["name"]: entry[kind] for entry in config[f"{kind}s"]}[name]


def _credentials(path: Path, cluster: Json, user: Json) -> Credentials:
    def content(section: Json, key: str) -> bytes:
        if section.get(f"{key}-data"):
            return base64.b64decode(section[f"{key}-data"])
        return (path.parent / str(section[key])).read_bytes() if section.get(key) else b""

    if user.get("exec") or user.get("auth-provider"):
        raise ValueError("it logs in through a plug-in; use a token or a client certificate")
    authority = content(cluster, "certificate-authority")
    tls = ssl.create_default_context(cadata=authority.decode() or None)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' CAs lack the extensions that it demands.
    if cluster.get("insecure-skip-tls-verify"):
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if certificate := content(user, "client-certificate"):
        # ssl reads keys only from files, and this one must not touch a disk.
        with open(memfd_create("client"), "wb", buffering=0) as file:
            file.write(certificate + b"\n" + content(user, "client-key"))
            tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    token_file = path.parent / user["tokenFile"] if user.get("tokenFile") else None
    server = cluster["server"].rstrip("/")
    return Credentials(server, tls, authority, cluster.get("tls-server-name"), user.get("token", ""), token_file)
