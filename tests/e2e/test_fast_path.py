"""The fast path between real pods on different nodes. test_switch.py has the details of sockets."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

SERVE = """mkdir -p /tmp/www/cgi-bin; cd /tmp/www/cgi-bin
printf '#!/bin/sh\necho $QUERY_STRING >>/tmp/www/seen; echo; echo $REMOTE_ADDR' >peer; chmod +x peer
exec httpd -f -p 0.0.0.0:80 -h /tmp/www"""
SERVICE = """
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: server}, ports: [{port: 8000, targetPort: 80}]}
"""
ONLY_PLAIN = """
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-plain}
spec:
  podSelector: {matchLabels: {app: server}}
  ingress: [{from: [{podSelector: {matchLabels: {app: plain}}}]}]
"""
NO_WAY_OUT = """
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-way-out}
spec: {podSelector: {matchLabels: {app: client}}, policyTypes: [Egress]}
"""


@pytest.fixture(scope="module")
def pods(module_cluster):
    n1, n2 = ({"slurm-job.hpk.io/flags": f"--nodelist={node}"} for node in ("n1", "n2"))
    module_cluster.apply(
        pod_manifest("server", SERVE, n1, securityContext={"runAsUser": 1234}),
        pod_manifest("client", annotations=n2),
        pod_manifest("plain", annotations=n2 | {"slurm-job.hpk.io/fast-path": "off"}),
        SERVICE,
    )
    return {name: module_cluster.wait_ready(name)["status"]["podIP"] for name in ("server", "client", "plain")}


def fetch(cluster, pod, address):
    """The address that the server saw, and how many connections the pod's own kernel stack began for it."""
    count = "awk '/^Tcp: [0-9]/ {print $6}' /proc/net/snmp"
    seen, opened = cluster.exec(
        pod, f"n=$({count}); timeout 5 wget -qO- {address}/cgi-bin/peer; echo $(($({count}) - n))"
    ).split()
    return seen, int(opened)


def request(cluster, pod, ip, token):
    """The server records the token, and answers with the address that it saw."""
    return cluster.exec(pod, f"wget -qO- '{ip}/cgi-bin/peer?{token}'")


def tokens_seen(cluster):
    return cluster.exec("server", "cat /tmp/www/seen").split()


def repeated_syns(cluster, pod):
    """How often the pod's kernel has sent a SYN again for a connection that is still unanswered."""
    counts = cluster.exec(pod, """awk '$4 == "02" {print $7}' /proc/net/tcp""").split()
    return max((int(count, 16) for count in counts), default=0)


def blocked_request(cluster, ip, threads):
    """Begin a request from the client. Return it and its token if it is blocked, and None if it gets through."""
    token = uuid.uuid4().hex
    pending = threads.submit(request, cluster, "client", ip, token)
    eventually(lambda: pending.done() or repeated_syns(cluster, "client") >= 2)
    request(cluster, "plain", ip, f"control-{token}")  # This begins later, on the same node, and overtakes it.
    seen = tokens_seen(cluster)
    assert f"control-{token}" in seen
    if token not in seen and repeated_syns(cluster, "client") >= 2:
        return pending, token
    pending.result()
    return None


def test_connections_take_the_fast_path_directly_and_through_a_service(module_cluster, pods):
    for address in (pods["server"], "web:8000"):
        eventually(lambda address=address: fetch(module_cluster, "client", address) == (pods["client"], 0))


def test_annotation_turns_it_off(module_cluster, pods):
    eventually(lambda: fetch(module_cluster, "plain", pods["server"]) == (pods["plain"], 1))


def test_closed_port_is_refused(module_cluster, pods):
    assert "refused" in module_cluster.exec("client", f"wget -qO- {pods['server']}:81 2>&1 || :")


@pytest.mark.parametrize("policy", [ONLY_PLAIN, NO_WAY_OUT], ids=["ingress", "egress"])
def test_network_policy_holds(module_cluster, pods, policy):
    eventually(lambda: fetch(module_cluster, "client", pods["server"]) == (pods["client"], 0))
    with ThreadPoolExecutor() as threads:
        module_cluster.apply(policy)
        try:
            pending, token = eventually(lambda: blocked_request(module_cluster, pods["server"], threads))
        finally:
            module_cluster.kubectl("delete", "networkpolicies", "--all")
        assert pending.result() == pods["client"]  # The same connection gets through once the policy has gone.
    assert token in tokens_seen(module_cluster)
    eventually(lambda: fetch(module_cluster, "client", pods["server"]) == (pods["client"], 0))
