import contextlib
import itertools
import json
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.core.codecs import channels, spdy
from hpk.core.codecs.channels import ProtocolError

ids = st.integers(1, 2**31 - 1)
words = st.integers(0, 2**32 - 1)
texts = st.binary(max_size=20).map(lambda data: data.decode("latin-1"))
frames = st.one_of(
    st.builds(spdy.Open, ids, st.dictionaries(st.sampled_from(["a", "port", ""]), texts, max_size=4)),
    st.builds(spdy.Accept, ids),
    st.builds(spdy.Data, ids, st.binary(max_size=40)),
    st.builds(spdy.Reset, ids, words),
    st.builds(spdy.Ping, words),
    st.builds(spdy.GoAway, words),
)


def encode(sent: list[spdy.Frame]) -> bytes:
    return b"".join(map(spdy.Encoder().encode, sent))


def byte_by_byte(sent: list[spdy.Frame]) -> list[spdy.Frame]:
    """Data may be cut anywhere without changing its meaning."""
    result: list[spdy.Frame] = []
    for frame in sent:
        whole = not (isinstance(frame, spdy.Data) and frame.data)
        result += [frame] if whole else [spdy.Data(frame.stream, bytes([byte])) for byte in frame.data]
    return result


def control(kind: int, body: bytes, version: int = 3, flags: int = 0) -> bytes:
    return struct.pack("!HHI", 0x8000 | version, kind, flags << 24 | len(body)) + body


def syn_stream(block: bytes, flags: int = 0) -> bytes:
    deflate = zlib.compressobj(zdict=spdy.DICTIONARY)
    body = struct.pack("!IIH", 1, 0, 0) + deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
    return control(1, body, flags=flags)


def test_the_dictionary_is_the_one_that_clients_name() -> None:
    assert zlib.adler32(spdy.DICTIONARY) == 0xE3C6A7C2


@given(st.lists(frames, max_size=8), st.integers(1, 50))
def test_spdy_frames_survive_any_splitting(sent: list[spdy.Frame], step: int) -> None:
    wire = encode(sent)
    for size in (1, step):
        decoder = spdy.Decoder()
        received = [frame for at in range(0, len(wire), size) for frame in decoder.feed(wire[at : at + size])]
        assert byte_by_byte(received) == byte_by_byte(sent)


def test_a_frame_may_carry_data_and_the_end_at_once() -> None:
    decoder, wire = spdy.Decoder(), struct.pack("!II", 5, 1 << 24 | 2) + b"ab"
    assert decoder.feed(wire[:-1]) == [spdy.Data(5, b"a")]
    assert decoder.feed(wire[-1:]) == [spdy.Data(5, b"b"), spdy.Data(5, b"")]
    assert decoder.feed(syn_stream(bytes(4), flags=1)) == [spdy.Open(1), spdy.Data(1, b"")]


def test_settings_and_window_updates_are_ignored() -> None:
    assert spdy.Decoder().feed(control(4, bytes(4)) + control(9, bytes(8)) + control(6, b"\0\0\0\7")) == [spdy.Ping(7)]


@pytest.mark.parametrize(
    ("wire", "complaint"),
    [
        (control(6, bytes(4), version=2), "version 2"),
        (struct.pack("!HHI", 0x8003, 1, 1 << 23), "over the limit"),
        (control(3, bytes(3)), "cut short"),
        (control(1, bytes(10) + b"not zlib"), "cannot be inflated"),
        (syn_stream(bytes(1 << 22)), "over the limit"),
        (syn_stream(b"\xff\xff\xff\xff"), "malformed"),
        (syn_stream(b"\0\0\0\1\xff\xff\xff\xffname"), "malformed"),
    ],
)
def test_bad_spdy_is_refused_by_name(wire: bytes, complaint: str) -> None:
    with pytest.raises(ProtocolError, match=complaint):
        spdy.Decoder().feed(wire)


@given(st.lists(frames, min_size=1, max_size=5), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4))
def test_damaged_spdy_raises_nothing_but_protocol_errors(sent: list[spdy.Frame], hits: list[tuple[int, int]]) -> None:
    wire = bytearray(encode(sent))
    for position, byte in hits:
        wire[position % len(wire)] = byte
    with contextlib.suppress(ProtocolError):
        spdy.Decoder().feed(bytes(wire))


@given(st.binary(), st.integers(0, 10))
def test_random_spdy_raises_nothing_but_protocol_errors(junk: bytes, kind: int) -> None:
    for wire in (junk, control(kind, junk), syn_stream(junk)):
        with contextlib.suppress(ProtocolError):
            spdy.Decoder().feed(wire)


@given(st.sampled_from(list(channels.WEBSOCKET_PROTOCOLS)), st.integers(0, 200), st.binary(min_size=1))
def test_websocket_messages_survive(protocol: str, channel: int, data: bytes) -> None:
    channel %= 10 if "base64" in protocol else 201
    assert channels.unpack(protocol, channels.pack(protocol, channel, data)) == (channel, data)


@given(st.sampled_from(list(channels.WEBSOCKET_PROTOCOLS)), st.binary() | texts)
def test_random_messages_raise_nothing_but_protocol_errors(protocol: str, junk: bytes | str) -> None:
    with contextlib.suppress(ProtocolError):
        channels.unpack(protocol, junk)


def test_only_version_5_closes_a_channel() -> None:
    assert channels.unpack("v5.channel.k8s.io", b"\xff\0") == (0, b"")
    assert channels.unpack("v4.channel.k8s.io", b"\xff\0") == (255, b"\0")
    assert channels.unpack("v5.channel.k8s.io", b"\0") is None


@given(st.lists(st.tuples(st.integers(0, 65535), st.integers(0, 65535))), st.integers(1, 40))
def test_terminal_sizes_survive_any_splitting(sent: list[tuple[int, int]], step: int) -> None:
    wire = "".join(json.dumps({"Width": columns, "Height": rows}) + "\n" for rows, columns in sent).encode()
    sizes = channels.Sizes()
    assert list(itertools.chain(*(sizes.feed(wire[at : at + step]) for at in range(0, len(wire), step)))) == sent


@pytest.mark.parametrize(
    "wire", [b"[1}", b'{"Width":-1}', b'{"Height":"x"}', b"\xff}", b"x" * 2000, b"[" * 1000 + b"}"]
)
def test_bad_terminal_sizes_are_refused(wire: bytes) -> None:
    with pytest.raises(ProtocolError):
        channels.Sizes().feed(wire)


@pytest.mark.parametrize("text", ["", "0", "65536", "-1", "8o", "\u0668", "9" * 5000])
def test_bad_ports_are_refused(text: str) -> None:
    with pytest.raises(ProtocolError):
        channels.port_number(text)
