"""The sockets that `hpk expose` leads to.

For Services, the command writes a list, and the kubelet serves it. The kubelet also serves the API's socket, and the
controllers those of the Ingresses.
"""

import zlib
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder

EGRESS_SOCKET = "egress"
API_SOCKET, INGRESS_SOCKET, INGRESS_TLS_SOCKET = "api", "ingress", "ingress-tls"
INGRESSES, INGRESS_CLASSES = "networking.k8s.io/v1/ingresses", "networking.k8s.io/v1/ingressclasses"
INGRESS_CLASS = "hpk"
INGRESS_NOTICE = "ingress"  # the topic that says why Ingresses are not served
RELOAD = "POST /exposed HTTP/1.1"  # on the egress socket
_MAX_PATH = 100  # OpenSSH and the kernel take 108 bytes


@frozen
class Exposure:
    namespace: str
    service: str
    port: int

    def socket(self, sockets: Path) -> Path:
        name = f"{self.service}.{self.namespace}.{self.port}"
        if len(bytes(sockets / name)) > _MAX_PATH:
            name = f"{zlib.crc32(name.encode()):08x}"
        return sockets / name


@frozen
class _Exposed:
    services: tuple[Exposure, ...] = ()


def read_exposed(folder: ClusterFolder) -> tuple[Exposure, ...]:
    return (read_record(folder.exposed, _Exposed) or _Exposed()).services


def write_exposed(folder: ClusterFolder, services: tuple[Exposure, ...]) -> None:
    write_record(folder.exposed, _Exposed(services))


def class_of(ingress: Json) -> str:
    annotated = ingress["metadata"].get("annotations", {}).get("kubernetes.io/ingress.class", "")
    return str(ingress["spec"].get("ingressClassName") or annotated)


def address_of(ingress: Json) -> list[Json]:
    return list(ingress.get("status", {}).get("loadBalancer", {}).get("ingress", ()))
