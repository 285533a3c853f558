"""What the site must know of the home cluster, and the files in which it keeps that."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import urllib.parse
from typing import Literal

from pydantic import BaseModel, ValidationError

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.streams import Stream
from hpk.kube.api import Api, ApiError, path_of
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

GREETING = b"\nhpk tunnel 1\n"  # what a login shell prints before this is skipped
API, KUBELET = "api", "kubelet"  # targets in the tunnel; the others are IP:PORT
NOTE_SECONDS = 5
TUNNEL_SOCKET = "tunnel"


class Routes(BaseModel, frozen=True):
    """Where the home end of the tunnel leads."""

    server: str  # the API server's URL
    api_ip: str  # its ClusterIP
    services: bool = True  # to any other address too

    async def dial(self, target: str) -> Stream:
        if target in (API, f"{self.api_ip}:443"):
            url = urllib.parse.urlsplit(self.server)
            return await asyncio.open_connection(url.hostname, url.port or 443)
        if not self.services:
            raise PermissionError("the chart's value homeServices is false")
        return await asyncio.open_connection(*home_address(target))


def home_address(target: str) -> tuple[str, int]:
    """Pods get the home cluster's network, but not what belongs to the machine at the tunnel's end."""
    host, _, port = target.rpartition(":")
    try:
        address, number = ipaddress.IPv4Address(host), int(port)
    except ValueError:
        raise PermissionError("it is not an IPv4 address with a port") from None
    if address.is_loopback or address.is_link_local or not 0 < address.packed[0] < 224 or not 0 < number < 65536:
        raise PermissionError("the tunnel does not lead there")
    return host, number


class Invitation(BaseModel, frozen=True):
    version: Literal[1] = 1
    node: str
    cluster_uid: str  # of its kube-system namespace
    routes: Routes
    cluster: Json  # as in a kubeconfig, with no file named
    client_authority: str  # PEM; it signs the certificate that the API server shows to kubelets
    token: str = ""
    endpoint: tuple[str, int] | None = None  # the chart's pod; without one, the site reaches the cluster by itself
    settings: list[str] = []  # as for --set


async def invite(api: Api, node: str) -> Invitation:
    """Raises HpkError if the cluster does not answer, or if the name is another kind of Node's."""
    existing = await api.get(path_of("nodes", name=node))
    if existing and existing["metadata"].get("labels", {}).get("type") != "virtual-kubelet":
        raise HpkError(f"the cluster has another Node called {node}; choose a different name")
    system = await api.request("GET", path_of("namespaces", name="kube-system"))
    service = await api.request("GET", path_of("services", "default", "kubernetes"))
    credentials = api.credentials
    cluster: Json = {"tls-server-name": credentials.server_name or urllib.parse.urlsplit(credentials.server).hostname}
    if credentials.authority:
        cluster["certificate-authority-data"] = base64.b64encode(credentials.authority).decode()
    elif not credentials.tls.check_hostname:
        cluster["insecure-skip-tls-verify"] = True
    return Invitation(
        node=node,
        cluster_uid=system["metadata"]["uid"],
        routes=Routes(server=credentials.server, api_ip=service["spec"]["clusterIP"]),
        cluster=cluster,
        client_authority=await _client_authority(api),
    )


async def remove_node(api: Api, node: str) -> None:
    """The cluster then removes the Node's pods and its Lease."""
    if await api.get(path_of("nodes", name=node)):
        await api.request("DELETE", path_of("nodes", name=node))


async def _client_authority(api: Api) -> str:
    """Some distributions sign clients with another CA than servers."""
    with contextlib.suppress(ApiError, KeyError):
        published = await api.request("GET", path_of("configmaps", "kube-system", "extension-apiserver-authentication"))
        return str(published["data"]["client-ca-file"])
    if not api.credentials.authority:
        raise HpkError("cannot learn the cluster's CA: put certificate-authority-data into the kubeconfig")
    return api.credentials.authority.decode()


def kubeconfig_of(cluster: Json, user: Json) -> Json:
    entries = {"cluster": cluster, "user": user, "context": {"cluster": "hpk", "user": "hpk"}}
    config = {f"{kind}s": [{"name": "hpk", kind: entry}] for kind, entry in entries.items()}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "hpk", **config}


class Joined:
    """The files that a state folder gains when it joins a cluster."""

    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder

    def invitation(self) -> Invitation | None:
        """The latest that was accepted, without its token. None if the file is missing or damaged."""
        try:
            return Invitation.model_validate_json(self._folder.invitation.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def accept(self, invitation: Invitation, user: Json | None, relay_port: int) -> None:
        """`user` is as in a kubeconfig; without one, the invitation's token serves."""
        write_atomically(self._folder.invitation, invitation.model_dump_json(exclude={"token"}).encode())
        write_atomically(self._folder.certificate("ca"), invitation.client_authority.encode())
        self.renew_token(invitation.token)
        server = invitation.routes.server
        relay = urllib.parse.urlsplit(server)._replace(netloc=f"127.0.0.1:{relay_port}").geturl()
        own = relay if invitation.endpoint else server  # `hpk join --leave` needs it once the gateway has stopped
        for path, url in {self._folder.service_kubeconfig: relay, self._folder.kubeconfig: own}.items():
            config = kubeconfig_of(
                {**invitation.cluster, "server": url}, user or {"tokenFile": str(self._folder.token)}
            )
            write_atomically(path, json.dumps(config).encode())

    def renew_token(self, token: str) -> None:
        if token and not (self._folder.token.exists() and self._folder.token.read_text() == token):
            write_atomically(self._folder.token, token.encode())
