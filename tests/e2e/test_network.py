"""The overlay, in ways that the parity cases do not cover. The tests share a few pods on both nodes."""

import contextlib
import re
import socket
import threading
from collections.abc import Iterator
from typing import Any

import pytest

from hpk.base.records import Json
from hpk.model.network import NODE_DNS
from hpk.podnet.gateway import dns
from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.lab import REGISTRY
from tests.harness.network import fetch, ip_of, service, web_pod
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def net(module_cluster: Cluster) -> Cluster:
    plain = web_pod("plain", "n2", dnsPolicy="Default")
    plain["metadata"]["annotations"]["slurm-job.hpk.io/fast-path"] = " Off"
    on_node = pod_manifest("on-node", "echo on-node >/tmp/index.html; httpd -f -p 28417 -h /tmp", hostNetwork=True)
    pods = [web_pod("server", "n1"), web_pod("client", "n2"), plain, on_node]
    module_cluster.apply(*pods, service("web", "server", 8000), service("node-web", "on-node", 80, target=28417))
    for pod in pods:
        module_cluster.wait_ready(pod["metadata"]["name"])
    eventually(lambda: fetch(module_cluster, "client", "web:8000") == "server")
    return module_cluster


@contextlib.contextmanager
def policy(net: Cluster, app: str, **spec: Any) -> Iterator[None]:
    path = f"/apis/networking.k8s.io/v1/namespaces/{net.namespace}/networkpolicies"
    selector: Json = {"matchExpressions": [{"key": "app", "operator": "In", "values": app.split()}]}
    net.api(path, "POST", {"metadata": {"name": "rules"}, "spec": {"podSelector": selector, **spec}})
    try:
        yield
    finally:
        net.api(f"{path}/rules", "DELETE")
        for client in ("client", "plain"):
            eventually(lambda client=client: fetch(net, client, f"{ip_of(net, 'server')}:81"))


def test_pods_reach_the_site_but_not_the_nodes_loopback(net: Cluster) -> None:
    assert eventually(lambda: fetch(net, "client", f"{REGISTRY}/v2/")) == "{}"
    with net.lab.socket("n2") as private:
        private.bind(("127.0.0.1", 0))
        private.listen()
        ways = f"127.0.0.1 10.244.0.1 169.254.77.2 {NODE_DNS} {net.lab.address('n2')}"
        script = f"for ip in {ways}; do nc -w 1 $ip {private.getsockname()[1]} </dev/null & done; wait"
        net.exec("client", script)
        private.setblocking(False)
        with pytest.raises(BlockingIOError):
            private.accept()


def test_the_default_dns_policy_reaches_a_resolver_on_the_nodes_loopback(net: Cluster) -> None:
    def answer() -> None:
        query, client = resolver.recvfrom(512)
        resolver.sendto(dns.reply(dns.parse_query(query), ["192.0.2.9"]), client)

    with net.lab.socket("n2", socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 53))
        threading.Thread(target=answer, daemon=True).start()
        assert "192.0.2.9" in net.exec("plain", "nslookup -type=a -timeout=60 site.test")


def test_dns_has_srv_and_pod_records_and_long_answers(net: Cluster) -> None:
    domain, ip = f"{net.namespace}.svc.cluster.local", ip_of(net, "server")
    assert f"8000 web.{domain}" in net.exec("client", f"nslookup -type=srv _http._tcp.web.{domain}")
    assert eventually(lambda: fetch(net, "client", f"{ip.replace('.', '-')}.{net.namespace}.pod")) == "server"
    many = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "many", "labels": {"kubernetes.io/service-name": "many"}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 80}],
        "endpoints": [{"addresses": [f"192.0.2.{number}"]} for number in range(1, 101)],
    }
    net.apply(service("many", "", 80, clusterIP="None", selector=None), many)
    count = "import socket; print(len(socket.gethostbyname_ex('many')[2]))"  # glibc asks again over TCP
    eventually(lambda: net.hpk("shell", "-n", net.namespace, "python", "-c", count).stdout == "100\n")


