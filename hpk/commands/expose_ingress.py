"""`hpk expose --ingress`: the forwards that lead to Traefik, and the addresses of the Ingresses behind it."""

import asyncio
import time
from collections.abc import Iterable, Iterator

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.commands.expose import check_own_cluster, forwarding
from hpk.commands.progress import step, warn
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api, path_of
from hpk.podnet import exposed
from hpk.state.layout import ClusterFolder
from hpk.state.notices import read_notices

HTTP_PORT, HTTPS_PORT = 8080, 8443  # on the user's computer
PATIENCE = 300  # seconds; the first start downloads Traefik


@frozen
class Address:
    url: str
    host: str
    ingress: str  # NAMESPACE/NAME

    @property
    def resolves(self) -> bool:
        """Whether browsers take the name for their own computer."""
        return self.host.rpartition(".")[2] == "localhost"


def expose_ingresses(folder: ClusterFolder, info: ClusterInfo, port: int | None) -> tuple[str, list[Address]]:
    """Returns the ssh command too. HTTPS, if any Ingress has it, takes the port after one that is given."""
    check_own_cluster(info)
    http, https = (port, port + 1) if port else (HTTP_PORT, HTTPS_PORT)
    addresses = list(addresses_of(asyncio.run(_served(folder)), http, https))
    forwards = [(http, info.sockets / exposed.INGRESS_SOCKET)]
    if any(address.url.startswith("https:") for address in addresses):
        forwards.append((https, info.sockets / exposed.INGRESS_TLS_SOCKET))
    return forwarding(forwards, info), addresses


def addresses_of(ingresses: Iterable[Json], http: int, https: int) -> Iterator[Address]:
    for ingress in ingresses:
        spec, meta = ingress["spec"], ingress["metadata"]
        secured = {host for entry in spec.get("tls", ()) for host in entry.get("hosts") or ("",)}
        places = [
            (rule.get("host", ""), path.get("path") or "/")
            for rule in spec.get("rules", ())
            for path in rule.get("http", {}).get("paths", ())
        ]
        for host, path in dict.fromkeys([*places, *([("", "/")] if "defaultBackend" in spec else [])]):
            scheme, port = ("https", https) if secured & {"", host, f"*.{host.partition('.')[2]}"} else ("http", http)
            name = host or "localhost"
            url = f"{scheme}://{name}:{port}{'' if path == '/' else path}"
            yield Address(url, name, f"{meta['namespace']}/{meta['name']}")


async def _served(folder: ClusterFolder) -> list[Json]:
    """hpk's Ingresses, once each has its address."""

    async def fetch() -> list[Json]:
        return list((await api.request("GET", path_of(exposed.INGRESSES)))["items"])

    def ours(ingresses: list[Json]) -> list[Json]:
        if problem := read_notices(folder).get(exposed.INGRESS_NOTICE):
            raise HpkError(problem)
        return [each for each in ingresses if exposed.class_of(each) == exposed.INGRESS_CLASS]

    async with Api(folder.kubeconfig) as api:
        if not await api.get(path_of(exposed.INGRESS_CLASSES, name=exposed.INGRESS_CLASS)):
            raise HpkError(f"there is no IngressClass {exposed.INGRESS_CLASS}; `hpk down` and `hpk up` make it")
        served = ours(every := await fetch())
        for ingress in (each for each in every if each not in served):
            name, its_class = "{namespace}/{name}".format(**ingress["metadata"]), exposed.class_of(ingress)
            warn(
                f"Ingress {name} has {f'the class {its_class}' if its_class else 'no class'}. Give it "
                f"`ingressClassName: {exposed.INGRESS_CLASS}`, or expose the Service of its own controller."
            )
        if not all(map(exposed.address_of, served)):
            deadline = time.monotonic() + PATIENCE
            with step("Starting Traefik"):
                while not all(map(exposed.address_of, served := ours(await fetch()))):
                    if time.monotonic() > deadline:
                        raise HpkError("Traefik has not started yet; see `hpk logs controllers`")
                    await asyncio.sleep(0.3)
    return served
