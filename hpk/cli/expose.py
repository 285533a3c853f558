"""`hpk expose`."""

import asyncio
import getpass
import re
import shlex
import socket

import click
import yaml

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.cli.ui import note, say, table
from hpk.commands.home import Home
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api, path_of
from hpk.podnet.exposed import EGRESS_SOCKET, RELOAD, Exposure, read_exposed, write_exposed
from hpk.state.layout import ClusterFolder


def _name(text: str, kind: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name := text.strip().lower()):
        raise HpkError(f"{text!r} is not the name of a {kind}")
    return name


def _namespace(_context: click.Context, _option: click.Parameter, given: str | None) -> str:
    if given is not None:
        return _name(given, "namespace")
    try:
        config = yaml.safe_load(Home.find().cluster.kubeconfig.read_bytes())
        contexts = {entry["name"]: entry["context"] for entry in config["contexts"]}
        return str(contexts[config["current-context"]]["namespace"] or "default")
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return "default"


namespace_option = click.option(
    "-n", "--namespace", callback=_namespace, help="The namespace. By default, the one that kubectl uses."
)


@click.command()
@namespace_option
@click.option("--port", default="", help="The Service's port, by number or name. By default, each TCP port.")
@click.option("--remove", is_flag=True, help="Close the way in.")
@click.argument("service", required=False)
def command(namespace: str, port: str, remove: bool, service: str | None) -> None:
    """Open a way in to a Service from your own computer.

    It prints the ssh command to run there. The way in is a Unix socket that only you can open. It follows the
    Service's pods, and stays across restarts until you remove it. Without SERVICE, list what is exposed.
    """
    home = Home.find()
    info, folder = home.running(), home.cluster
    if service is None:
        if remove:
            raise click.UsageError("say which Service to remove")
        rows = [(item.namespace, item.service, item.port, _ssh([item], info)) for item in read_exposed(folder)]
        table(("NAMESPACE", "SERVICE", "PORT", "FROM YOUR COMPUTER"), rows)
        return
    name, _, suffix = re.sub(r"(?i)^(svc|services?)/", "", service.strip()).partition(":")
    name, port = _name(name, "Service"), (port or suffix).strip().lower()
    if remove:
        _remove(folder, info, namespace, name, port)
        return
    added = [Exposure(namespace, name, number) for number in _ports(folder, namespace, name, port)]
    _store(folder, info, [*read_exposed(folder), *added])
    note("On your own computer, run:\n")
    say(_ssh(added, info))
    note(f"\nThen open {' or '.join(f'http://localhost:{_local_port(item)}' for item in added)}")


def _remove(folder: ClusterFolder, info: ClusterInfo, namespace: str, name: str, port: str) -> None:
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


def _local_port(exposure: Exposure) -> int:
    """One that needs no privilege on the user's computer: 80 becomes 8080."""
    return exposure.port if exposure.port >= 1024 else exposure.port + 8000


def _ssh(exposures: list[Exposure], info: ClusterInfo) -> str:
    forwards = [word for item in exposures for word in ("-L", f"{_local_port(item)}:{item.socket(info.sockets)}")]
    here, there = (f"{getpass.getuser()}@{socket.getfqdn(host)}" for host in (socket.gethostname(), info.host))
    jump = () if here == there else ("-J", here)  # a compute node, or a login node that only its neighbours reach
    return shlex.join(["ssh", *forwards, "-N", *jump, there])
