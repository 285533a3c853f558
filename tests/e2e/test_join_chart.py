"""The Helm chart, from install to uninstall, with a real sshd between two control planes. The tests run in order."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.home import HOME_NODE, Home, offloaded
from tests.harness.lab import ROOT
from tests.harness.parity import each_case, running_cases
from tests.harness.waiting import eventually

NODE = "site"
# docs/join.md gives the reasons.
LEFT_OUT = ("volumes/persistent-claim", "volumes/statefulset-claims")
QUICK = (
    "core/exit-zero",
    "core/env-key-refs",
    "core/logs-follow",
    "core/delete-sends-sigterm",
    "volumes/live-update",
    "volumes/projected",
    "streams/attach",
    "streams/exec-large-binary",
    "streams/port-forward",
)
SERVE = "hostname >/tmp/index.html; echo serving; exec httpd -f -p 8080 -h /tmp"


@pytest.fixture(scope="module")
def home(module_make: Factory) -> Home:
    home = Home(module_make)
    module_make.clusters.append(home.site(NODE))
    home.install(NODE)
    home.wait_joined(NODE)
    return home


@pytest.fixture(scope="module")
def pods(home: Home, module_make: Factory) -> Cluster:
    """A server on each side, each behind a Service of its name, and a client at the site."""
    cluster, there = home.cluster, offloaded(NODE)
    cluster.apply(
        pod_manifest("near", SERVE),
        pod_manifest("far", SERVE, **there),
        pod_manifest("client", "echo started; exec sleep 3600", **there),
    )
    for name in ("near", "far"):
        cluster.kubectl("create", "service", "clusterip", name, "--tcp=80:8080")
    for name in ("near", "far", "client"):
        cluster.wait_ready(name)
    return cluster


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, home: Home) -> Iterator[Callable[[str], None]]:
    home.offload_namespaces("parity-", NODE)
    with running_cases(request, home.cluster) as check:
        yield check


def fetch(cluster: Cluster, name: str) -> str:
    return eventually(lambda: cluster.exec("client", f"timeout 10 wget -qO- http://{name}"), what=name)


def job_of(cluster: Cluster, pod: str) -> list[str]:
    """Its id and state."""
    (job,) = [[number, state] for number, name, state in cluster.lab.jobs(columns="%i %j %T") if pod in name]
    return job


def test_the_home_cluster_reaches_only_sshd(home: Home) -> None:
    for port, refused in {22: False, 5000: True, 6817: True}.items():
        attempt = home.lab.run("bash", "-c", f": </dev/tcp/login/{port}", node=HOME_NODE, check=False)
        assert bool(attempt.returncode) == refused


def test_the_node_takes_only_pods_that_ask_for_it(home: Home, pods: Cluster) -> None:
    node = home.wait_joined(NODE)
    assert node["metadata"]["labels"]["type"] == "virtual-kubelet"
    assert {"key": "virtual-kubelet.io/provider", "value": "hpk", "effect": "NoSchedule"} in node["spec"]["taints"]
    pods.apply(pod_manifest("unwilling", **offloaded(NODE) | {"tolerations": []}))
    pods.wait_for("unwilling", lambda pod: "untolerated taint" in pod["status"]["conditions"][0]["message"])


def test_a_pod_is_a_slurm_job_with_logs_and_exec(pods: Cluster) -> None:
    assert job_of(pods, "client") == [pods.job_id("client"), "RUNNING"]
    eventually(lambda: pods.logs("client") == "started\n")
    assert pods.exec("client", "echo $((6 * 7))") == "42"


def test_pods_reach_services_on_both_sides_and_the_api(pods: Cluster) -> None:
    assert fetch(pods, "near") == "near"
    assert fetch(pods, "far.default.svc.cluster.local") == "far"
    assert fetch(pods, f"{pods.pod('far')['status']['podIP']}:8080") == "far"
    token = "$(cat /var/run/secrets/kubernetes.io/serviceaccount/token)"
    ask = f'timeout 20 wget -qO- --header "Authorization: Bearer {token}" https://kubernetes.default.svc/api'
    assert "APIVersions" in pods.exec("client", ask)


def test_events_say_what_does_not_cross(pods: Cluster) -> None:
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    pod = pod_manifest("claimant", nodeName=NODE, volumes=[claim])
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    pods.apply(pod, pod_manifest("mortal", "true", nodeName=NODE))
    for name, text in {"claimant": "do not reach the Slurm site", "mortal": "a long break"}.items():
        pods.wait_event(name, words=text)


def test_the_site_has_no_more_rights_than_it_needs(pods: Cluster) -> None:
    account = f"--as=system:serviceaccount:default:hpk-{NODE}"
    for action in ("update services", "create pods", "patch nodes/hpk-kubelet", f"delete nodes/{NODE}"):
        assert pods.kubectl("auth", "can-i", account, *action.split(), check=False).stdout.strip() == "no"


def test_other_users_of_the_login_node_get_nothing(home: Home, pods: Cluster) -> None:
    ask = """
