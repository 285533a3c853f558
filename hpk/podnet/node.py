"""Finds the compute node's own address, and connects from the node."""

import asyncio
import contextlib
import fcntl
import socket
from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, Contact

_SIOCGIFADDR = 0x8915


def read_contact(folder: ClusterFolder) -> Contact:
    contact = read_record(folder.contact, Contact)
    if not contact:
        raise HpkError(f"{folder.contact} is missing; is the cluster up?")
    return contact


def node_address(contact: Contact, interface: str) -> str:
    """The address of the named interface, else the one that leads to the control plane, else any but loopback."""
    if interface and (address := interface_address(interface)):
        return address
    for target in contact.addresses:
        with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
            probe.connect((target, contact.link_port))  # This only looks up the route.
            if not (address := probe.getsockname()[0]).startswith("127."):
                return str(address)
    addresses = (interface_address(name) for _, name in socket.if_nameindex())
    return next((address for address in addresses if address and not address.startswith("127.")), "127.0.0.1")


def interface_address(name: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24])
        except OSError:
            return ""


async def connect(host: str, port: int, create: Callable[[int], socket.socket] = socket.socket) -> socket.socket:
    """A non-blocking TCP connection to the first of the host's addresses that answers."""
    loop = asyncio.get_running_loop()
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await in_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    errors: list[OSError] = []
    for family, *_, address in found:
        with contextlib.ExitStack() as undo:
            try:
                connection = undo.enter_context(create(family))
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(connection, address)
            except OSError as error:
                errors.append(error)
            else:
                undo.pop_all()
                return connection
    raise errors[0]
