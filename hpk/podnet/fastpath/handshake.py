"""What two agents say on a node-to-node connection before they hand it to their programs.

    server: a fresh nonce
    client: its own nonce, the pod addresses of both ends, a tag
    server: a tag, if the connection waits in the program's listener; else it hangs up
    client: one byte, once its program has the socket; else it hangs up

Each tag covers both nonces, so neither can be replayed, and the server's node address and port, so a stranger who
listens where a pod used to be cannot stand between two real agents.
"""

import contextlib
import hashlib
import hmac
import os
import socket
import struct

from hpk.podnet.fastpath.tasks import READ, Task

Address = tuple[str, int]
NONCE_SIZE = TAG_SIZE = 16
_BODY = struct.Struct("!16s4sH4sH")
REQUEST_SIZE = _BODY.size + TAG_SIZE
COMMIT = b"\x01"


class Handshake:
    def __init__(self, key: bytes, server: Address, nonce: bytes) -> None:
        self._state = hashlib.blake2b(_pack(server) + nonce, key=key, digest_size=TAG_SIZE, person=b"hpk switch 1")

    def request(self, source: Address, target: Address) -> bytes:
        body = os.urandom(NONCE_SIZE) + _pack(source) + _pack(target)
        self._state.update(body)
        return body + self._tag(b"client")

    def read_request(self, request: bytes) -> tuple[Address, Address] | None:
        """The source and the target, if a holder of the key made this request for this connection."""
        body, tag = request[: _BODY.size], request[_BODY.size :]
        self._state.update(body)
        if not hmac.compare_digest(tag, self._tag(b"client")):
            return None
        _, source, source_port, target, target_port = _BODY.unpack(body)
        return (socket.inet_ntoa(source), source_port), (socket.inet_ntoa(target), target_port)

    def consent(self) -> bytes:
        return self._tag(b"server")

    def is_consent(self, reply: bytes) -> bool:
        return hmac.compare_digest(reply, self.consent())

    def _tag(self, role: bytes) -> bytes:
        state = self._state.copy()
        state.update(role)
        return state.digest()


def receive(sock: socket.socket, size: int, seconds: float) -> Task[bytes]:
    """One message, which is sent and so arrives in one piece. Empty if the peer hung up. Raises TimeoutError."""
    with contextlib.suppress(BlockingIOError):
        return sock.recv(size, socket.MSG_DONTWAIT)
    if not (yield sock.fileno(), READ, seconds):
        raise TimeoutError
    return sock.recv(size, socket.MSG_DONTWAIT)


def _pack(address: Address) -> bytes:
    return socket.inet_aton(address[0]) + address[1].to_bytes(2)
