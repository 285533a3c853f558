"""Ingress and the API through a real `ssh -L`, and a pod on a terminal."""

import contextlib
import http.client
import os
import pty
import shlex
import signal
import ssl
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.tools import extras
from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import CHECKOUT, Lab
from tests.harness.laptop import NODE, Laptop
from tests.harness.waiting import eventually
from tests.images import workloads

NETWORKING = "/apis/networking.k8s.io/v1"
DEFAULT = "ingressclass.kubernetes.io/is-default-class"
# Two sites, and a server that grants each upgrade and then echoes.
SITES = r"""
mkdir -p /tmp/a /tmp/b/docs
echo a >/tmp/a/index.html; echo also-a >/tmp/a/docsy; echo b >/tmp/b/docs/index.html
httpd -p 8001 -h /tmp/a; httpd -p 8002 -h /tmp/b
cat >/tmp/echo <<'END'
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'
exec cat
END
exec nc -ll -p 8003 -e sh /tmp/echo
"""


@pytest.fixture(scope="module", autouse=True)
def traefik(lab: Lab) -> None:
    extras.ensure("traefik", [lab.dir.parents[1] / "tools"], {})


@pytest.fixture
def exits() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        yield stack


def ingress(name: str, rules: dict[str, dict[str, int]], service: str = "web", **spec: object) -> Json:
    """`rules` has the Service's port for each host and path."""

    def path(prefix: str, port: int) -> Json:
        return {
            "path": prefix,
            "pathType": "Prefix",
            "backend": {"service": {"name": service, "port": {"number": port}}},
        }

    hosts = [
        {"host": host, "http": {"paths": [path(*each) for each in paths.items()]}} for host, paths in rules.items()
    ]
    head = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": name}}
    return head | {"spec": {"rules": hosts, **spec}}


def start_sites(cluster: Cluster) -> None:
    ports = [{"name": f"p{port}", "port": port} for port in (8001, 8002, 8003)]
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    cluster.apply(
        pod_manifest("web", SITES, restartPolicy="Always"),
        service | {"spec": {"selector": {"app": "web"}, "ports": ports}},
        ingress("sites", {"lab.localhost": {"/": 8001, "/docs": 8002}, "echo.localhost": {"/": 8003}}),
    )


def fetch(lab: Lab, host: str, path: str = "/", port: int = 8080) -> tuple[int, str]:
    """As a browser on the laptop does."""
    with lab.socket(NODE) as plain, contextlib.closing(http.client.HTTPConnection(host, port)) as link:
        try:
            plain.settimeout(60)
            plain.connect(("127.0.0.1", port))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            link.sock = context.wrap_socket(plain, server_hostname=host) if port == 8443 else plain
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode().strip()
        except (OSError, http.client.HTTPException) as error:
            raise AssertionError(error) from error


def info_of(cluster: Cluster) -> ClusterInfo:
    return ClusterInfo.model_validate_json(cluster.lab.outside(cluster.state / "cluster.json").read_bytes())


def traefik_runs(cluster: Cluster) -> bool:
    return cluster.run("pgrep", "--uid", cluster.user, "--exact", "traefik", check=False).returncode == 0


def kubeconfig_on(laptop: Laptop, cluster: Cluster, printed: str) -> str:
    """Copies it with the scp command that hpk has printed."""
    copy = cluster.home / "copied.kubeconfig"
    line = next(line for line in printed.splitlines() if line.startswith("scp "))
    laptop.run(*laptop.words(line)[:-1], copy)
    return f"--kubeconfig={copy}"


