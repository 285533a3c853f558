"""One cluster, with one long-running pod, goes through each fault of the control plane in turn."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from cryptography import x509

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

# What a user's shell, or an outer job, may have set.
NOISE = {
    "SBATCH_ARRAY_INX": "1-9",
    "SBATCH_MEM_PER_NODE": "999G",
    "SLURM_JOB_ID": "4000000",
    "SLURM_NTASKS": "7",
    "APPTAINER_BIND": "/nowhere",
    "ETCD_DATA_DIR": "/nowhere",
    "HTTPS_PROXY": "http://127.0.0.1:9",
}
SERVICE = {"metadata": {"name": "web"}, "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "targetPort": 8080}]}}


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Iterator[Cluster]:
    lab = module_make.lab("SchedulerParameters=batch_sched_delay=0,sched_interval=2", logins=2)
    cluster = module_make.cluster(lab=lab, start=False)
    cluster.up({"network.services": "headless", "volumes.folder": "~/project volumes"}, env=NOISE)
    template = pod_manifest("steady", restartPolicy="Always")
    template["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1"}}  # so that it has a job of its own
    spec = {
        "selector": {"matchLabels": {"app": "steady"}},
        "template": {key: template[key] for key in ("metadata", "spec")},
    }
    cluster.api("/apis/apps/v1/namespaces/default/deployments", "POST", {"metadata": {"name": "steady"}, "spec": spec})
    cluster.wait_ready(eventually(cluster.pods)[0]["metadata"]["name"])
    yield cluster


@pytest.fixture
def undisturbed(site: Cluster) -> Iterator[Cluster]:
    """After the test the pod must be the same, in the same job, never restarted, and within reach."""
    (before,) = site.pods()
    name = before["metadata"]["name"]
    job = site.job_id(name)
    yield site
    eventually(lambda: site.exec(name, "echo here") == "here", what="exec")
    (after,) = site.pods()
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert after["status"]["containerStatuses"][0]["restartCount"] == 0
    assert [row[0] for row in site.lab.jobs() if not row[1].startswith("hpk-control")] == [job]


def pids(cluster: Cluster) -> dict[str, Any]:
    return {name: entry["pid"] for name, entry in cluster.status()["components"].items()}


def processes(cluster: Cluster, node: str, pattern: str = "") -> list[str]:
    listing = cluster.lab.run("ps", "-ww", "-u", "alice", "-o", "args=", node=node, user="root", check=False).stdout
    return [line for line in listing.splitlines() if pattern in line]


def certificate_end(cluster: Cluster, name: str) -> float:
    pem = cluster.lab.outside(cluster.state / f"pki/{name}.crt").read_bytes()
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()


def test_the_callers_variables_do_not_size_or_bind_pods(site: Cluster) -> None:
    assert site.lab.jobs(columns="%P %C %T") == [["main", "1", "RUNNING"]]
    (pod,) = eventually(lambda: (pods := site.status()["pods"])[0]["state"] == "RUNNING" and pods)  # after a poll
    assert (pod["job"], pod["node"]) == (site.job_id(pod["name"]), site.lab.jobs()[0][3])


def test_the_webhook_makes_services_headless_and_fails_closed(site: Cluster) -> None:
    manifest = json.dumps({"apiVersion": "v1", "kind": "Service", **SERVICE})
    for warning in ("targetPort 8080", "no LoadBalancer Services"):  # on creating it, and on applying it again
        assert warning in site.kubectl("apply", "-f-", stdin=manifest).stderr
        spec = site.api("/api/v1/namespaces/default/services/web")["spec"]
        assert (spec["type"], spec["clusterIP"]) == ("ClusterIP", "None")

    running = pids(site)
    site.run("kill", "-STOP", running["supervisor"])  # so that it cannot bring the webhook back yet
    try:
        site.run("kill", "-KILL", running["controllers"])
        with pytest.raises(AssertionError, match="failed calling webhook"):
            site.api("/api/v1/namespaces/default/services", "POST", SERVICE | {"metadata": {"name": "other"}})
    finally:
        site.run("kill", "-CONT", running["supervisor"])


def test_killed_components_come_back(undisturbed: Cluster) -> None:
    site = undisturbed
    for names in (["etcd"], ["apiserver", "controller-manager", "coredns", "controllers", "kubelet"]):
        before = eventually(lambda: (found := pids(site)) and all(found.values()) and found)
        site.run("kill", "-KILL", *(before[name] for name in names))
        eventually(lambda: all(pid not in (None, before[name]) for name, pid in pids(site).items() if name in names))  # noqa: B023
    eventually(
        lambda: site.api(
            "/api/v1/namespaces/default/services?dryRun=All", "POST", SERVICE | {"metadata": {"name": "x"}}
        )
    )


def test_a_killed_supervisor_takes_its_components_along_and_certificates_are_renewed(undisturbed: Cluster) -> None:
    site = undisturbed
    site.run("kill", "-KILL", pids(site)["supervisor"])
    eventually(lambda: not processes(site, "login"))
    assert "crashed or was killed" in site.hpk("status", check=False).stdout

    # With ten years wanted, the one year that is left counts as near the end.
    before = certificate_end(site, "apiserver")
    assert "Adopting the jobs of 1 pod" in site.up({"cluster.certificate_lifetime": "3650d"}).stdout
    assert certificate_end(site, "apiserver") > before + 3000 * 86400


def test_commands_work_from_another_login_node(undisturbed: Cluster) -> None:
    site = undisturbed
    assert "running on login." in site.hpk("up", node="login2").stdout
    assert "running on login\n" in site.hpk("status", node="login2").stdout
    assert "steady" in site.kubectl("get", "pods", node="login2").stdout
    assert not processes(site, "login2")


def test_after_a_crash_one_of_two_rivals_takes_over(undisturbed: Cluster) -> None:
    site = undisturbed
    site.lab.crash("login")
    site.lab.boot("login")
    with ThreadPoolExecutor() as threads:
        outputs = list(threads.map(lambda node: site.hpk("up", node=node).stdout, ("login", "login2")))
    winner = site.status()["host"]
    assert all(f" on {winner}." in output for output in outputs)
    assert [node for node in ("login", "login2") if processes(site, node, "/etcd ")] == [winner]


def test_the_control_plane_moves_into_a_job_and_hands_over(undisturbed: Cluster) -> None:
    site = undisturbed
    host = site.status()["host"]
    site.down("--keep-running", node="login" if host == "login2" else "login2")
    eventually(lambda: not processes(site, host))

    site.hpk("up", "--as-job", "--time=2", "--mem", "2G")
    first = site.status()["job"]
    assert first in [row[0] for row in site.lab.jobs()]
    eventually(lambda: site.status()["job"] not in ("", first), timeout=200, what="the hand-over")
    eventually(lambda: "steady" in site.kubectl("get", "pods").stdout)
    eventually(lambda: f"JobId={first} " in site.lab.log("jobs.txt"))
    assert "JobState=COMPLETED" in next(
        line for line in site.lab.log("jobs.txt").splitlines() if f"JobId={first} " in line
    )
    assert not processes(site, "login")


def test_down_ends_all_jobs_and_up_says_what_it_resubmits(site: Cluster) -> None:
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}
    path = "/api/v1/namespaces/default/persistentvolumeclaims"
    eventually(lambda: site.api(path, "POST", {"metadata": {"generateName": "data-"}, "spec": claim}))
    volumes = site.lab.outside("/home/alice/project volumes")
    eventually(lambda: list(volumes.glob("pvc-*")))
    site.down()
    eventually(lambda: not site.lab.jobs())
    assert site.status()["core_hours"]["used"] > 0
    assert "Deployment default/steady: 1 pod" in site.hpk("up").stdout
    eventually(lambda: [row for row in site.lab.jobs() if row[2] == "RUNNING"])


def test_the_lifetime_ends_a_forgotten_cluster_and_delete_asks(site: Cluster) -> None:
    site.up({"cluster.lifetime": "2s"})
    eventually(lambda: "cluster.lifetime" in site.status()["stopped_because"])
    eventually(lambda: not site.lab.jobs() and not processes(site, "login"))

    volumes = site.lab.outside("/home/alice/project volumes")
    assert site.hpk("delete", stdin="n\n", check=False).returncode
    assert list(volumes.iterdir())
    site.hpk("delete", stdin="y\n")
    assert not list(volumes.iterdir())
    assert not site.lab.outside(site.state).exists()


@pytest.mark.slow
def test_a_running_cluster_outlives_its_certificates(make: Factory) -> None:
    cluster = make.cluster({"cluster.certificate_lifetime": "3m"})
    cluster.apply(pod_manifest("steady"))
    cluster.wait_ready("steady")
    first_end = max(certificate_end(cluster, name) for name in ("apiserver", "link-agent"))
    eventually(lambda: time.time() > first_end, timeout=200)
    cluster.run("kill", "-KILL", eventually(lambda: pids(cluster)["kubelet"]))  # the agent must dial anew
    eventually(lambda: "10.96.0.1" in cluster.exec("steady", "nslookup -type=a kubernetes.default.svc.cluster.local"))
    assert cluster.pod("steady")["status"]["containerStatuses"][0]["restartCount"] == 0
