"""The files that a state folder has in addition once it has joined a cluster."""

import json
import urllib.parse

from pydantic import ValidationError

from hpk.base.records import Json
from hpk.join.invitation import Invitation
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

TUNNEL_SOCKET = "tunnel"


def kubeconfig_of(cluster: Json, user: Json) -> Json:
    entries = {"cluster": cluster, "user": user, "context": {"cluster": "hpk", "user": "hpk"}}
    config = {f"{kind}s": [{"name": "hpk", kind: entry}] for kind, entry in entries.items()}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "hpk", **config}


class Membership:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._invitation = folder.root / "invitation.json"  # hpk join
        self._token = folder.root / "token"  # hpk join, and then the gateway

    def invitation(self) -> Invitation | None:
        """The one last accepted, less its token. None if the file is missing or damaged."""
        try:
            return Invitation.model_validate_json(self._invitation.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def accept(self, invitation: Invitation, user: Json | None, relay_port: int) -> None:
        """`user` is as in a kubeconfig; without one, the invitation's token serves."""
        write_atomically(self._invitation, invitation.model_dump_json(exclude={"token"}).encode())
        write_atomically(self._folder.certificate("ca"), invitation.client_authority.encode())
        self.renew_token(invitation.token)
        server = invitation.routes.server
        relay = urllib.parse.urlsplit(server)._replace(netloc=f"127.0.0.1:{relay_port}").geturl()
        own = relay if invitation.endpoint else server  # `hpk join --leave` needs it once the gateway has stopped
        for path, url in {self._folder.service_kubeconfig: relay, self._folder.kubeconfig: own}.items():
            config = kubeconfig_of({**invitation.cluster, "server": url}, user or {"tokenFile": str(self._token)})
            write_atomically(path, json.dumps(config).encode())

    def renew_token(self, token: str) -> None:
        if token and not (self._token.exists() and self._token.read_text() == token):
            write_atomically(self._token, token.encode())
