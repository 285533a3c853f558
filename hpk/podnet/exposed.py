"""The Services that `hpk expose` has given a socket. The command writes the list, and the kubelet serves it."""

import zlib
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder

EGRESS_SOCKET = "egress"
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
