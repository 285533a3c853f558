"""Real packets between pods' namespaces."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import pytest

from hpk.base.errors import HpkError
from hpk.model.policy import Party, Policy, Ports, Rule
from hpk.podnet import handshake
from hpk.podnet.overlay.forwarder import QUIET, Forwarder
from hpk.podnet.overlay.tunnels import MAX_STRANGERS, Tunnel
from tests.unit.podnet.rig import API_PORT, NODE, Pod, Rig, isolated, without_tun

SERVICE, OTHER_SERVICE = "10.96.0.50", "10.96.0.51"


async def echoes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, size: int = 100) -> bool:
    writer.write(data := os.urandom(size))
    return await reader.readexactly(size) == data


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.02)


async def round_trip(client: Pod, server: socket.socket, target: tuple[str, int], data: bytes) -> None:
    loop, sender = asyncio.get_running_loop(), client.socket(socket.SOCK_DGRAM)
    sender.sendto(data, target)
    received, source = await loop.sock_recvfrom(server, 1 << 16)
    assert (received, source[0]) == (data, client.ip)
    server.sendto(data[::-1], source)
    assert await loop.sock_recvfrom(sender, 1 << 16) == (data[::-1], target)


@pytest.mark.parametrize("tun", [True, False])
@isolated
async def test_tcp_udp_and_icmp_pass_directly_and_through_a_service(rig: Rig, tun: bool) -> None:
    if not tun:
        without_tun()
    a, b = await rig.pod(), await rig.pod()
    assert tun or "not the site or the internet" in a.network.warnings[0]
    await b.serve(80)
    rig.service(SERVICE, "TCP", 81, (b.ip, 80))
    for target in ((b.ip, 80), (SERVICE, 81)):
        reader, writer = await a.open(*target)
        assert await reader.readline() == f"{b.ip} {a.ip}\n".encode()
        assert await echoes(reader, writer, 8 << 20)
    server = b.socket(socket.SOCK_DGRAM, 53)
    rig.service(OTHER_SERVICE, "UDP", 5000, (b.ip, 53))
    for target in ((b.ip, 53), (OTHER_SERVICE, 5000)):
        for size in (0, 1, 9001, 65507):  # the last is sent in fragments
            await round_trip(a, server, target, os.urandom(size))
    ping = a.socket(socket.SOCK_DGRAM, protocol=socket.IPPROTO_ICMP)
    ping.sendto(b"\x08" + bytes(7) + b"hello", (b.ip, 0))
    assert (await asyncio.get_running_loop().sock_recv(ping, 100)).endswith(b"hello")


@isolated
async def test_a_service_spreads_connections_unless_it_has_affinity(rig: Rig) -> None:
    a, b, c = [await rig.pod() for _ in range(3)]
    for pod in (a, b, c):
        await pod.serve(80)
    rig.service(SERVICE, "TCP", 80, (a.ip, 80), (b.ip, 80), (c.ip, 80))
    rig.service(OTHER_SERVICE, "TCP", 80, (b.ip, 80), (c.ip, 80), affinity=600)
    seen = {tuple(await a.ask(SERVICE, 80)) for _ in range(80)}
    assert seen == {(a.ip, SERVICE), (b.ip, a.ip), (c.ip, a.ip)}
    (chosen,) = {(await a.ask(OTHER_SERVICE, 80))[0] for _ in range(30)}
    other = c if chosen == b.ip else b
    rig.service(OTHER_SERVICE, "TCP", 80, (other.ip, 80), affinity=600)
    await asyncio.sleep(0)
    assert (await a.ask(OTHER_SERVICE, 80))[0] == other.ip


@isolated
async def test_one_client_port_reaches_one_endpoint_by_three_ways(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod()
    await b.serve(80)
    for service in (SERVICE, OTHER_SERVICE):
        rig.service(service, "TCP", 80, (b.ip, 80))
    for reader, writer in [await a.open(ip, 80, source=5555) for ip in (SERVICE, OTHER_SERVICE, b.ip)]:
        await reader.readline()
        assert await echoes(reader, writer)


@isolated
async def test_closed_ports_and_services_without_endpoints_refuse(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod()
    for protocol, kind in (("TCP", socket.SOCK_STREAM), ("UDP", socket.SOCK_DGRAM)):
        rig.service(SERVICE, protocol, 80)
        rig.service(OTHER_SERVICE, protocol, 80, (b.ip, 81))
        await asyncio.sleep(0)
        for ip in (b.ip, SERVICE, OTHER_SERVICE):
            client, loop = a.socket(kind), asyncio.get_running_loop()
            with pytest.raises(ConnectionRefusedError):
                await loop.sock_connect(client, (ip, 80))
                client.send(b"odd")
                await loop.sock_recv(client, 1)


@isolated
async def test_datagrams_leave_an_endpoint_that_is_gone(rig: Rig) -> None:
    a, b, c = [await rig.pod() for _ in range(3)]
    client = a.socket(socket.SOCK_DGRAM)
    for pod in (b, c):
        server = pod.socket(socket.SOCK_DGRAM, 7)
        rig.service(SERVICE, "UDP", 7, (pod.ip, 7))
        arrival = asyncio.create_task(asyncio.get_running_loop().sock_recv(server, 9))
        await until(lambda arrival=arrival: client.sendto(b"x", (SERVICE, 7)) and arrival.done())


@isolated
async def test_the_first_datagram_waits_for_word_of_a_new_peer_even_beside_a_flood(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod(published=False)
    flood = a.socket(socket.SOCK_DGRAM)
    for _ in range(300):  # more than all queues hold, to an address that nobody has
        flood.sendto(bytes(60_000), ("10.244.9.9", 7))
        await asyncio.sleep(0)
    trip = asyncio.create_task(round_trip(a, b.socket(socket.SOCK_DGRAM, 7), (b.ip, 7), b"first"))
    await until(lambda: f"network/{b.ip}" in rig.asked)
    rig.publisher.publish(b.ip, b.entry)
    await trip


@isolated
async def test_old_and_new_connections_work_without_the_kubelet(rig: Rig) -> None:
    a, b, c = [await rig.pod() for _ in range(3)]
    await b.serve(80)
    await c.serve(80)
    rig.service(SERVICE, "TCP", 80, (c.ip, 80))
    reader, writer = await a.open(b.ip, 80)
    await reader.readline()
    await until((rig.folder.network / SERVICE).exists)
    rig.linked = False
    assert await echoes(reader, writer)
    assert await a.ask(SERVICE, 80) == [c.ip, a.ip]


@isolated
async def test_a_connection_outlives_its_tunnel(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod()
    await b.serve(80)
    reader, writer = await a.open(b.ip, 80)
    await reader.readline()
    tunnel = cast(Any, a.network)._wiring._forwarder._by_hop[socket.inet_aton(b.ip)]
    tunnel._connection.shutdown(socket.SHUT_RDWR)
    assert await echoes(reader, writer, 1 << 20)


@isolated
async def test_a_pod_asks_only_for_what_it_uses(rig: Rig) -> None:
    a, b, _ = [await rig.pod() for _ in range(3)]
    await b.serve(80)
    await a.ask(b.ip, 80)
    assert set(rig.asked) == {f"network/{b.ip}"}


@pytest.mark.parametrize("stalled", ["", "_forward_frames", "_emit"])
@isolated
async def test_the_last_words_of_a_pod_arrive(rig: Rig, stalled: str) -> None:
    """A busy node may keep the forwarder's thread waiting before it has read a frame, or after."""
    if stalled:
        work = getattr(Forwarder, stalled)
        setattr(Forwarder, stalled, lambda *arguments: time.sleep(3 * QUIET) or work(*arguments))
    a, b = await rig.pod(), await rig.pod()
    server = b.socket(socket.SOCK_DGRAM, 7)
    a.socket(socket.SOCK_DGRAM).sendto(b"goodbye", (b.ip, 7))
    await a.network.close()
    del rig.pods[a.ip]
    assert await asyncio.get_running_loop().sock_recv(server, 9) == b"goodbye"