def test_node_ports_and_load_balancers_work_inside_the_cluster(net: Cluster) -> None:
    net.apply(service("balanced", "server", 80, type="LoadBalancer"))
    path = f"/api/v1/namespaces/{net.namespace}/services/balanced"
    address = eventually(lambda: net.api(path)["status"]["loadBalancer"]["ingress"][0]["ip"])
    port = net.api(path)["spec"]["ports"][0]["nodePort"]
    on_nodes = (f"{net.pod(name)['status']['hostIP']}:{port}" for name in ("client", "server"))
    for target in ("balanced", address, *on_nodes):
        eventually(lambda target=target: fetch(net, "client", target) == "server")


def test_session_affinity_keeps_a_client_on_one_pod(net: Cluster) -> None:
    for name in ("server", "plain"):
        net.api(f"/api/v1/namespaces/{net.namespace}/pods/{name}", "PATCH", {"metadata": {"labels": {"pair": "yes"}}})
    both = {"selector": {"pair": "yes"}}
    net.apply(service("sticky", "", 80, sessionAffinity="ClientIP", **both), service("spread", "", 80, **both))

    def answers(name: str) -> list[str]:
        return net.exec("client", f"for _ in $(seq 16); do wget -qO- http://{name}; done").split()

    eventually(lambda: set(answers("spread")) == {"server", "plain"})
    assert len(set(eventually(lambda: answers("sticky")))) == 1


def test_the_resolver_has_its_usual_name(net: Cluster) -> None:
    ask = f"nslookup -type=a web.{net.namespace}.svc.cluster.local kube-dns.kube-system.svc.cluster.local"
    eventually(lambda: net.get("service/web")["spec"]["clusterIP"] in net.exec("client", ask))


def test_the_api_server_reaches_pods_and_services(net: Cluster) -> None:
    for target in ("pods/server:80", "services/web:8000"):
        assert net.api(f"/api/v1/namespaces/{net.namespace}/{target}/proxy/") == "server\n"
    with pytest.raises(AssertionError, match="503"):
        net.api(f"/api/v1/namespaces/{net.namespace}/pods/server:82/proxy/")


def test_a_pod_on_the_nodes_network_serves_and_knows_the_clusters_names(net: Cluster) -> None:
    status = net.pod("on-node")["status"]
    assert status["podIP"] == status["hostIP"]
    eventually(lambda: fetch(net, "client", "node-web") == "on-node")
    eventually(lambda: fetch(net, "on-node", "node-web:28417") == "on-node")
    assert f"web.{net.namespace}.svc.cluster.local" in net.exec("on-node", "cat /etc/hosts")


def test_a_pod_on_the_nodes_network_reaches_pods_and_every_address_of_a_service(net: Cluster) -> None:
    net.apply(service("outer", "server", 80, type="NodePort", externalIPs=["192.0.2.80"]), service("none", "none", 80))
    node_port = f"{net.pod('server')['status']['hostIP']}:{net.get('service/outer')['spec']['ports'][0]['nodePort']}"
    for target in (ip_of(net, "server"), "web:8000", node_port, "192.0.2.80"):
        eventually(lambda target=target: fetch(net, "on-node", target) == "server")
    node_web, none = (net.get(f"service/{name}")["spec"]["clusterIP"] for name in ("node-web", "none"))
    eventually(lambda: fetch(net, "on-node", node_web) == "on-node")
    net.exec("on-node", "nc 10.96.0.1 443 -e true")
    failures = {none: "refused", f"{ip_of(net, 'server')}:82": "refused", ip_of(net, "plain"): "No route to host"}
    for target, complaint in failures.items():
        assert complaint in net.exec("on-node", f"wget -qO- {target} 2>&1 || true")


def test_ingress_policies_follow_labels(net: Cluster) -> None:
    party = {
        "namespaceSelector": {"matchLabels": {"trusted": "yes"}},
        "podSelector": {"matchLabels": {"role": "friend"}},
    }
    server, namespace = ip_of(net, "server"), f"/api/v1/namespaces/{net.namespace}"
    with policy(net, "server", ingress=[{"from": [party], "ports": [{"port": "web"}]}]):
        net.api(namespace, "PATCH", {"metadata": {"labels": {"trusted": "yes"}}})
        for client in ("client", "plain"):
            eventually(lambda client=client: not fetch(net, client, server))
            net.api(f"{namespace}/pods/{client}", "PATCH", {"metadata": {"labels": {"role": "friend"}}})
            eventually(lambda client=client: fetch(net, client, server) == "server")
            assert not fetch(net, client, f"{server}:81")
        eventually(lambda: fetch(net, "server", ip_of(net, "client")) == "client")
        net.api(namespace, "PATCH", {"metadata": {"labels": {"trusted": None}}})
        eventually(lambda: not fetch(net, "client", "web:8000"))


