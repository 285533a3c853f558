"""`hpk expose`: has the kubelet open a Unix socket that leads to a Service, for `ssh -L` to forward."""

import asyncio
import getpass
import itertools
import re
import shlex
import socket
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.env import checked_name
from hpk.commands.progress import note
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api, path_of
from hpk.podnet.exposed import EGRESS_SOCKET, RELOAD, Exposure, read_exposed, write_exposed
from hpk.state.layout import ClusterFolder


def expose_service(folder: ClusterFolder, info: ClusterInfo, namespace: str, service: str, port: str) -> list[Exposure]:
    name, port = _parse(service, port)
    added = [Exposure(namespace, name, number) for number in _ports(folder, namespace, name, port)]
    _store(folder, info, [*read_exposed(folder), *added])
    return added


def list_exposed(folder: ClusterFolder, info: ClusterInfo) -> list[tuple[str, str, int, str]]:
    return [(item.namespace, item.service, item.port, ssh_line([item], info)) for item in read_exposed(folder)]


def remove_exposed(folder: ClusterFolder, info: ClusterInfo, namespace: str, service: str, port: str) -> None:
    name, port = _parse(service, port)
    exposed = read_exposed(folder)
    gone = [item for item in exposed if (item.namespace, item.service) == (namespace, name)]
    if port:
        numbers = [int(port)] if port.isdecimal() else _ports(folder, namespace, name, port)
        gone = [item for item in gone if item.port in numbers]
    if not gone:
        raise HpkError(
            f"{f'port {port} of ' if port else ''}Service {name} in the namespace {namespace} is not exposed"
        )
    _store(folder, info, [item for item in exposed if item not in gone])


def _parse(service: str, port: str) -> tuple[str, str]:
    """A Service may also be written as kubectl takes it, such as svc/web:80."""
    name, _, suffix = re.sub(r"(?i)^(svc|services?)/", "", service.strip()).partition(":")
    return checked_name(name, "Service"), (port or suffix).strip().lower()


def _ports(folder: ClusterFolder, namespace: str, name: str, wanted: str) -> list[int]:
    async def fetch() -> Json | None:
        async with Api(folder.kubeconfig if folder.kubeconfig.exists() else folder.service_kubeconfig) as api:
            return await api.get(path_of("services", namespace, name))

    service = asyncio.run(fetch())
    if not service:
        raise HpkError(f"there is no Service {name} in the namespace {namespace}; see `kubectl get services -A`")
    if service["spec"].get("type") == "ExternalName":
        raise HpkError(f"Service {name} is only another name for {service['spec']['externalName']}")
    ports = [port for port in service["spec"].get("ports", ()) if port["protocol"] == "TCP"]
    chosen = [port["port"] for port in ports if wanted in ("", port.get("name"), str(port["port"]))]
    if not chosen:
        others = f" {wanted}; it has {', '.join(str(port['port']) for port in ports)}" if ports else ""
        raise HpkError(f"Service {name} has no TCP port{others}")
    return chosen


def _store(folder: ClusterFolder, info: ClusterInfo, exposed: list[Exposure]) -> None:
    exposed = list(dict.fromkeys(exposed))
    if info.host != socket.gethostname():
        write_exposed(folder, tuple(exposed))
        note(f"The kubelet runs on {info.host}, and takes this up in a few seconds.")
        return
    with socket.socket(socket.AF_UNIX) as kubelet:
        kubelet.settimeout(30)
        try:
            kubelet.connect(str(info.sockets / EGRESS_SOCKET))
        except OSError as error:
            raise HpkError("the kubelet does not answer; see `hpk status`") from error
        write_exposed(folder, tuple(exposed))
        kubelet.sendall(f"{RELOAD}\r\n\r\n".encode())
        status = kubelet.recv(4096).decode().strip()
    if status != "HTTP/1.1 200 OK":
        raise HpkError(f"the kubelet could not open the socket: {status.removeprefix('HTTP/1.1 502 ')}")


def local_ports(exposures: list[Exposure], first: int | None = None) -> list[int]:
    """A port for each that needs no privilege on the user's computer: 80 becomes 8080, or the next if that is taken."""
    if first:
        return list(range(first, first + len(exposures)))
    ports = [item.port for item in exposures]
    for index, port in enumerate(ports):
        if port < 1024:
            ports[index] = next(free for free in itertools.count(port + 8000) if free not in ports)
    return ports


def ssh_line(exposures: list[Exposure], info: ClusterInfo, first: int | None = None) -> str:
    sockets = (item.socket(info.sockets) for item in exposures)
    return forwarding(list(zip(local_ports(exposures, first), sockets, strict=True)), info)


def forwarding(forwards: list[tuple[int, Path]], info: ClusterInfo) -> str:
    """The ssh command that leads from ports of the user's computer to sockets of the control plane."""
    flags = [word for port, path in forwards for word in ("-L", f"{port}:{path}")]
    here, there = login_here(), f"{getpass.getuser()}@{socket.getfqdn(info.host)}"
    jump = () if here == there else ("-J", here)  # a compute node, or a login node that only its neighbours reach
    return shlex.join(["ssh", *flags, "-N", *jump, there])


def login_here() -> str:
    return f"{getpass.getuser()}@{socket.getfqdn(socket.gethostname())}"


def check_own_cluster(info: ClusterInfo) -> None:
    if info.joined:
        raise HpkError("this Node has joined another cluster, whose API server and Ingresses are its own")
