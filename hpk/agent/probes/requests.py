"""The two requests that probes make: an HTTP GET and a gRPC health check."""

import asyncio
import contextlib
import re
import ssl
import struct
from collections.abc import AsyncIterator
from urllib.parse import quote, urljoin, urlsplit

from hpk.model.plan import Handler
from hpk.podnet.interface import PodNetwork

AGENT = "kube-probe/1.34"
MAX_REDIRECTS = 10
_DATA, _HEADERS, _RESET, _SETTINGS, _GOAWAY = 0, 1, 3, 4, 7
_END_STREAM, _ACK, _END_HEADERS, _PADDED = 1, 1, 4, 8
_SERVING = 1


async def http_get(handler: Handler, host: str, network: PodNetwork) -> str:
    """Passes on a status from 200 to 399. Redirects are followed while they stay on the same host."""
    netloc = f"[{host}]" if ":" in host else host
    url = f"{'https' if handler.tls else 'http'}://{netloc}:{handler.port}/{handler.path.removeprefix('/')}"
    for _ in range(MAX_REDIRECTS):
        status, location = await _get(url, handler, network)
        url = urljoin(url, location)
        if status not in (301, 302, 303, 307, 308) or not location or urlsplit(url).hostname != host.lower():
            return "" if 200 <= status < 400 or handler.any_status else f"HTTP probe failed with statuscode: {status}"
    return f"stopped after {MAX_REDIRECTS} redirects"


async def _get(url: str, handler: Handler, network: PodNetwork) -> tuple[int, str]:
    parts = urlsplit(url)
    tls = parts.scheme == "https"
    given = {name.lower() for name, _ in handler.headers}
    defaults = [("Host", parts.netloc), ("User-Agent", AGENT), ("Accept", "*/*"), ("Connection", "close")]
    headers = [(name, value) for name, value in defaults if name.lower() not in given]
    headers += [
        (name, value) for name, value in handler.headers if value or name.lower() not in ("accept", "user-agent")
    ]
    if any(re.search(r"[\r\n\0]", name + value) for name, value in headers):
        raise ValueError("a header holds a line break")
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="%/?=&:@!$'()*+,;")
    lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "", ""]

    async with _connection(network, parts.hostname or "", parts.port or (443 if tls else 80), tls) as (reader, writer):
        writer.write("\r\n".join(lines).encode())
        while True:
            status, location = await _read_head(reader)
            if status >= 200 or status == 101:
                with contextlib.suppress(OSError, TimeoutError):  # Read on, or the server logs a reset.
                    await asyncio.wait_for(reader.read(10 << 10), 0.05)
                return status, location


async def _read_head(reader: asyncio.StreamReader) -> tuple[int, str]:
    first = await reader.readline()
    if not (match := re.match(rb"HTTP/1\.\d +(\d{3})\b", first)):
        raise ValueError(f"malformed HTTP response {first[:80]!r}" if first else "the server closed the connection")
    location = ""
    while line := (await reader.readline()).strip():
        name, _, value = line.partition(b":")
        if name.lower() == b"location":
            location = value.strip().decode(errors="replace")
    return int(match[1]), location


async def grpc_health(handler: Handler, host: str, network: PodNetwork) -> str:
    """Passes if grpc.health.v1.Health/Check answers SERVING. An error has no body, so no header needs decoding."""
    service = handler.service.encode()
    message = b"\x0a" + _varint(len(service)) + service if service else b""
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/grpc.health.v1.Health/Check",
        ":authority": f"{host}:{handler.port}",
        "content-type": "application/grpc",
        "te": "trailers",
        "user-agent": AGENT,
    }
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())
    async with _connection(network, host, handler.port, tls=False) as (reader, writer):
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0, b""))
        writer.write(_frame(_HEADERS, _END_HEADERS, 1, block))
        writer.write(_frame(_DATA, _END_STREAM, 1, struct.pack("!BI", 0, len(message)) + message))
        body = await _read_reply(reader, writer)
    if len(body) < 5:
        return f"the server has no health status for service {handler.service!r}"
    status = body[6] if len(body) > 6 and body[5] == 0x08 else 0
    names = {0: "UNKNOWN", 2: "NOT_SERVING", 3: "SERVICE_UNKNOWN"}
    return "" if status == _SERVING else f'service unhealthy (responded with "{names.get(status, status)}")'


async def _read_reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
    body = b""
    while len(body) < 1 << 16:
        head = await reader.readexactly(9)
        length, kind, flags = int.from_bytes(head[:3]), head[3], head[4]
        if length > 1 << 14:
            raise ValueError("the server does not speak gRPC")
        payload = await reader.readexactly(length)
        if kind == _SETTINGS and not flags & _ACK:
            writer.write(_frame(_SETTINGS, _ACK, 0, b""))
        if kind == _DATA:
            body += payload[1 : length - payload[0]] if flags & _PADDED and payload else payload
        if kind in (_RESET, _GOAWAY) or (kind in (_DATA, _HEADERS) and flags & _END_STREAM):
            break
    return body


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    """An HPACK string, whose length has a prefix of seven bits."""
    data = text.encode()
    return (bytes([len(data)]) if len(data) < 127 else b"\x7f" + _varint(len(data) - 127)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


@contextlib.asynccontextmanager
async def _connection(
    network: PodNetwork, host: str, port: int, tls: bool
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    context = None
    if tls:  # A kubelet does not check a probed server's certificate.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    sock = await network.connect(host, port)
    reader, writer = await asyncio.open_connection(sock=sock, ssl=context, server_hostname=host if tls else None)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
