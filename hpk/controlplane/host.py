"""What the control plane needs of the host that it starts on: addresses, ports and a folder for sockets."""

import contextlib
import fcntl
import ipaddress
import os
import random
import socket
import struct
import tempfile
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterPorts

PORTS = range(20000, 30000)  # below NodePorts, and below the ports that the kernel hands to outgoing connections
SIOCGIFADDR = 0x8915
_HOST_ONLY = ("lo", "docker", "virbr", "podman", "cni")


def addresses(preferred: str = "") -> tuple[str, ...]:
    """This host's IPv4 addresses, first the one that compute nodes are most likely to reach."""
    named = ""
    with contextlib.suppress(OSError, UnicodeError):
        named = socket.gethostbyname(socket.gethostname())
    found = [_address_of(name) for _, name in socket.if_nameindex() if not name.startswith(_HOST_ONLY)]
    usable = [address for address in dict.fromkeys(found) if address and not address.startswith("169.254.")]

    def rank(address: str) -> tuple[bool, ...]:
        same_subnet = address.rpartition(".")[0] == preferred.rpartition(".")[0]  # as on another login node
        return address != preferred, not same_subnet, address != named, not ipaddress.ip_address(address).is_private

    return tuple(sorted(usable, key=rank)) or ("127.0.0.1",)


def free_ports(previous: ClusterPorts | None) -> ClusterPorts:
    """The last start's ports where they are free, since running pods and copies of the kubeconfig know them."""
    chosen: dict[str, int] = {}
    for name in ClusterPorts.model_fields:
        candidates = ([getattr(previous, name)] if previous else []) + random.sample(PORTS, 200)
        port = next((port for port in candidates if port not in chosen.values() and _is_free(port)), None)
        if port is None:
            raise HpkError(f"found no free port from {PORTS[0]} to {PORTS[-1]} on {socket.gethostname()}")
        chosen[name] = port
    return ClusterPorts(**chosen)


def socket_folder(previous: Path | None) -> Path:
    """Not under $TMPDIR or $XDG_RUNTIME_DIR if it can be helped: those can be long, shared, or gone after logout."""
    if previous:  # people point `ssh -L` at sockets in it
        with contextlib.suppress(OSError):
            previous.mkdir(mode=0o700)
            return previous
    for base in ("/tmp", "/dev/shm", "/var/tmp", os.environ.get("XDG_RUNTIME_DIR", "/tmp")):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="hpk-control-", dir=base))
    raise HpkError("cannot make a folder for sockets in /tmp, /dev/shm or /var/tmp; are they full?")


def _address_of(interface: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", interface.encode()))[20:24])
    return ""


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True