@isolated
async def test_the_api_server_is_reached_at_its_cluster_ip(rig: Rig) -> None:
    without_tun()
    await asyncio.start_server(lambda _, writer: writer.write(b"the api\n"), NODE, API_PORT)
    pod = await rig.pod()
    assert await pod.ask("10.96.0.1", 443) == await pod.ask(NODE, API_PORT) == ["the", "api"]
    with pytest.raises(OSError, match="Errno 101"):
        await pod.ask(NODE, 80)


@isolated
async def test_policies_hold_from_the_first_packet_and_let_answers_pass(rig: Rig) -> None:
    friends = Rule(
        (Party(namespace="default", pod_selector={"matchLabels": {"role": "friend"}}),), (Ports("TCP", 80, 80),)
    )
    server = await rig.pod(policy=Policy(ingress=(friends,), egress=()))
    friend, stranger = await rig.pod(labels={"role": "friend"}, policy=Policy(ingress=())), await rig.pod()
    for pod, port in ((server, 80), (server, 81), (stranger, 80)):
        await pod.serve(port)
    rig.service(SERVICE, "TCP", 90, (server.ip, 80))
    assert await stranger.is_shut_out(server.ip, 80)
    assert await stranger.is_shut_out(SERVICE, 90)
    assert await friend.ask(SERVICE, 90) == [server.ip, friend.ip]
    assert await friend.is_shut_out(server.ip, 81)
    assert await server.is_shut_out(stranger.ip, 80)
    assert await server.ask(server.ip, 81)
    server.enforce(Policy())
    assert await stranger.ask(server.ip, 81)
    assert await server.ask(stranger.ip, 80)


