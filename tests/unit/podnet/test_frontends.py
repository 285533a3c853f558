"""NodePorts, hostPorts, externalIPs and load balancers, from the objects to real packets."""

import asyncio
import socket
from typing import Any

import pytest

from hpk.base.records import Json
from hpk.kubelet.network.frontends import Frontends
from hpk.podnet.protocol import FRONTENDS
from tests.unit.podnet.rig import NODE, Pod, Rig, isolated
from tests.unit.podnet.test_view import publisher_in

SERVICE, EXTERNAL, BALANCER = "10.96.0.50", "198.51.100.1", "198.51.100.2"


def service(protocol: str = "TCP", mode: str = "VIP", **spec: Any) -> Json:
    ports = [{"protocol": protocol, "port": 80, "nodePort": 30080}]
    return {
        "metadata": {"uid": "web", "creationTimestamp": "1"},
        "spec": {"clusterIPs": [SERVICE], "externalIPs": [EXTERNAL, "2001:db8::1"], "ports": ports} | spec,
        "status": {"loadBalancer": {"ingress": [{"ip": BALANCER, "ipMode": mode}, {"hostname": "a"}, {"ip": SERVICE}]}},
    }


def pod(ip: str, created: str = "1", node: str = NODE, phase: str = "Running", **port: Any) -> Json:
    ports = [{"protocol": "TCP", "containerPort": 80, "hostPort": 8080} | port, {"containerPort": 81}]
    return {
        "metadata": {"uid": ip, "creationTimestamp": created},
        "spec": {"containers": [{"ports": ports}]},
        "status": {"podIP": ip, "hostIP": node, "phase": phase},
    }


@isolated
async def test_every_address_of_a_service_shares_its_affinity(rig: Rig) -> None:
    a, b, c = [await rig.pod() for _ in range(3)]
    for server in (b, c):
        await server.serve(80)
    Frontends(rig.publisher).on_service(None, service())
    targets = [(SERVICE, 80), (NODE, 30080), (EXTERNAL, 80), (BALANCER, 80)]
    for affinity, servers in ((0, 2), (600, 1)):
        rig.service(SERVICE, "TCP", 80, (b.ip, 80), (c.ip, 80), affinity=affinity)
        await asyncio.sleep(0)
        assert len({(await a.ask(*target))[0] for target in targets * 10}) == servers
    rig.service(SERVICE, "TCP", 80)
    await asyncio.sleep(0)
    for target in targets:
        with pytest.raises(ConnectionRefusedError):
            await a.ask(*target)


@isolated
async def test_a_host_port_leads_to_its_pod_from_others_and_from_itself(rig: Rig) -> None:
    a, b = await rig.pod(), await rig.pod()
    await b.serve(80)
    Frontends(rig.publisher).on_pod(None, pod(b.ip, node="192.0.2.2"))
    for ip in ("192.0.2.2", NODE):
        assert (await a.ask(ip, 8080), await b.ask(ip, 8080)) == ([b.ip, a.ip], [b.ip, ip])


@isolated
async def test_datagrams_follow_what_a_frontend_stands_for(rig: Rig) -> None:
    async def arrives(port: int, server: Pod) -> None:
        with server.socket(socket.SOCK_DGRAM, 80) as sock:
            receiving = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(sock, 9))
            while not (await asyncio.wait([receiving], timeout=0.05))[0]:
                client.sendto(b"?", (NODE, port))

    a, b, c = [await rig.pod() for _ in range(3)]
    client, frontends, last = a.socket(socket.SOCK_DGRAM), Frontends(rig.publisher), None
    frontends.on_service(None, service("UDP"))
    for server in (b, c):
        rig.service(SERVICE, "UDP", 80, (server.ip, 80))
        await arrives(30080, server)
        frontends.on_pod(last, last := pod(server.ip, protocol="UDP"))
        await arrives(8080, server)


def test_which_addresses_are_frontends(tmp_path):
    publisher = publisher_in(tmp_path)
    frontends = Frontends(publisher)

    def published():
        entry = publisher.entries.get(FRONTENDS)
        return {name: target[0] for name, target in entry.names.items()} if entry else {}

    frontends.on_service(None, proxied := service(mode="Proxy"))
    assert published() == {f"TCP {EXTERNAL}:80": SERVICE, "TCP *:30080": SERVICE}
    frontends.on_service(proxied, service(clusterIPs=["None"]))
    for without in (pod(NODE), pod(""), pod("10.244.0.9", phase="Failed")):
        frontends.on_pod(None, without)
    assert published() == {}
    older, newer = pod("10.244.0.2"), pod("10.244.0.3", "2", "192.0.2.2")
    for each in (newer, older):
        frontends.on_pod(None, each)
    assert published() == {
        f"TCP {NODE}:8080": "10.244.0.2",
        "TCP 192.0.2.2:8080": "10.244.0.3",
        "TCP *:8080": "10.244.0.2",
    }
    frontends.on_pod(older, None)
    frontends.on_pod(newer, pod("10.244.0.3", "2", hostIP="192.0.2.7"))
    assert published() == {"TCP 192.0.2.7:8080": "10.244.0.3"}
