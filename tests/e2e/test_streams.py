"""Logs, exec, attach, port-forward and metrics through the API server. The parity cases cover everyday use."""

import subprocess
from pathlib import Path

import pytest

from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.cut import ports
from tests.harness.waiting import eventually

SYNC_CLIENT = """
import os
from kubernetes import client, config, stream
config.load_kube_config()
api, where = client.CoreV1Api(), ("web", os.environ["NS"])

def run(script, **options):
    options = {"stdin": True, "stdout": True, "stderr": True, "_preload_content": False, **options}
    return stream.stream(api.connect_get_namespaced_pod_exec, *where, command=["sh", "-c", script], **options)

session = run("read word; echo got $word; echo err >&2; exit 3")
session.write_stdin("word\\n")
session.run_forever()
assert (session.read_stdout(), session.read_stderr(), session.returncode) == ("got word\\n", "err\\n", 3)

session = run('until [ "$(stty size 2>/dev/null)" = "31 97" ]; do sleep 0.1; done; echo resized', tty=True)
session.write_channel(4, '{"Height": 31, "Width": 97}')
session.run_forever()
assert session.read_stdout() == "resized\\r\\n"

forward = stream.portforward(api.connect_get_namespaced_pod_portforward, *where, ports="8080,1")
web = forward.socket(8080)
web.sendall(b"GET /page HTTP/1.0\\r\\n\\r\\n")
assert b"".join(iter(lambda: web.recv(4096), b"")).endswith(b"\\r\\n\\r\\nhello\\n")
assert "refused" in forward.error(1), forward.error(1)

assert api.read_namespaced_pod_log(*where, tail_lines=1, _preload_content=False).data == b"serving\\n"
"""

ASYNC_CLIENT = """
import asyncio, json, os
from kubernetes_asyncio import client, config, stream

async def main():
    await config.load_kube_config()
    async with stream.WsApiClient() as connection:
        api, where = client.CoreV1Api(connection), ("web", os.environ["NS"])
        text = await api.connect_get_namespaced_pod_exec(*where, command=["echo", "hello"], stdout=True)
        assert text == "hello\\n", text
        options = {"stdin": True, "stdout": True, "_preload_content": False}
        command = ["sh", "-c", "head -c 3000000 | wc -c; exit 5"]
        async with await api.connect_get_namespaced_pod_exec(*where, command=command, **options) as socket:
            await socket.send_bytes(bytes(1 + 3_000_000))
            *output, status = [message.data async for message in socket]
        assert b"".join(part[1:] for part in output) == b"3000000\\n"
        assert stream.WsApiClient.parse_error_data(status[1:]) == 5
        async with await api.connect_get_namespaced_pod_attach(*where, **options) as socket:
            await socket.send_bytes(b"\\0serving\\n")
            assert [await socket.receive_bytes(), await socket.receive_bytes()] == [b"\\1", b"\\1serving\\n"]

asyncio.run(main())
"""

STRANGER = """
import http.client, ssl, sys
trusting = ssl._create_unverified_context()
for headers in {}, {"Authorization": "Bearer made-up"}, {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}:
    for path in "/pods", "/metrics", "/apis/metrics.k8s.io/v1beta1/pods", f"/containerLogs/{sys.argv[3]}/web/main":
        connection = http.client.HTTPSConnection("127.0.0.1", int(sys.argv[1]), context=trusting)
        connection.request("GET", path, headers=headers)
        assert connection.getresponse().status == 401
link = http.client.HTTPSConnection("127.0.0.1", int(sys.argv[2]), context=trusting)
try:
    link.send(b'\\0\\0\\0\\0\\x17{"version":1,"uid":"x"}')
    assert link.sock.recv(1) == b""
except OSError:
    pass
"""

TOKEN_HOLDER = """
import http.client, ssl, sys
for path in "/metrics", "/pods":
    connection = http.client.HTTPSConnection("127.0.0.1", int(sys.argv[1]), context=ssl._create_unverified_context())
    connection.request("GET", path, headers={"Authorization": "Bearer " + open(sys.argv[2]).read()})
    print(connection.getresponse().status)
"""


@pytest.fixture(scope="module")
def web(module_cluster: Cluster) -> Cluster:
    """A cluster with the pod "web", which serves /page on its loopback and echoes its stdin."""
    pod = pod_manifest("web", "mkdir /www; echo hello >/www/page; httpd -p 127.0.0.1:8080 -h /www; echo serving; cat")
    pod["spec"]["containers"][0]["stdin"] = True
    module_cluster.apply(pod)
    module_cluster.wait_ready("web")
    eventually(lambda: module_cluster.logs("web"))
    return module_cluster


def test_the_python_client(web: Cluster) -> None:
    web.python(SYNC_CLIENT)


def test_the_asyncio_python_client(web: Cluster) -> None:
    web.python(ASYNC_CLIENT)


def test_a_command_that_cannot_start_says_why(web: Cluster) -> None:
    result = web.kubectl("exec", "web", "--", "/no/such/program", check=False)
    assert result.returncode and "/no/such/program" in result.stderr


