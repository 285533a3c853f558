"""Pods and Services for tests of the network."""

from typing import Any

from hpk.records import Json
from tests.harness.cluster import Cluster, pod_manifest


def web_pod(name: str, node: str, text: str = "", port: int = 80, **spec: Any) -> Json:
    """Serves its name, or `text`, over HTTP: on `port`, which is named "web", and on the next."""
    script = f"echo {text or name} >/tmp/index.html; httpd -p {port + 1} -h /tmp; exec httpd -f -p {port} -h /tmp"
    pod = pod_manifest(name, script, {"slurm-job.hpk.io/flags": f"--nodelist={node}"}, **spec)
    pod["spec"]["containers"][0]["ports"] = [{"name": "web", "containerPort": port}]
    return pod


def service(name: str, app: str, port: int, target: int = 80, **spec: Any) -> Json:
    spec = {"selector": {"app": app}, "ports": [{"name": "http", "port": port, "targetPort": target}]} | spec
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def fetch(cluster: Cluster, pod: str, target: str) -> str:
    """The page that the pod gets, or nothing."""
    return cluster.exec(pod, f"timeout 2 wget -qO- http://{target} || true")


def ip_of(cluster: Cluster, pod: str) -> str:
    return str(cluster.pod(pod)["status"]["podIP"])
