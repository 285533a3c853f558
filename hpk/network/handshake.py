"""How two agents prove to each other that they hold the cluster's key, and agree on the keys of a tunnel.

    caller -> MAGIC, its pod's address, the other pod's address, a nonce, a proof
    callee -> a nonce, a proof
    caller -> a proof

Each proof covers all that came before. Only the last shows that the caller is not a recording.
"""

import asyncio
import hmac
import os
import socket
from dataclasses import dataclass

MAGIC = b"hpk1"
_NONCE = _PROOF = 16
_HELLO = len(MAGIC) + 8 + _NONCE


@dataclass(frozen=True)
class Session:
    peer: bytes  # the other pod's address
    network_id: bytes  # three bytes: the cluster's VXLAN id
    send_key: bytes
    receive_key: bytes


async def call(connection: socket.socket, key: bytes, own: bytes, peer: bytes) -> Session:
    """Raises OSError."""
    send = asyncio.get_running_loop().sock_sendall
    story = MAGIC + own + peer + os.urandom(_NONCE)
    await send(connection, story + _derive(key, b"hello", story))
    story += await _read(connection, _NONCE)
    await _check(connection, _derive(key, b"callee", story))
    await send(connection, _derive(key, b"caller", story))
    return Session(peer, _network_id(key), _derive(key, b"forth", story), _derive(key, b"back", story))


async def answer(connection: socket.socket, key: bytes, own: bytes) -> Session:
    """Raises OSError. A caller without the key is told nothing."""
    story = await _read(connection, _HELLO)
    await _check(connection, _derive(key, b"hello", story))
    if story[:4] != MAGIC or story[8:12] != own or story[4:8] == own:
        raise ConnectionError("the call is for another pod")
    story += (nonce := os.urandom(_NONCE))
    await asyncio.get_running_loop().sock_sendall(connection, nonce + _derive(key, b"callee", story))
    await _check(connection, _derive(key, b"caller", story))
    return Session(story[4:8], _network_id(key), _derive(key, b"back", story), _derive(key, b"forth", story))


def _network_id(key: bytes) -> bytes:
    return _derive(key, b"network id", b"")[:3]


def _derive(key: bytes, purpose: bytes, story: bytes) -> bytes:
    return hmac.digest(key, b"overlay " + purpose + b"\0" + story, "sha256")[:_PROOF]


async def _check(connection: socket.socket, proof: bytes) -> None:
    if not hmac.compare_digest(await _read(connection, _PROOF), proof):
        raise ConnectionError("the other end does not hold the cluster's key")


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionError("the other end hung up")
        data += piece
    return data
