"""The scheduler, the provisioner and the listeners of the shared cluster."""

import json
import ssl
from pathlib import Path
from typing import Any

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.lab import Lab
from tests.harness.waiting import eventually, stays

NODE = "hpk-kubelet"
VOLUMES = "/api/v1/persistentvolumes"


def create(cluster: Cluster, kind: str, body: dict[str, Any]) -> Any:
    return cluster.api(f"/api/v1/namespaces/{cluster.namespace}/{kind}", "POST", body)


def idle_pod(name: str, **spec: Any) -> dict[str, Any]:
    """It is scheduled like any other, but never costs a job, since its image cannot be had."""
    container = {"name": "main", "image": "absent", "imagePullPolicy": "Never"} | spec.pop("container", {})
    return pod_manifest(name, containers=[container], **spec)


def claim(name: str, **spec: Any) -> dict[str, Any]:
    wanted = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"metadata": {"name": name}, "spec": wanted | spec}


def using(name: str) -> list[dict[str, Any]]:
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


def claim_path(cluster: Cluster, name: str) -> str:
    return f"/api/v1/namespaces/{cluster.namespace}/persistentvolumeclaims/{name}"


def bound_volume(cluster: Cluster, name: str) -> Any:
    eventually(lambda: cluster.api(claim_path(cluster, name))["status"]["phase"] == "Bound", what=f"claim {name}")
    return cluster.api(f"{VOLUMES}/{cluster.api(claim_path(cluster, name))['spec']['volumeName']}")


def unschedulable(cluster: Cluster, name: str, why: str) -> None:
    pod = cluster.wait_for(name, lambda pod: why in pod["status"]["conditions"][0]["message"])
    assert (pod["status"]["phase"], pod["status"]["conditions"][0]["reason"]) == ("Pending", "Unschedulable")
    cluster.wait_event(name, words=why)


def scheduled(cluster: Cluster, name: str) -> None:
    cluster.wait_for(name, lambda pod: pod["spec"]["nodeName"] == NODE)


def test_the_scheduler_ignores_size_but_not_gates_or_selectors(module_cluster: Cluster) -> None:
    cluster = module_cluster
    create(cluster, "pods", idle_pod("gated", schedulingGates=[{"name": "example.com/wait"}]))
    create(cluster, "pods", idle_pod("picky", nodeSelector={cluster.namespace: "yes"}))
    create(cluster, "pods", idle_pod("huge", container={"resources": {"requests": {"cpu": "9999", "memory": "1Pi"}}}))
    scheduled(cluster, "huge")
    unschedulable(cluster, "picky", "didn't match Pod's node affinity/selector")
    assert "nodeName" not in cluster.pod("gated")["spec"]

    cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/gated", "PATCH", {"spec": {"schedulingGates": None}})
    cluster.api(f"/api/v1/nodes/{NODE}", "PATCH", {"metadata": {"labels": {cluster.namespace: "yes"}}})
    scheduled(cluster, "gated")
    scheduled(cluster, "picky")
    cluster.api(f"/api/v1/nodes/{NODE}", "PATCH", {"metadata": {"labels": {cluster.namespace: None}}})


def test_a_claim_gets_a_folder_that_goes_with_it_unless_retained(module_cluster: Cluster) -> None:
    cluster = module_cluster
    create(cluster, "pods", idle_pod("early", volumes=using("plain")))
    unschedulable(cluster, "early", 'persistentvolumeclaim "plain" not found')
    create(cluster, "persistentvolumeclaims", claim("plain"))
    create(cluster, "persistentvolumeclaims", claim("alias", storageClassName="openebs-hostpath"))
    create(cluster, "persistentvolumeclaims", claim("kept", storageClassName="retained"))
    create(cluster, "persistentvolumeclaims", claim("block", volumeMode="Block"))
    scheduled(cluster, "early")
    cluster.wait_event("block", words="volumeMode")

    alias, kept = bound_volume(cluster, "alias"), bound_volume(cluster, "kept")
    outside = cluster.put(f"{cluster.namespace}/outside/file", "mine")
    folder, kept_folder = (cluster.lab.outside(volume["spec"]["hostPath"]["path"]) for volume in (alias, kept))
    (folder / "link").symlink_to(outside.parent)
    for name in ("alias", "kept"):
        cluster.api(claim_path(cluster, name), "DELETE")
    eventually(lambda: cluster.api(f"{VOLUMES}/{alias['metadata']['name']}") is None)
    eventually(lambda: cluster.api(f"{VOLUMES}/{kept['metadata']['name']}")["status"]["phase"] == "Released")
    cluster.api(f"{VOLUMES}/{kept['metadata']['name']}", "DELETE")
    eventually(lambda: cluster.api(f"{VOLUMES}/{kept['metadata']['name']}") is None)
    assert not folder.exists()
    assert kept_folder.exists()
    assert cluster.lab.outside(outside).exists()