import http.client, ssl, sys
for port in sys.argv[1:]:
    link = http.client.HTTPSConnection("127.0.0.1", int(port), timeout=30, context=ssl._create_unverified_context())
    try:
        link.request("GET", "/pods")
        print(link.getresponse().status)
    except (OSError, http.client.HTTPException):
        print("closed")
"""
    ports = home.ports(NODE)
    arguments = ports["apiserver"], ports["webhook"], ports["kubelet"]
    assert home.lab.out("python", "-c", ask, *arguments, user="bob").split() == ["closed", "closed", "401"]


@each_case("core/", "volumes/", "streams/", quick=QUICK, without=LEFT_OUT)
def test_parity(parity: Callable[[str], None], case: str) -> None:
    parity(case)


def test_pods_outlive_a_cut_connection_and_a_new_tunnel_pod(home: Home, pods: Cluster) -> None:
    job = job_of(pods, "client")
    home.cut()
    eventually(lambda: pods.logs(f"deployment/hpk-{NODE}").count("connected to") == 2, what="a second session")
    assert eventually(lambda: pods.exec("client", "echo back")) == "back"
    pods.kubectl("delete", "pod", "-l", "app.kubernetes.io/component=tunnel")
    home.wait_joined(NODE)
    assert eventually(lambda: pods.exec("client", "echo again")) == "again"
    assert pods.logs("client") == "started\n"
    assert fetch(pods, "near") == "near"
    assert job_of(pods, "client") == job
    assert pods.wait_ready("client")["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.slow
def test_a_long_break_evicts_only_pods_that_do_not_tolerate_it(home: Home, pods: Cluster) -> None:
    impatient = offloaded(NODE)
    impatient["tolerations"][1] |= {"effect": "NoExecute", "tolerationSeconds": 1}
    pods.apply(pod_manifest("impatient", **impatient))
    pods.wait_ready("impatient")
    job = job_of(pods, "client")
    with home.unplugged():
        pods.wait_for("impatient", lambda pod: pod["metadata"]["deletionTimestamp"], 240)
    home.wait_joined(NODE)
    pods.wait_gone("impatient", 240)
    pods.wait_ready("client", 240)
    assert job_of(pods, "client") == job
    assert fetch(pods, "far") == "far"


def test_a_daemon_set_that_tolerates_everything_gets_no_job(pods: Cluster) -> None:
    template = pod_manifest("daemon", **offloaded(NODE) | {"tolerations": [{"operator": "Exists"}]})
    template = {"metadata": {"labels": {"app": "daemon"}}, "spec": template["spec"] | {"restartPolicy": "Always"}}
    spec = {"selector": {"matchLabels": {"app": "daemon"}}, "template": template}
    pods.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"}, "spec": spec})
    name = eventually(lambda: pods.pods("app=daemon")[0]["metadata"]["name"])
    pods.wait_event(name, words="a DaemonSet runs at the Slurm site only")
    assert not [job for job in pods.lab.jobs() if "daemon" in job[1]]
    pods.kubectl("delete", "daemonset", "daemon")


def test_a_second_site_joins_through_a_jump_host(home: Home, pods: Cluster) -> None:
    home.install("other", host="localhost", jump=home.jump_host(), namespaces=["default"], homeServices=False)
    home.wait_joined("other")
    example = (ROOT / "examples/offloaded-pod.yaml").read_text()
    pods.apply(example.replace("type: virtual-kubelet", "kubernetes.io/hostname: other"))
    assert pods.wait_ready("offloaded")["spec"]["nodeName"] == "other"
    eventually(lambda: pods.logs("offloaded") == "Hello from the site\n")
    assert pods.exec("offloaded", "timeout 10 wget -qO- http://near || echo refused") == "refused"
    account = "--as=system:serviceaccount:default:hpk-other"
    assert pods.kubectl("auth", "can-i", account, "get", "secrets", "-n", "kube-system", check=False).returncode


def test_uninstalling_ends_the_jobs_and_removes_the_node(home: Home, pods: Cluster) -> None:
    job, _ = job_of(pods, "client")
    home.helm("uninstall", NODE)
    assert pods.api(f"/api/v1/nodes/{NODE}") is None
    assert [name for number, name in home.lab.jobs(columns="%i %j") if number == job or "far" in name] == []
    assert not home.lab.outside(home.site(NODE).home).exists()