def test_ingress_serves_hosts_paths_and_websockets(cluster: Cluster, exits: contextlib.ExitStack) -> None:
    lab, listeners = cluster.lab, ("ss", "--no-header", "--listening", "--tcp", "--udp", "--processes")
    assert not traefik_runs(cluster)
    start_sites(cluster)
    cluster.apply(
        ingress("foreign", {"foreign.localhost": {"/": 8001}}, ingressClassName="nginx"),
        ingress("secure", {"secure.example": {"/": 8001}}, tls=[{"hosts": ["secure.example"]}]),
    )
    laptop, printed = Laptop(cluster, exits), cluster.hpk("expose", "--ingress")
    for expected in ("http://lab.localhost:8080/docs", "https://secure.example:8443", "127.0.0.1 secure.example"):
        assert expected in printed.stderr
    assert "foreign has the class nginx" in printed.stderr
    exits.enter_context(laptop.tunnel(printed.stdout))

    eventually(lambda: fetch(lab, "lab.localhost") == (200, "a"))
    assert fetch(lab, "lab.localhost", "/docs/") == (200, "b")
    assert fetch(lab, "lab.localhost", "/docsy") == (200, "also-a")
    assert fetch(lab, "secure.example", port=8443) == (200, "a")
    assert fetch(lab, "foreign.localhost")[0] == 404
    with lab.socket(NODE) as link, link.makefile("rwb", buffering=0) as stream:
        link.settimeout(60)
        link.connect(("127.0.0.1", 8080))
        stream.write(
            b"GET / HTTP/1.1\r\nHost: echo.localhost:8080\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        )
        assert b" 101 " in list(iter(stream.readline, b"\r\n"))[0]  # noqa: RUF015
        stream.write(b"ping\n")
        assert stream.readline() == b"ping\n"
    statuses = {item["metadata"]["name"]: item["status"]["loadBalancer"] for item in cluster.get("ingress")["items"]}
    assert (statuses["sites"], statuses["foreign"]) == ({"ingress": [{"hostname": "localhost"}]}, {})

    assert traefik_runs(cluster)
    assert "traefik" not in lab.out(*listeners, user="root")
    for name in ("ingress", "ingress-tls", "api"):
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{info_of(cluster).sockets / name}')"
        assert "PermissionError" in lab.run("python", "-c", connect, user="bob", check=False).stderr
    cluster.kubectl("delete", "ingress", "sites", "secure")
    eventually(lambda: not traefik_runs(cluster), what="Traefik to end")


def test_the_users_own_default_class_wins(cluster: Cluster, exits: contextlib.ExitStack) -> None:
    def is_default() -> bool:
        return cluster.api(f"{NETWORKING}/ingressclasses/hpk")["metadata"]["annotations"][DEFAULT] == "true"

    assert is_default()
    own = {"metadata": {"name": "own", "annotations": {DEFAULT: "true"}}, "spec": {"controller": "example.org/own"}}
    cluster.api(f"{NETWORKING}/ingressclasses", "POST", own)
    exits.callback(cluster.api, f"{NETWORKING}/ingressclasses/own", "DELETE")
    eventually(lambda: not is_default())
    cluster.apply(ingress("plain", {"lab.localhost": {"/": 80}}))
    assert cluster.get("ingress", "plain")["spec"]["ingressClassName"] == "own"
    exits.close()
    eventually(is_default)


def test_kubectl_and_helm_work_from_a_laptop(cluster: Cluster, exits: contextlib.ExitStack) -> None:
    laptop, printed = Laptop(cluster, exits), cluster.hpk("expose", "--api", "-n", cluster.namespace)
    config = kubeconfig_on(laptop, cluster, printed.stderr)
    assert cluster.lab.outside(cluster.state / "laptop.kubeconfig").stat().st_mode & 0o777 == 0o600
    exits.enter_context(laptop.tunnel(printed.stdout))
    laptop.run("kubectl", config, "create", "configmap", "from-afar")
    assert cluster.api(f"/api/v1/namespaces/{cluster.namespace}/configmaps/from-afar")
    laptop.run("helm", config, "list")
    cluster.hpk("expose", "--api", "--remove")
    eventually(lambda: laptop.run("kubectl", config, "get", "pods", check=False).returncode, what="the token's end")


def test_an_interactive_pod_waits_and_says_why(cluster: Cluster) -> None:
    script = 'read -r line; echo "$line $$ $(cat /data/file)" | tr -d 0-9; exit 3'
    volume = f"--volume={cluster.put('data/file', 'mounted').parent}:/data"
    command = ("hpk", "interactive", "-n", cluster.namespace, "--flags=--begin=now+1day", volume, BUSYBOX)
    with cluster.spawn(*command, "--", "sh", "-c", script) as process:
        assert any("BeginTime" in line for line in process.stderr)
        (pod,) = cluster.pods()
        cluster.run("scontrol", "update", f"JobId={cluster.job_id(pod['metadata']['name'])}", "StartTime=now")
        assert process.communicate("typed\n", timeout=120)[0] == "typed  mounted\n"
        assert process.returncode == 3
    cluster.wait_gone(pod["metadata"]["name"])


@pytest.mark.slow
def test_an_interactive_pod_has_a_terminal_and_can_be_given_up(cluster: Cluster) -> None:
    command = ("hpk", "interactive", "-n", cluster.namespace)
    ours, theirs = pty.openpty()
    with cluster.spawn(*command, BUSYBOX, stdin=theirs, stdout=theirs) as process, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        seen = b""
        while b"# " not in seen:
            seen += terminal.read(1024)
        terminal.write(b"tty; exit 7\n")
        assert any(b"/dev/pts/" in line for line in terminal)
        assert process.wait(120) == 7
    for number in (signal.SIGINT, signal.SIGHUP):
        with cluster.spawn(*command, "--flags=--begin=now+1day", BUSYBOX) as process:
            assert any("BeginTime" in line for line in process.stderr)
            os.kill(_descendant(process.pid), number)
            assert process.wait(60) == 128 + number
    for seconds in (0, 0.1, 0.2, 0.4, 0.7):  # Some of these end just as kubectl attaches.
        brief = cluster.hpk(*command[1:], BUSYBOX, "sh", "-c", f"echo brief; sleep {seconds}")
        assert brief.stdout == "brief\n" and "error" not in brief.stderr, brief.stderr
    own = cluster.hpk(*command[1:], BUSYBOX, "sh", "-c", "read -r _; echo error: own >&2", stdin="\n")
    assert "error: own\n" in own.stderr
    assert "ImagePullBackOff" in cluster.hpk(*command[1:], "no-such-image", check=False).stderr
    eventually(lambda: not cluster.pods(), what="the pods to go")


def _descendant(pid: int) -> int:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return _descendant(int(children[0])) if children else pid


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["overlay", "host"])
def test_both_outlive_a_restart_and_new_certificates(make: Factory, exits: contextlib.ExitStack, mode: str) -> None:
    cluster = make.cluster({"network.mode": mode})
    start_sites(cluster)
    laptop, api = Laptop(cluster, exits), cluster.hpk("expose", "--api")
    config = kubeconfig_on(laptop, cluster, api.stderr)
    exits.enter_context(laptop.tunnel(api.stdout))
    exits.enter_context(laptop.tunnel(cluster.hpk("expose", "--ingress").stdout))
    eventually(lambda: fetch(cluster.lab, "lab.localhost") == (200, "a"))

    port = info_of(cluster).ports.apiserver
    cluster.down("--keep-running")
    eventually(lambda: not traefik_runs(cluster), what="Traefik to end")
    for name in ("apiserver", "admin", "service"):
        cluster.lab.outside(cluster.state / f"pki/{name}.crt").unlink()
    squatter = (
        f"import socket, time; s = socket.create_server(('127.0.0.1', {port})); print(flush=True); time.sleep(600)"
    )
    exits.enter_context(cluster.spawn("python", "-c", squatter)).stdout.readline()
    cluster.up()
    assert info_of(cluster).ports.apiserver != port
    eventually(lambda: fetch(cluster.lab, "lab.localhost") == (200, "a"))
    assert eventually(lambda: laptop.run("kubectl", config, "exec", "web", "--", "echo", "hi").stdout) == "hi\n"


