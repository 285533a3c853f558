"""What the site must know of the home cluster, the one that it joins."""

import asyncio
import base64
import contextlib
import ipaddress
import urllib.parse
from typing import Literal

from pydantic import BaseModel

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.streams import Stream
from hpk.kube.api import Api, ApiError, path_of

GREETING = b"\nhpk tunnel 1\n"  # what a login shell prints before this is skipped
API, KUBELET = "api", "kubelet"  # targets in the tunnel; the others are IP:PORT
NOTE_SECONDS = 5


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
