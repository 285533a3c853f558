"""The bytes of both handshakes, which running agents of earlier releases speak.

The vectors were recorded from release 9c25e0d, with the caller's nonce all "c" and the callee's all "s".
"""

import socket

import pytest

from hpk.podnet import handshake
from hpk.podnet.overlay.tunnels import Tunnel

KEY, CALLER, CALLEE = bytes(range(32)), bytes([10, 244, 0, 2]), bytes([10, 244, 0, 3])
REQUEST = bytes.fromhex("636363636363636363636363636363630af400029c400af400030050a17c416970562064b194329a30a77b1e")
CONSENT = bytes.fromhex("c5684012ffd7d8fbcf61bf40b9640179")
# By whether the caller and the callee have GMAC: the three messages, and then the first frame that each end sends.
TUNNELS = {
    (True, True): [
        "68706b310af400020af4000301636363636363636363636363636363633fcd3aad3dd51f2093baab59e418a3ae",
        "01737373737373737373737373737373739efaaeec8ec313da51d8a1dadeff74b8",
        "1648323c111f5da552d389113b602fed",
        "0000000508000000293409006672616d6535bbc01d8f3c0de88b171fe58c52d0f4",
        "0000000508000000293409006672616d656fa573b2d14168ef9069c46aea7b9f61",
    ],
    (True, False): [
        "68706b310af400020af4000301636363636363636363636363636363633fcd3aad3dd51f2093baab59e418a3ae",
        "0073737373737373737373737373737373c688181c3830671c7375d74325cdbb5d",
        "abf4bb87d94dd47fdbc435bc6f6c4011",
        "0000000508000000293409006672616d65209a918a73104c50088b28f5176a2084",
        "0000000508000000293409006672616d65f26bf5254df832367464b3b556b26949",
    ],
    (False, True): [
        "68706b310af400020af400030063636363636363636363636363636363c5207e9520d0cadaa300b4cbdca5e450",
        "017373737373737373737373737373737323880af5b5b69a707d2a150e3b9f6467",
        "c4dcc84c937819b34c4ee2c9689d20c3",
        "0000000508000000293409006672616d65c44bfc472cca6c828f2ba76e941e2fd2",
        "0000000508000000293409006672616d65f71b7df54e82a12a685307944f01a233",
    ],
}


def test_fast_path_bytes_are_those_of_the_release(monkeypatch):
    monkeypatch.setattr(handshake.os, "urandom", lambda size: b"c" * size)
    client, server = (handshake.FastPathChallenge(KEY, ("192.0.2.1", 4000), b"s" * 16) for _ in range(2))
    ends = ("10.244.0.2", 40000), ("10.244.0.3", 80)
    assert client.request(*ends) == REQUEST
    assert server.read_request(REQUEST) == ends
    assert server.consent() == CONSENT
    assert client.is_consent(CONSENT)
    assert (16, len(REQUEST), b"\x01") == (handshake.NONCE_SIZE, handshake.REQUEST_SIZE, handshake.COMMIT)


@pytest.mark.parametrize("gmac", TUNNELS, ids=str)
@pytest.mark.parametrize("role", ["caller", "callee"])
async def test_tunnel_bytes_are_those_of_the_release(monkeypatch, role, gmac):
    hello, reply, last, forth, back = map(bytes.fromhex, TUNNELS[gmac])
    monkeypatch.setattr(handshake.os, "urandom", lambda size: (b"c" if role == "caller" else b"s") * size)
    ours, released = socket.socketpair()
    with ours, released:
        ours.setblocking(False)
        if role == "caller":
            released.sendall(reply + back)
            session, expected = await handshake.call(ours, KEY, CALLER, CALLEE, gmac=gmac[0]), hello + last + forth
        else:
            released.sendall(hello + last + forth)
            session, expected = await handshake.answer(ours, KEY, CALLEE, gmac=gmac[1]), reply + back
        tunnel = Tunnel(ours, session)
        tunnel.send(memoryview(bytearray(b"frame")))
        tunnel.flush()
        assert released.recv(1000) == expected
        tunnel.receive(memoryview(bytearray(1000)), lambda *_: None)  # This raises if the frame's tag is wrong.
