"""Pods and Services for tests of the network."""

from typing import Any

from hpk.base.records import Json
from tests.harness.cluster import Cluster, pod_manifest

# The batch script starts again inside a user namespace with the limit, which holds for all that are made below it.
NO_NETWORK_NAMESPACES = """
[ -n "${LIMITED:-}" ] || LIMITED=1 exec unshare -Ur sh -c '
    echo 0 >/proc/sys/user/max_net_namespaces
    exec unshare --map-user=$1 --map-group=$2 bash "$0"' "$0" $(id -u) $(id -g)
"""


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
