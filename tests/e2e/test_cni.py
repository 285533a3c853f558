"""`cni` mode, with a setuid Apptainer and real plugins over kernel VXLAN, set up by the recipe in docs/cni.md."""

import re

import pytest

from tests.harness import site_apptainer
from tests.harness.cluster import on, pod_manifest
from tests.harness.lab import ROOT
from tests.harness.waiting import eventually

SETTINGS = {"network.mode": "cni", "network.cni": "hpk,hpk-out", "runtime.apptainer": site_apptainer.APPTAINER}
SERVE = """mkdir -p /www/cgi-bin; hostname >/www/index.html
printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >/www/cgi-bin/peer; chmod +x /www/cgi-bin/peer
exec httpd -f -p 0.0.0.0:80 -h /www"""
SERVICE = """
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: server}, ports: [{port: 8000, targetPort: 80}]}
"""


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab()
    recipe = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/cni.md").read_text()))
    allowed = recipe["ini"].replace("groups = users", "users = alice, bob")
    site_apptainer.install(lab, allowed, "DEVICE=eth0\n" + recipe["bash"])
    cluster = module_make.cluster(SETTINGS, lab=lab)
    cluster.apply(pod_manifest("server", SERVE, on("n1")), pod_manifest("client", annotations=on("n2")), SERVICE)
    cluster.wait_ready("client")
    eventually(lambda: cluster.exec("client", f"timeout 5 wget -qO- {address(cluster, 'server')}") == "server")
    return cluster


def address(cluster, pod):
    return cluster.wait_ready(pod)["status"]["podIP"]


def test_pods_reach_each_other_across_nodes(site):
    server, client = address(site, "server"), address(site, "client")
    assert (server[:9], client[:9]) == ("10.244.1.", "10.244.2.")
    assert site.pod("server")["status"]["hostIP"] == site.lab.address("n1")
    assert site.exec("client", f"wget -qO- {server}/cgi-bin/peer") == client
    assert "vxlan id" in site.lab.sh("ip -d link show type vxlan", node="n1")


def test_services_the_api_and_the_site_are_within_reach(site):
    eventually(lambda: site.exec("client", "timeout 5 wget -qO- web:8000") == "server")
    site.exec(
        "client", "echo | nc kubernetes.default.svc 443; echo | nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT"
    )
    site.exec("client", f"wget -qO- {site.lab.address('login')}:5000/v2/")


def test_another_user_reaches_no_pod(site):
    server = address(site, "server")
    way_out = site.exec("server", "ip -4 -o address show eth1").split()[3].partition("/")[0]
    fetch = f"for ip in {server} {way_out}; do busybox timeout 3 busybox wget -qO- $ip || :; done"
    joined = f"""mkdir -p image/bin && cp /bin/busybox image/bin/sh && cp /bin/busybox image/bin
        {site_apptainer.APPTAINER} -s exec --net --network {SETTINGS["network.cni"]} image sh -c '{fetch}'"""
    eventually(lambda: site.lab.sh(joined, node="n1", user="alice") == "server")
    assert site.lab.sh(joined, node="n1", user="bob") == ""
    assert site.lab.sh(fetch, node="n1", user="bob") == ""
    assert len(site.lab.sh("ip -o link show type vxlan", node="n1").splitlines()) == 2


def test_host_network_pod_stays_on_the_node(site):
    site.apply(pod_manifest("host", "ip -4 -o address show eth0", on("n1"), hostNetwork=True))
    site.wait_phase("host", "Succeeded")
    assert site.lab.address("n1") in site.logs("host")


def test_network_without_the_tap_gives_names_and_a_warning(site):
    plugin = f"$(dirname $(realpath {site_apptainer.APPTAINER}))/../libexec/apptainer/cni/hpk-user"
    site.lab.sh(f"sed -i /hpk0/d {plugin}", node="n2", user="root")
    site.apply(pod_manifest("plain", annotations=on("n2")))
    site.wait_ready("plain")
    eventually(lambda: site.exec("plain", "timeout 5 wget -qO- web") == "server")
    site.wait_event("plain", words="no ClusterIPs")


def test_deleting_a_pod_frees_its_address(site):
    lease = f"/run/hpk-cni/hpk/{address(site, 'client')}"
    site.lab.run("test", "-e", lease, node="n2", user="root")
    site.kubectl("delete", "pod", "client")
    eventually(lambda: site.lab.run("test", "!", "-e", lease, node="n2", user="root"))
