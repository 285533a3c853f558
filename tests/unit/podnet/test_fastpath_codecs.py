"""The fast path's handshake, socket addresses and seccomp filter."""

import errno
import signal
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.podnet.fastpath import kernel, sockets
from hpk.podnet.handshake import REQUEST_SIZE, FastPathChallenge

KEY, AGENT, NONCE = b"k" * 32, ("192.0.2.1", 4000), b"n" * 16
ADDRESSES = st.tuples(st.ip_addresses(v=4).map(str), st.integers(0, 65535))
ALLOW, NOTIFY, OWN_SIGACTION = 0x7FFF0000, 0x7FC00000, 0x7F00_0010_1000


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
    raw = sockets.encode_address(family, address)
    assert sockets.decode_address(raw) == (family, address)
    assert sockets.decode_address(raw[:length])[1] is None


def test_link_local_address_keeps_its_scope():
    raw = sockets.encode_address(socket.AF_INET6, sockets.plain_address(("fe80::1", 80, 0, 7)))
    assert (sockets.decode_address(raw), raw[24:]) == ((socket.AF_INET6, None), struct.pack("I", 7))


def verdict(machine, arch, number, *arguments, pointer=0x5500_4000_0000):
    """Run the filter as the kernel would."""
    data = struct.pack("IIQ6Q", number, arch, pointer, *arguments, *[0] * (6 - len(arguments)))
    code = list(struct.iter_unpack("HBBI", kernel.filter_program(kernel.MACHINES[machine], [0, OWN_SIGACTION])))
    place = held = 0
    while True:
        operation, if_true, if_false, value = code[place]
        place += 1
        match operation:
            case 0x06:
                return value
            case 0x20:
                (held,) = struct.unpack_from("I", data, value)
            case 0x54 | 0x14:
                held = held & value if operation == 0x54 else (held - value) % 2**32
            case _:
                place += if_true if {0x15: held == value, 0x35: held >= value}[operation] else if_false


@pytest.mark.parametrize("machine", kernel.MACHINES)
def test_filter_traps_socket_calls_and_no_others(machine):
    for arch, table in kernel.MACHINES[machine].trapped.items():
        expected = {number: NOTIFY for number, name in table.items() if name not in ("sigaction", "socketcall")}
        expected[kernel.IO_URING_SETUP] = 0x50000 | errno.ENOSYS
        assert {
            number: found for number in range(500) if (found := verdict(machine, arch, number)) != ALLOW
        } == expected


def test_filter_looks_at_arguments():
    native, i386 = kernel.MACHINES["x86_64"].trapped
    assert [call for call in range(21) if verdict("x86_64", i386, 102, call) == NOTIFY] == list(kernel.SOCKETCALLS)
    assert verdict("x86_64", native, 42 | kernel.X32_BIT) == NOTIFY
    assert verdict("x86_64", native, 13, signal.SIGALRM, 1 << 32) == NOTIFY
    assert verdict("x86_64", native, 13, signal.SIGALRM, 0) == ALLOW
    assert verdict("x86_64", native, 13, signal.SIGINT, 8) == ALLOW
    for distance in (-0x2000, 0x100):
        assert verdict("x86_64", native, 13, signal.SIGALRM, 8, pointer=OWN_SIGACTION + distance) == ALLOW