def test_egress_policies_hold_from_a_pods_first_packet(net: Cluster) -> None:
    dns_pods = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    }
    rules = [
        {"to": [dns_pods], "ports": [{"protocol": "UDP", "port": 53}]},
        {"to": [{"podSelector": {"matchLabels": {"app": "server"}}}], "ports": [{"port": 70, "endPort": 80}]},
    ]
    with policy(net, "client late", policyTypes=["Egress"], egress=rules):
        eventually(lambda: not fetch(net, "client", f"{REGISTRY}/v2/"))
        forbidden = f"{ip_of(net, 'server')}:81 {ip_of(net, 'plain')} {REGISTRY}/v2/"
        script = f"for to in {forbidden}; do timeout 2 wget -qO- $to 2>&- & done; wait; wget -qO- web:8000"
        net.apply(pod_manifest("late", script))
        net.wait_phase("late", "Succeeded")
        assert net.logs("late") == "server\n"


def test_a_shell_is_the_user_inside_the_pod_network(net: Cluster) -> None:
    script = """
        id -un; busybox wget -qO- web:8000; squeue -h -n server -o %j
        busybox nc -l -p 99 -e echo called back &
        until kubectl exec -n $NS client -- nc $HPK_SHELL_IP 99; do sleep 0.2; done
        for _ in 1 2; do  # the way out comes back if its helper dies
            until busybox wget -qO /dev/null login:5000/v2/; do sleep 0.2; done
            kill -KILL $(ps -o pid=,comm= --ppid $PPID | awk '/slirp4netns/ {print $1}') && echo out
        done
        exit 7
    """
    done = net.hpk("shell", "-n", net.namespace, "--", "bash", "-c", script, check=False)
    assert done.returncode == 7, done.stderr
    assert list(dict.fromkeys(done.stdout.splitlines())) == ["alice", "server", "called back", "out"]
    missing = net.hpk("shell", "nonesuch", check=False)
    assert (missing.returncode, "cannot run nonesuch" in missing.stderr) == (127, True)


def test_expose_gives_the_user_alone_a_socket(net: Cluster) -> None:
    line = net.hpk("expose", "-n", net.namespace, " svc/Web").stdout
    match = re.fullmatch(r"ssh -L 8000:(\S+) -N alice@login\n", line)
    assert match, line
    get = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "
    get += r"s.send(b'GET / HTTP/1.0\r\n\r\n'); print(s.makefile().read())"
    assert net.python(get, match[1]).stdout.split()[-1] == "server"
    assert "PermissionError" in net.python(get, match[1], user="bob", check=False).stderr
    assert line.strip() in net.hpk("expose").stdout
    assert net.hpk("expose", "-n", net.namespace, "--local-port=9000", "web").stdout == line.replace("8000:", "9000:")
    for arguments, complaint in {"nonesuch": "no Service nonesuch", "web:81": "no TCP port 81; it has 8000"}.items():
        assert complaint in net.hpk("expose", "-n", net.namespace, arguments, check=False).stderr
    net.hpk("expose", "--remove", "-n", net.namespace, "web")
    assert not net.lab.outside(match[1]).exists()

    assert net.hpk("shell", "-n", net.namespace, "busybox", "wget", "-qO-", "web:8000", node="n1").stdout == "server\n"
    from_afar = net.hpk("expose", "-n", net.namespace, "web", node="n1").stdout
    assert from_afar == line.replace("-N", "-N -J alice@n1")
    eventually(lambda: net.python(get, match[1]).stdout.split()[-1] == "server")
    net.hpk("expose", "--remove", "-n", net.namespace, "web")