@isolated
async def test_junk_on_the_agents_port_does_no_harm(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod()
    await b.serve(80)
    silent = [socket.create_connection((NODE, b.contact.port)) for _ in range(MAX_STRANGERS + 20)]
    for junk in (b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(100), handshake.MAGIC + os.urandom(60)):
        reader, writer = await asyncio.open_connection(NODE, b.contact.port)
        writer.write(junk)
        with contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""
    assert await a.ask(b.ip, 80)
    silent[0].setblocking(False)
    assert await asyncio.get_running_loop().sock_recv(silent[0], 1) == b""


@isolated
async def test_a_tunnel_needs_the_key_and_ends_at_a_repeated_frame(rig: Rig) -> None:
    pod, loop = await rig.pod(), asyncio.get_running_loop()
    own, peer = socket.inet_aton("10.244.0.99"), socket.inet_aton(pod.ip)

    async def call(key: bytes) -> tuple[socket.socket, handshake.Session]:
        connection = socket.create_connection((NODE, pod.contact.port))
        connection.setblocking(False)
        return connection, await handshake.call(connection, key, own, peer, gmac=True)

    with pytest.raises(ConnectionError):
        await call(os.urandom(32))
    connection, session = await call(rig.folder.key("network").read_bytes())
    near, far = socket.socketpair()
    tunnel = Tunnel(near, session)
    tunnel.send(memoryview(bytearray(100)))
    tunnel.flush()
    connection.sendall(far.recv(1000) * 2)
    assert await loop.sock_recv(connection, 1) == b""


@isolated
async def test_a_node_without_network_namespaces_runs_the_pod_in_host_mode(rig: Rig) -> None:
    Path("/proc/sys/user/max_net_namespaces").write_text("0")  # of the test's own user namespace
    with pytest.raises(HpkError, match="mode is overlay, but"):
        await rig.pod()
    (rig.folder.root / "10.244.0.2").rmdir()
    pod = await rig.pod(may_fall_back=True, published=False)
    assert (pod.ip, pod.network.namespace) == (NODE, None)
    assert "max_net_namespaces" in pod.contact.no_overlay
    assert "max_net_namespaces" in pod.network.warnings[0]
    assert pod.network.env["KUBERNETES_SERVICE_PORT"] == str(API_PORT)
