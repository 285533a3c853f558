"""TLS contexts that follow their files, so that renewed certificates take effect without a restart."""

import functools
import socket
import ssl
from pathlib import Path

from hpk.base.threads import Refreshed
from hpk.state.layout import ClusterFolder

SERVER_NAME = "hpk-link"
# asyncio drops unsent data once a close has taken this long, and a reader may stall for a long time.
CLOSE_SECONDS = 3600
SILENCE_SECONDS = 30


class TlsIdentity:
    """A certificate, its key, and the authorities that peers must come from."""

    def __init__(self, certificate: Path, key: Path, *authorities: Path, server: bool, optional: bool = False) -> None:
        """With `optional`, a server also shakes hands with clients that show no certificate."""
        self._files = certificate, key, *authorities
        self._server, self._optional = server, optional
        self._stamp: list[tuple[int, int]] = []
        self._context: ssl.SSLContext | None = None
        self.current = Refreshed(self.context).get  # for use on an event loop, which a stalled mount must not hold up

    def context(self) -> ssl.SSLContext:
        """Checks the files, which blocks. Raises OSError only if the files have never been usable."""
        try:
            stamp = [(found.st_ino, found.st_mtime_ns) for found in map(Path.stat, self._files)]
            if self._context is None or stamp != self._stamp:
                self._context, self._stamp = self._load(), stamp
        except OSError:  # Halfway through a renewal, the key does not match the certificate.
            if self._context is None:
                raise
        return self._context

    def _load(self) -> ssl.SSLContext:
        certificate, key, *authorities = self._files
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if self._server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_OPTIONAL if self._optional else ssl.CERT_REQUIRED
        context.load_cert_chain(certificate, key)
        for authority in authorities:
            context.load_verify_locations(authority)
        if self._server:
            context.num_tickets = 0  # Every connection must show its certificate afresh.
        return context


def link_identity(folder: ClusterFolder, *, server: bool) -> TlsIdentity:
    name = "link-server" if server else "link-agent"
    return _identity(folder.certificate(name), folder.key(name), folder.certificate("link-ca"), server=server)


_identity = functools.lru_cache(maxsize=2)(TlsIdentity)  # A forked agent inherits its forker's, already loaded.


def keep_alive(connection: socket.socket, *, always_read: bool = False) -> None:
    """Have the kernel notice a dead peer within SILENCE_SECONDS, which costs an idle process nothing.

    Probes go out only while no data waits. `always_read` also limits how long data may wait, which would cut off
    a peer that merely reads slowly.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS // 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, SILENCE_SECONDS // 6)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    if always_read:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
