"""The fast path between real pods on different nodes. test_switch.py has the details of sockets."""

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

SERVE = """mkdir -p /tmp/www/cgi-bin; cd /tmp/www/cgi-bin
printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >peer; chmod +x peer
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


def is_blocked(cluster, pod, ip):
    return cluster.exec(pod, f"timeout 3 wget -qO/dev/null {ip}/cgi-bin/peer || echo blocked") == "blocked"


def test_connections_are_switched_directly_and_through_a_service(module_cluster, pods):
    for address in (pods["server"], "web:8000"):
        eventually(lambda address=address: fetch(module_cluster, "client", address) == (pods["client"], 0))


def test_annotation_turns_it_off(module_cluster, pods):
    eventually(lambda: fetch(module_cluster, "plain", pods["server"]) == (pods["plain"], 1))


def test_closed_port_is_refused(module_cluster, pods):
    assert "refused" in module_cluster.exec("client", f"wget -qO- {pods['server']}:81 2>&1 || :")


@pytest.mark.parametrize("policy", [ONLY_PLAIN, NO_WAY_OUT], ids=["ingress", "egress"])
def test_network_policy_holds(module_cluster, pods, policy):
    module_cluster.apply(policy)
    eventually(lambda: is_blocked(module_cluster, "client", pods["server"]))
    eventually(lambda: not is_blocked(module_cluster, "plain", pods["server"]))
    module_cluster.kubectl("delete", "networkpolicies", "--all")
    eventually(lambda: fetch(module_cluster, "client", pods["server"]) == (pods["client"], 0))
