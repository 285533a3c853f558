"""The network beside other users, without the kubelet, and on nodes that allow less."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import REGISTRY, Lab
from tests.harness.network import NO_NETWORK_NAMESPACES, fetch, ip_of, service, web_pod
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Lab:
    """n2 has no /dev/net/tun."""
    lab = module_make.lab()
    lab.run("rm", "/dev/net/tun", node="n2", user="root")
    return lab


def start(make: Factory, site: Lab, user: str, settings: dict[str, object]) -> Cluster:
    cluster = make.cluster(settings, lab=site, user=user)
    for name, node in (("one", "n1"), ("two", "n2")):
        cluster.apply(web_pod(name, node, f"{user}-{name}"), service(name, name, 80))
        cluster.job_id(name)  # so that addresses are given in this order
    for name in ("one", "two"):
        cluster.wait_ready(name)
    return cluster


@pytest.fixture(scope="module")
def alice(module_make: Factory, site: Lab) -> Cluster:
    login = site.address("login")
    rules = [{"action": "allow", "cidr": login, "ports": [5000]}, {"action": "Deny", "cidr": f"{login}/24"}]
    return start(module_make, site, "alice", {"network.egress": rules, "network.fast_path": "off"})


@pytest.fixture(scope="module")
def bob(module_make: Factory, site: Lab) -> Cluster:
    return start(module_make, site, "bob", {})


def state_of(cluster: Cluster, name: str) -> Path:
    return cluster.lab.outside(cluster.state / name)


def warnings(cluster: Cluster, pod: str) -> str:
    return " ".join(event["message"] for event in cluster.events(pod) if event["type"] == "Warning")


def test_two_users_with_the_same_addresses_never_reach_each_other(alice: Cluster, bob: Cluster) -> None:
    address = ip_of(alice, "one")
    assert ip_of(bob, "one") == address
    for cluster in (alice, bob):
        assert eventually(lambda cluster=cluster: fetch(cluster, "two", address)) == f"{cluster.user}-one"
    for target in (address, "127.0.0.1", "n1"):
        assert bob.run("timeout", 2, "busybox", "wget", "-qO-", target, node="n1", check=False).returncode
    # Even told where alice's agent listens, bob's cannot get in.
    theirs = json.loads(state_of(alice, f"network/{address}").read_text())
    contact = theirs["peer"]["contact"]
    script = """if True:
        import asyncio, socket, sys
        from hpk.podnet import handshake, node
        async def call(key, host, port, peer):
            connection = await node.connect(host, int(port))
            addresses = bytes([10, 244, 0, 9]), socket.inet_aton(peer)
            await handshake.call(connection, open(key, "rb").read(), *addresses, gmac=False)
        asyncio.run(call(*sys.argv[1:]))"""
    for cluster in (alice, bob):
        key = cluster.state / "pki/network.key"
        done = cluster.python(script, key, contact["address"], contact["port"], address, node="n1", check=False)
        assert ("hung up" in done.stderr) == (cluster is bob), done.stderr


def test_junk_on_an_agents_ports_does_no_harm(bob: Cluster) -> None:
    contact = json.loads(state_of(bob, f"network/{ip_of(bob, 'one')}").read_text())["peer"]["contact"]
    for port in filter(None, (contact["port"], contact["switch_port"])):
        for junk in (b"", b"\xff" * 5000, b"hpk1" + os.urandom(41), b"GET / HTTP/1.1\r\n\r\n"):
            with bob.lab.socket("n2") as stranger:
                stranger.connect((contact["address"], port))
                stranger.send(junk)
    eventually(lambda: fetch(bob, "two", "one") == "bob-one")


def test_the_clusters_egress_rules_decide_in_order(alice: Cluster) -> None:
    eventually(lambda: fetch(alice, "one", f"{REGISTRY}/v2/") == "{}")
    with alice.lab.socket("login") as closed:
        closed.listen()
        script = f"nc -w 60 login {closed.getsockname()[1]} </dev/null 2>&1 || true"
        assert "refused" in alice.exec("one", script)


def test_without_tun_a_pod_loses_only_the_way_out(alice: Cluster) -> None:
    eventually(lambda: "/dev/net/tun" in warnings(alice, "two"))
    eventually(lambda: fetch(alice, "two", "one") == "alice-one")
    assert "40" in alice.exec("two", "wget -qO- --no-check-certificate https://kubernetes.default.svc 2>&1 || true")
    assert not fetch(alice, "two", f"{REGISTRY}/v2/")


def test_connections_go_on_while_the_kubelet_is_down(alice: Cluster) -> None:
    folder = alice.lab.shared_folder("signals")
    script = f"""
        (echo before; until [ -e /s/stopped ]; do sleep 0.1; done; echo during) | nc {ip_of(alice, "one")} 7 >/s/echo &
        until [ -e /s/stopped ]; do sleep 0.1; done
        wget -qO /s/fetched two; wait"""
    pod = pod_manifest("lonely", script, volumes=[{"name": "s", "hostPath": {"path": str(folder)}}])
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "s", "mountPath": "/s"}]
    alice.exec("one", "nc -ll -p 7 -e cat </dev/null >/dev/null 2>&1 & until netstat -ltn | grep :7; do :; done")
    eventually(lambda: fetch(alice, "one", "two") == "alice-two")
    alice.apply(pod)
    eventually(lambda: (folder / "echo").exists() and (folder / "echo").read_text())
    kubelet = alice.status()["components"]["kubelet"]["pid"]
    alice.run("kill", f"-{signal.SIGSTOP.value}", kubelet)
    try:
        (folder / "stopped").touch()
        eventually(lambda: (folder / "echo").read_text() == "before\nduring\n")
        eventually(lambda: (folder / "fetched").exists() and (folder / "fetched").read_text() == "alice-two\n")
    finally:
        alice.run("kill", "-KILL", kubelet)
    address = ip_of(alice, "one")
    alice.apply(web_pod("three", "n2"))
    assert alice.wait_ready("three")["status"]["podIP"] not in (address, ip_of(alice, "two"))
    eventually(lambda: fetch(alice, "one", ip_of(alice, "three")) == "three")
    eventually(lambda: fetch(alice, "three", address) == "alice-one")


def test_nodes_without_network_namespaces_run_pods_in_host_mode(make: Factory, site: Lab) -> None:
    cluster = make.cluster({"runtime.prologue": NO_NETWORK_NAMESPACES}, lab=site)
    assert cluster.status()["network"]["mode"] == "overlay"
    api = "wget -qO- --no-check-certificate https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT 2>&1 || true"
    cluster.apply(pod_manifest("first"))
    status = cluster.wait_ready("first")["status"]
    assert status["podIP"] == status["hostIP"]
    assert "40" in cluster.exec("first", api)
    eventually(lambda: "max_net_namespaces" in warnings(cluster, "first"))

    cluster.down()
    cluster.up()
    network = cluster.status()["network"]
    assert (network["mode"], "max_net_namespaces" in network["reason"]) == ("host", True)
    cluster.apply(web_pod("client", "n1", port=28000))
    cluster.wait_ready("client")
    server = web_pod("db-0", "n2", port=28000, hostname="db-0", subdomain="db")
    cluster.apply(server, service("db", "db-0", 28000, target=28000))
    assert cluster.get("service/db")["spec"]["clusterIP"] == "None"
    pod_name = f"{site.address('n2').replace('.', '-')}.default.pod.cluster.local"
    for name in ("db", "db.default", "db.default.svc.cluster.local", "db-0.db", pod_name):
        eventually(lambda name=name: fetch(cluster, "client", f"{name}:28000") == "db-0")
    assert cluster.api("/api/v1/namespaces/default/services/db:28000/proxy/") == "db-0\n"
    assert cluster.hpk("shell", "busybox", "wget", "-qO-", "db:28000").stdout == "db-0\n"
    cluster.kubectl("delete", "service/db")
    eventually(lambda: "db.default" not in cluster.exec("client", "cat /etc/hosts"))
