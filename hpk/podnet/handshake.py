"""How two agents prove to each other that they hold the cluster's network key.

Each end sends a fresh nonce, and then a proof: a keyed hash of its role and of all that has been said. So a proof can
be neither replayed nor reflected. Agents of earlier releases speak both exchanges below, so their bytes must stay.

A tunnel of the overlay opens as follows. An offer is a byte that says whether the agent has GMAC, and a nonce.

    caller: MAGIC, its pod's address, the other pod's address, an offer, a proof
    callee: an offer, a proof
    caller: a second proof, since the first could have been a recording

A connection of the fast path opens as follows. Either end declines by hanging up.

    server: a nonce
    client: a nonce, the pod addresses and ports of both ends, a proof
    server: a proof, once the connection waits in the program's listener
    client: COMMIT, once its program has the socket
"""

import abc
import asyncio
import hashlib
import hmac
import os
import socket

from hpk.base.frozen import frozen

Address = tuple[str, int]
MAGIC, COMMIT = b"hpk1", b"\x01"
NONCE_SIZE = PROOF_SIZE = 16
REQUEST_SIZE = NONCE_SIZE + 12 + PROOF_SIZE
_OFFER_SIZE = 1 + NONCE_SIZE
_HELLO_SIZE = len(MAGIC) + 8 + _OFFER_SIZE


class Challenge(abc.ABC):
    """One end's transcript of an exchange, from which it makes and checks proofs."""

    def __init__(self, key: bytes, transcript: bytes) -> None:
        self._key, self.transcript = key, transcript

    @abc.abstractmethod
    def proof(self, role: bytes) -> bytes: ...

    def is_proof(self, role: bytes, received: bytes) -> bool:
        return hmac.compare_digest(received, self.proof(role))


class TunnelChallenge(Challenge):
    def proof(self, role: bytes) -> bytes:
        return hmac.digest(self._key, b"overlay " + role + b"\0" + self.transcript, "sha256")[:PROOF_SIZE]


class FastPathChallenge(Challenge):
    def __init__(self, key: bytes, server: Address, nonce: bytes) -> None:
        """Proofs cover the server's node address, so that a stranger on a former pod's port cannot relay them."""
        super().__init__(key, _pack(server) + nonce)

    def proof(self, role: bytes) -> bytes:
        said = self.transcript + role
        return hashlib.blake2b(said, key=self._key, digest_size=PROOF_SIZE, person=b"hpk switch 1").digest()

    def request(self, source: Address, target: Address) -> bytes:
        body = os.urandom(NONCE_SIZE) + _pack(source) + _pack(target)
        self.transcript += body
        return body + self.proof(b"client")

    def read_request(self, request: bytes) -> tuple[Address, Address] | None:
        """Return the source and the target, if a holder of the key made this request for this connection."""
        body, proof = request[: REQUEST_SIZE - PROOF_SIZE], request[REQUEST_SIZE - PROOF_SIZE :]
        self.transcript += body
        return (_unpack(body[-12:-6]), _unpack(body[-6:])) if self.is_proof(b"client", proof) else None

    def consent(self) -> bytes:
        return self.proof(b"server")

    def is_consent(self, reply: bytes) -> bool:
        return self.is_proof(b"server", reply)


@frozen
class Session:
    """What the two ends of a tunnel have agreed on."""

    peer: bytes  # the other pod's address
    network_id: bytes  # the three bytes of the cluster's VXLAN id
    sending_key: bytes
    receiving_key: bytes
    gmac: bool  # whether both ends have it


async def call(connection: socket.socket, key: bytes, own: bytes, peer: bytes, *, gmac: bool) -> Session:
    """Open a tunnel as the caller. Raises OSError."""
    send = asyncio.get_running_loop().sock_sendall
    challenge = TunnelChallenge(key, MAGIC + own + peer + bytes([gmac]) + os.urandom(NONCE_SIZE))
    await send(connection, challenge.transcript + challenge.proof(b"hello"))
    challenge.transcript += await _read(connection, _OFFER_SIZE)
    await _expect_proof(connection, challenge, b"callee")
    await send(connection, challenge.proof(b"caller"))
    return _session(key, challenge, peer, b"forth", b"back")


async def answer(connection: socket.socket, key: bytes, own: bytes, *, gmac: bool) -> Session:
    """Open a tunnel as the callee. Raises OSError. A caller without the key is sent nothing."""
    challenge = TunnelChallenge(key, hello := await _read(connection, _HELLO_SIZE))
    await _expect_proof(connection, challenge, b"hello")
    if hello[:4] != MAGIC or hello[8:12] != own or hello[4:8] == own:
        raise ConnectionError("the call is for another pod")
    challenge.transcript += (offer := bytes([gmac]) + os.urandom(NONCE_SIZE))
    await asyncio.get_running_loop().sock_sendall(connection, offer + challenge.proof(b"callee"))
    await _expect_proof(connection, challenge, b"caller")
    return _session(key, challenge, hello[4:8], b"back", b"forth")


def _session(key: bytes, challenge: Challenge, peer: bytes, sending: bytes, receiving: bytes) -> Session:
    """The tunnel's keys are proofs for roles that are never sent."""
    gmac = bool(challenge.transcript[-_OFFER_SIZE] and challenge.transcript[-2 * _OFFER_SIZE])
    network_id = TunnelChallenge(key, b"").proof(b"network id")[:3]
    return Session(peer, network_id, challenge.proof(sending), challenge.proof(receiving), gmac)


async def _expect_proof(connection: socket.socket, challenge: Challenge, role: bytes) -> None:
    if not challenge.is_proof(role, await _read(connection, PROOF_SIZE)):
        raise ConnectionError("the other end does not hold the cluster's key")


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionError("the other end hung up")
        data += piece
    return data


def _pack(address: Address) -> bytes:
    return socket.inet_aton(address[0]) + address[1].to_bytes(2)


def _unpack(packed: bytes) -> Address:
    return socket.inet_ntoa(packed[:4]), int.from_bytes(packed[4:])
