"""How two agents prove to each other that they hold the cluster's key, and agree on the keys of a tunnel.

    caller -> MAGIC, its pod's address, the other pod's address, an offer, a proof
    callee -> an offer, a proof
    caller -> a proof

An offer is a byte that says whether the agent has GMAC, and a nonce.
Each proof covers all that came before. Only the last shows that the caller is not a recording.
"""

import asyncio
import hmac
import os
import socket

from hpk.base.frozen import frozen
from hpk.podnet.overlay.seal import GmacSeal, HmacSeal, libcrypto

MAGIC = b"hpk1"
_PROOF, _OFFER = 16, 17
_HELLO = len(MAGIC) + 8 + _OFFER


@frozen
class Session:
    peer: bytes  # the other pod's address
    network_id: bytes  # three bytes: the cluster's VXLAN id
    sending: GmacSeal | HmacSeal
    receiving: GmacSeal | HmacSeal


async def call(connection: socket.socket, key: bytes, own: bytes, peer: bytes) -> Session:
    """Raises OSError."""
    send = asyncio.get_running_loop().sock_sendall
    story = MAGIC + own + peer + _offer()
    await send(connection, story + _derive(key, b"hello", story))
    story += await _read(connection, _OFFER)
    await _check(connection, _derive(key, b"callee", story))
    await send(connection, _derive(key, b"caller", story))
    return _session(key, story, peer, b"forth", b"back")


async def answer(connection: socket.socket, key: bytes, own: bytes) -> Session:
    """Raises OSError. A caller without the key is told nothing."""
    story = await _read(connection, _HELLO)
    await _check(connection, _derive(key, b"hello", story))
    if story[:4] != MAGIC or story[8:12] != own or story[4:8] == own:
        raise ConnectionError("the call is for another pod")
    story += (offer := _offer())
    await asyncio.get_running_loop().sock_sendall(connection, offer + _derive(key, b"callee", story))
    await _check(connection, _derive(key, b"caller", story))
    return _session(key, story, story[4:8], b"back", b"forth")


def _offer() -> bytes:
    return bytes([libcrypto() is not None]) + os.urandom(_OFFER - 1)


def _session(key: bytes, story: bytes, peer: bytes, sending: bytes, receiving: bytes) -> Session:
    seal = GmacSeal if story[-_OFFER] and story[-2 * _OFFER] else HmacSeal
    network_id = _derive(key, b"network id", b"")[:3]
    return Session(peer, network_id, seal(_derive(key, sending, story)), seal(_derive(key, receiving, story)))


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