def test_a_static_volume_waits_for_its_first_consumer_and_is_never_emptied(module_cluster: Cluster) -> None:
    cluster, name = module_cluster, f"{module_cluster.namespace}-static"
    file = cluster.put(f"{cluster.namespace}/tmp/data/file", "mine")  # Kubernetes itself removes paths with /tmp/
    for suffix, provisioner in (("", "kubernetes.io/no-provisioner"), ("-late", "hpk.io/shared-folder")):
        body = {"metadata": {"name": name + suffix}, "provisioner": provisioner}
        cluster.api(
            "/apis/storage.k8s.io/v1/storageclasses", "POST", body | {"volumeBindingMode": "WaitForFirstConsumer"}
        )
        create(cluster, "persistentvolumeclaims", claim(f"data{suffix}", storageClassName=name + suffix))
        create(cluster, "pods", idle_pod(f"user{suffix}", volumes=using(f"data{suffix}")))
    unschedulable(cluster, "user", "didn't find available persistent volumes")
    spec = {"capacity": {"storage": "2Gi"}, "accessModes": ["ReadWriteMany"], "storageClassName": name}
    spec |= {"hostPath": {"path": str(file.parent)}, "persistentVolumeReclaimPolicy": "Delete"}
    cluster.api(VOLUMES, "POST", {"metadata": {"name": name}, "spec": spec})
    scheduled(cluster, "user")
    scheduled(cluster, "user-late")

    cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/user?gracePeriodSeconds=0", "DELETE")
    cluster.api(claim_path(cluster, "data"), "DELETE")
    eventually(lambda: cluster.api(f"{VOLUMES}/{name}")["status"]["phase"] == "Released")
    stays(cluster.lab.outside(file).exists, 2)
    for path in (
        f"{VOLUMES}/{name}",
        *(f"/apis/storage.k8s.io/v1/storageclasses/{name}{end}" for end in ("", "-late")),
    ):
        cluster.api(path, "DELETE")


