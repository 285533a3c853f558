"""The fast path's handshake and socket addresses."""

import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.podnet.fastpath import sockaddr, sockets
from hpk.podnet.handshake import REQUEST_SIZE, FastPathChallenge

KEY, AGENT, NONCE = b"k" * 32, ("192.0.2.1", 4000), b"n" * 16
ADDRESSES = st.tuples(st.ip_addresses(v=4).map(str), st.integers(0, 65535))


@given(ADDRESSES, ADDRESSES)
def test_both_ends_prove_that_they_have_the_key(source, target):
    client, server = FastPathChallenge(KEY, AGENT, NONCE), FastPathChallenge(KEY, AGENT, NONCE)
    request = client.request(source, target)
    assert server.read_request(request) == (source, target)
    assert client.is_consent(server.consent())
    assert not client.is_consent(request[-16:])
    again = FastPathChallenge(KEY, AGENT, NONCE)
    again.request(source, target)
    assert not again.is_consent(server.consent())


@pytest.mark.parametrize("other", [(b"o" * 32, AGENT, NONCE), (KEY, (AGENT[0], 4001), NONCE), (KEY, AGENT, bytes(16))])
def test_request_is_good_for_one_key_listener_and_connection(other):
    assert FastPathChallenge(*other).read_request(FastPathChallenge(KEY, AGENT, NONCE).request(AGENT, AGENT)) is None


def test_changed_or_cut_request_is_refused():
    request = FastPathChallenge(KEY, AGENT, NONCE).request(AGENT, AGENT)
    for place in range(REQUEST_SIZE):
        for bad in (request[:place], request[:place] + bytes([request[place] ^ 1]) + request[place + 1 :]):
            assert FastPathChallenge(KEY, AGENT, NONCE).read_request(bad) is None


@given(st.sampled_from([socket.AF_INET, socket.AF_INET6]), ADDRESSES, st.integers(0, 15))
def test_addresses_round_trip_and_short_ones_are_none(family, address, length):
    raw = sockaddr.encode_address(family, address)
    assert sockaddr.decode_address(raw) == (family, address)
    assert sockaddr.decode_address(raw[:length])[1] is None


def test_link_local_address_keeps_its_scope():
    raw = sockaddr.encode_address(socket.AF_INET6, sockets.plain_address(("fe80::1", 80, 0, 7)))
    assert (sockaddr.decode_address(raw), raw[24:]) == ((socket.AF_INET6, None), struct.pack("I", 7))
