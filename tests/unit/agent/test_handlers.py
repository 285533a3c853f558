import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from hpk.agent.probes.prober import run_handler
from hpk.model.plan import Handler

LONG_NAME = "s" * 300


class Loopback:
    pod_ip = "127.0.0.1"

    async def connect(self, host, port):
        assert host == self.pod_ip
        connection = socket.create_connection((host, port))
        connection.setblocking(False)
        return connection


@pytest.fixture
async def web():
    replies = {
        "/": b"HTTP/1.1 204 No Content\r\n\r\n",
        "/a%20b?c=d": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n",
        "/here": b"HTTP/1.1 302 Found\r\nLocation: /broken\r\n\r\n",
        "/away": b"HTTP/1.1 302 Found\r\nLocation: http://elsewhere.invalid/\r\n\r\n",
        "/loop": b"HTTP/1.1 302 Found\r\nlocation: /loop\r\n\r\n",
        "/broken": b"HTTP/1.1 503 Busy\r\n\r\n",
        "/other": b"SSH-2.0\r\n",
        "/mute": b"",
    }
    heads = []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(replies[heads[-1].split()[1]])
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], heads


async def probe(kind, port, timeout=60, **fields):
    return await run_handler(Handler(kind, port=port, **fields), None, Loopback(), timeout)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/", ""),
        ("a b?c=d", ""),
        ("/away", ""),
        ("/here", "HTTP probe failed with statuscode: 503"),
        ("/loop", "stopped after 10 redirects"),
        ("/other", "malformed HTTP response b'SSH-2.0\\r\\n'"),
        ("/mute", "the server closed the connection"),
    ],
)
async def test_http(web, path, problem):
    assert await probe("http", web[0], path=path) == problem


async def test_headers_replace_the_defaults_and_stay_headers(web):
    port, heads = web
    assert await probe("http", port, headers=(("host", "name"), ("Accept", ""))) == ""
    assert heads == ["GET / HTTP/1.1\r\nUser-Agent: kube-probe/1.34\r\nConnection: close\r\nhost: name\r\n\r\n"]
    assert await probe("http", port, headers=(("A", "b\r\nC: d"),)) == "a header holds a line break"


async def test_a_server_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert await probe("http", server.getsockname()[1], timeout=0.01) == "timed out after 0.01s"


async def test_grpc_against_the_reference_server():
    service, server = health.HealthServicer(), grpc.server(ThreadPoolExecutor(1))
    service.set(LONG_NAME, health_pb2.HealthCheckResponse.SERVING)
    service.set("sick", health_pb2.HealthCheckResponse.NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert await probe("grpc", port) == await probe("grpc", port, service=LONG_NAME) == ""
        assert "NOT_SERVING" in await probe("grpc", port, service="sick")
        assert "UNKNOWN" in await probe("grpc", port, service="absent")
    finally:
        server.stop(0).wait()


async def test_an_http_hook_passes_on_any_status(web):
    assert await probe("http", web[0], path="/broken", any_status=True) == ""
