"""Connections from the node to the control plane, made on a pod's behalf."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable

from hpk.base.streams import Stream
from hpk.link.tls import SERVER_NAME, TlsIdentity, keep_alive
from hpk.podnet import node
from hpk.state.layout import ClusterFolder, Contact

CONNECT_SECONDS = 3


class Upstream:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        name = "link-agent"
        self._identity = TlsIdentity(
            folder.certificate(name), folder.key(name), folder.certificate("link-ca"), server=False
        )
        self._address = ""  # the one that worked last

    async def api(self) -> Stream:
        return await self._open(lambda contact: contact.api_port, None)

    async def dns(self) -> Stream:
        return await self._open(lambda contact: contact.dns_port, self._identity.context())

    async def home(self, ip: str, port: int) -> Stream:
        """A connection to an address of the cluster that the Node has joined."""
        reader, writer = await self._open(lambda contact: contact.home_port, self._identity.context())
        with contextlib.ExitStack() as undo:
            undo.callback(writer.close)
            writer.write(f"CONNECT {ip}:{port} HTTP/1.1\r\n\r\n".encode())
            if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                raise ConnectionRefusedError(f"the home cluster did not connect to {ip} port {port}")
            undo.pop_all()
        return reader, writer

    async def _open(self, port_of: Callable[[Contact], int], tls: ssl.SSLContext | None) -> Stream:
        """The contact is read each time, since the control plane can move."""
        contact = node.read_contact(self._folder)
        failure = OSError(f"{self._folder.contact} names no address")
        for address in sorted(contact.addresses, key=lambda address: address != self._address):
            try:
                connection = await asyncio.wait_for(node.connect(address, port_of(contact)), CONNECT_SECONDS)
                keep_alive(connection)
                stream = await asyncio.open_connection(sock=connection, ssl=tls, server_hostname=tls and SERVER_NAME)
            except OSError as error:
                failure = error
            else:
                self._address = address
                return stream
        raise failure