@pytest.mark.parametrize(
    ("name", "script"), [("at-once", "seq 3"), ("reader", "seq 2; cat"), ("late", "seq 3; sleep 3")]
)
def test_run_interactive_loses_no_early_output(web: Cluster, name: str, script: str) -> None:
    options = "-i", "--quiet", "--restart=Never", f"--image={BUSYBOX}", "--pod-running-timeout=120s"
    assert web.kubectl("run", name, *options, "--", "sh", "-c", script, stdin="3\n").stdout == "1\n2\n3\n"


def test_a_follower_crosses_a_rotation_and_gets_the_last_words_of_a_deleted_pod(web: Cluster) -> None:
    lines, width = 25_000, 1000  # two and a half files
    script = f"trap 'echo last words; exit' TERM; seq -w {lines} | sed 's/$/{'x' * (width - 6)}/'; sleep 600 & wait"
    web.apply(pod_manifest("chatty", script, terminationGracePeriodSeconds=60))
    logs = web.lab.outside(web.state / "pods" / web.wait_ready("chatty")["metadata"]["uid"] / "logs")
    with web.spawn("kubectl", "-n", web.namespace, "logs", "-f", "chatty", stdin=subprocess.DEVNULL) as follower:
        for number in range(1, lines + 1):
            assert follower.stdout.readline() == f"{number:05}{'x' * (width - 6)}\n"
        sizes = [path.stat().st_size for path in logs.iterdir()]
        assert len(sizes) == 3 and max(sizes) <= 10 << 20
        web.kubectl("delete", "pod", "chatty", "--wait=false")
        assert follower.stdout.read() == "last words\n" and follower.wait() == 0


def test_another_user_is_refused_by_the_kubelet_and_the_link(web: Cluster) -> None:
    web.lab.run("python", "-c", STRANGER, ports(web)["kubelet"], ports(web)["link"], web.namespace, user="bob")
    assert web.exec("web", "echo unharmed") == "unharmed"


def test_a_token_gets_what_rbac_grants_and_no_more(web: Cluster) -> None:
    role = web.namespace
    web.kubectl("create", "clusterrole", role, "--verb=get", "--resource=nodes/metrics")
    web.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", f"--serviceaccount={role}:default")
    token: Path = web.put(f"{role}.token", web.kubectl("create", "token", "default").stdout.strip(), 0o600)
    eventually(lambda: web.python(TOKEN_HOLDER, ports(web)["kubelet"], token).stdout.split() == ["200", "403"])
    web.kubectl("delete", "clusterrole,clusterrolebinding", role)


def test_the_kubelet_has_metrics_health_and_its_pods(web: Cluster) -> None:
    node = "/api/v1/nodes/hpk-kubelet/proxy"
    assert web.api(f"{node}/healthz") == "ok"
    assert "process_resident_memory_bytes" in web.api(f"{node}/metrics")
    assert "web" in [pod["metadata"]["name"] for pod in web.api(f"{node}/pods")["items"]]
    assert f'namespace="{web.namespace}",pod="web"' in web.api(f"{node}/metrics/resource")


def test_the_metrics_api_holds_up_neither_discovery_nor_the_end_of_a_namespace(web: Cluster) -> None:
    resources = web.kubectl("api-resources", "--api-group=metrics.k8s.io", "-o", "name")
    assert (resources.stdout.split(), resources.stderr) == (["nodes.metrics.k8s.io", "pods.metrics.k8s.io"], "")
    doomed = web.in_new_namespace()
    doomed.delete_namespace()
    eventually(lambda: web.api(f"/api/v1/namespaces/{doomed.namespace}") is None)


def test_top_shows_real_figures_and_an_autoscaler_acts_on_them(web: Cluster) -> None:
    hold = "dd if=/dev/zero bs=32M count=1 | sleep 600 &"  # keeps its buffer while it waits to write
    template = pod_manifest("busy", f"{hold} while :; do seq 50000 >/dev/null; sleep 0.3; done", restartPolicy="Always")
    template["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1m"}}
    spec = {"selector": {"matchLabels": {"app": "busy"}}, "template": {k: template[k] for k in ("metadata", "spec")}}
    web.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "busy"}, "spec": spec})

    def shows_load(*what: str) -> bool:
        row = web.kubectl("top", *what, "--no-headers").stdout.splitlines()[0].split()
        cpu, memory = (
            next(int(word.removesuffix(unit)) for word in row[1:] if word.endswith(unit)) for unit in ("m", "Mi")
        )
        return cpu > 0 and memory >= 32

    eventually(lambda: shows_load("pods", "--selector=app=busy"))
    eventually(lambda: shows_load("nodes"))
    assert not shows_load("pod", "web")
    web.kubectl("autoscale", "deployment", "busy", "--max=2", "--cpu=50%")
    eventually(lambda: len(web.pods("app=busy")) == 2)
    web.kubectl("delete", "deployment,hpa", "busy", "--wait=false")