@pytest.mark.slow
def test_chromium_runs_a_cell_in_jupyterlab(cluster: Cluster, exits: contextlib.ExitStack) -> None:
    workloads.jupyter.load(cluster)
    cluster.kubectl("create", "secret", "generic", "jupyter", "--from-literal=token=sesame")
    cluster.kubectl("apply", "-f", CHECKOUT / "examples/jupyter/jupyter.yaml")
    cluster.kubectl("create", "ingress", "jupyter", "--rule=lab.localhost/*=jupyter:8888")
    laptop, printed = Laptop(cluster, exits), cluster.hpk("expose", "--ingress")
    exits.enter_context(laptop.tunnel(printed.stdout))
    eventually(lambda: fetch(cluster.lab, "lab.localhost", "/api")[0] == 200, timeout=400)
    url = next(word for word in shlex.split(printed.stderr) if word.startswith("http://"))
    profile, quiet = cluster.home / "chromium", dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    flags = ("--headless", "--no-sandbox", "--remote-debugging-port=9222", f"--user-data-dir={profile}")
    exits.enter_context(
        cluster.spawn(
            "chromium",
            *flags,
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-first-run",
            "--disable-gpu",
            "--disable-quic",
            node=NODE,
            **quiet,
        )
    )
    browse = CHECKOUT / "tests/harness/notebook.py"
    answer = laptop.run("python", "-P", browse, 9222, f"{url}/lab?token=sesame", "6 * 7", timeout=500)
    assert answer.stdout.strip() == "42"
    cluster.kubectl("delete", "ingress", "jupyter")