def test_a_pod_mounts_an_ephemeral_and_a_local_volume(module_cluster: Cluster) -> None:
    cluster, name = module_cluster, f"{module_cluster.namespace}-local"
    file = cluster.put(f"{cluster.namespace}/local/file", "mine")
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}]}
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "storageClassName": name}
    spec |= {"local": {"path": str(file.parent)}, "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}}}
    cluster.api(VOLUMES, "POST", {"metadata": {"name": name}, "spec": spec})
    create(cluster, "persistentvolumeclaims", claim("local", storageClassName=name))
    own = {"name": "own", "ephemeral": {"volumeClaimTemplate": {"spec": claim("")["spec"]}}}
    pod = pod_manifest("both", "cp /data/file /own/copy", volumes=[*using("local"), own])
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": key, "mountPath": f"/{key}"} for key in ("data", "own")]
    create(cluster, "pods", pod)
    cluster.wait_phase("both", "Succeeded")
    folder = cluster.lab.outside(bound_volume(cluster, "both-own")["spec"]["hostPath"]["path"])
    assert (folder / "copy").read_text() == "mine"
    cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/both", "DELETE")
    eventually(lambda: not folder.exists())
    cluster.api(f"{VOLUMES}/{name}", "DELETE")


def test_helm_waits_for_a_load_balancer_no_longer_than_it_must(module_cluster: Cluster) -> None:
    chart = module_cluster.put("balanced/Chart.yaml", "apiVersion: v2\nname: balanced\nversion: 1.0.0\n").parent
    for kind in ("LoadBalancer", "NodePort"):
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": kind.lower()}}
        module_cluster.put(
            f"balanced/templates/{kind}.yaml", json.dumps(service | {"spec": {"type": kind, "ports": [{"port": 80}]}})
        )
    module_cluster.run("helm", "install", "--wait", "--timeout=2m", "-n", module_cluster.namespace, "balanced", chart)
    service = module_cluster.api(f"/api/v1/namespaces/{module_cluster.namespace}/services/loadbalancer")
    assert service["status"]["loadBalancer"]["ingress"][0]["ip"] == service["spec"]["clusterIP"]


def test_env_logs_status_and_a_second_up(shared_cluster: Cluster) -> None:
    before = shared_cluster.status()
    assert "is running" in shared_cluster.hpk("up").stdout
    assert shared_cluster.status()["components"] == before["components"]
    assert before["disk"]["state"]["inodes"] > 0
    assert before["network"]["reason"] in shared_cluster.hpk("status").stdout
    assert "started etcd" in shared_cluster.hpk("logs", "Supervisor").stdout
    script = """unset KUBECONFIG; PATH=$(dirname "$(command -v hpk)"):/bin
        eval "$(hpk env)"; kubectl get nodes; echo $NO_PROXY"""
    dead_proxy = {"HTTPS_PROXY": "http://127.0.0.1:9", "no_proxy": "example.org"}
    output = shared_cluster.run("bash", "-ec", script, env=dead_proxy).stdout
    assert NODE in output
    assert "example.org,localhost" in output


AS_A_STRANGER = """
import json, socket, ssl, sys
info, answers = json.load(sys.stdin), {}
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
query = bytes.fromhex("0011" "000101000001000000000000" "0000020001")
for name, request in (("apiserver", "/api"), ("kubelet", "/pods"), ("webhook", "/services"), ("dns", "")):
    try:
        with tls.wrap_socket(socket.create_connection(("127.0.0.1", info["ports"][name]), 30)) as link:
            link.sendall(f"GET {request} HTTP/1.0\\r\\n\\r\\n".encode() if request else query)
            answers[name] = link.recv(12)[9:].decode("latin-1") or "hung up"
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        answers[name] = "hung up"
try:
    socket.socket(socket.AF_UNIX).connect(info["sockets"] + "/etcd:0")
except PermissionError:
    answers["etcd"] = "denied"
print(json.dumps(answers))
"""


def test_every_listener_refuses_a_second_user(shared_cluster: Cluster, lab: Lab) -> None:
    info = lab.outside(shared_cluster.state / "cluster.json").read_text()
    answers = json.loads(lab.out("python", "-c", AS_A_STRANGER, stdin=info, user="bob"))
    assert answers.pop("kubelet") in ("401", "hung up")
    assert answers == {"apiserver": "401", "webhook": "hung up", "dns": "hung up", "etcd": "denied"}
    assert lab.run("cat", shared_cluster.state / "kubeconfig", user="bob", check=False).returncode

    listening = lab.out("ss", "-Hltunp")
    components = shared_cluster.status()["components"]
    for name in ("etcd", "controller-manager", "supervisor"):
        assert f"pid={components[name]['pid']}," not in listening


def test_dns_answers_the_holder_of_the_clusters_certificate(shared_cluster: Cluster, lab: Lab) -> None:
    state: Path = lab.outside(shared_cluster.state)
    tls = ssl.create_default_context(cafile=state / "pki/link-ca.crt")
    tls.load_cert_chain(state / "pki/link-agent.crt", state / "pki/link-agent.key")
    with tls.wrap_socket(lab.socket("n1"), server_hostname="hpk-link") as link:
        link.settimeout(60)
        link.connect((lab.address("login"), json.loads((state / "contact.json").read_text())["dns_port"]))
        for name, address in (("kubernetes.default.svc.cluster.local", "10.96.0.1"), ("n1", lab.address("n1"))):
            labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
            query = bytes.fromhex("000101000001000000000000") + labels + bytes.fromhex("0000010001")
            link.sendall(len(query).to_bytes(2) + query)
            assert ".".join(map(str, link.recv(512)[-4:])) == address
