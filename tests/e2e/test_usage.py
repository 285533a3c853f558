"""What a user sees of waiting, refused and finished pods: kubectl's STATUS column, `hpk status` and `hpk usage`."""

import json

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.lab import ROOT
from tests.harness.waiting import eventually

FLAGS = "slurm-job.hpk.io/flags"
INIT = [{"name": "first", "image": BUSYBOX, "command": ["true"]}]


def column(cluster):
    return {line.split()[0]: line.split()[2] for line in cluster.kubectl("get", "pods").stdout.splitlines()[1:]}


def test_kubectl_and_status_say_why_a_pod_does_not_run(cluster):
    cluster.apply(
        pod_manifest("later", annotations={FLAGS: "--begin=now+2hours"}, initContainers=INIT),
        pod_manifest("refused", annotations={FLAGS: "--partition=none"}, initContainers=INIT),
        pod_manifest("invalid", annotations={FLAGS: "--ntasks=many"}, restartPolicy="Always"),
        pod_manifest("cancelled", "trap 'exit 0' TERM; sleep 3600 & wait"),
    )
    cluster.wait_phase("cancelled", "Running")
    cluster.run("timeout", 60, "scancel", cluster.job_id("cancelled"))
    expected = {"later": "Queued", "refused": "SlurmRefused", "invalid": "InvalidFlags", "cancelled": "Cancelled"}
    eventually(lambda: column(cluster) == expected, what=f"the STATUS column to read {expected}")
    cluster.wait_for("later", lambda pod: "expects it to start at" in pod["status"]["message"])
    assert "expects it to start at" in cluster.kubectl("describe", "pod", "later").stdout
    shown = cluster.hpk("status").stdout
    assert "expects it to start at" in shown
    assert f"{cluster.namespace}/invalid cannot start: InvalidFlags" in shown.partition("Cluster:")[0]


def test_usage_counts_deleted_and_running_pods(cluster):
    work = pod_manifest("work", "timeout 2 sh -c 'while :; do :; done' || true")
    work["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "2", "nvidia.com/gpu": "1"}}
    cluster.apply(work, pod_manifest("stays"))
    job = cluster.job_id("work")
    cluster.wait_phase("work", "Succeeded")
    cluster.kubectl("delete", "pod", "work")

    def listed():
        report = json.loads(cluster.hpk("usage", "--json", "--since=1h").stdout)
        pods = {pod["name"]: pod for pod in report["pods"] if pod["namespace"] == cluster.namespace}
        assert {name: pod["result"] for name, pod in pods.items()} == {"work": "Succeeded", "stays": "Running"}
        return pods["work"]

    pod = eventually(listed)
    assert (pod["jobs"], pod["cpus"], pod["gpus"], pod["workload"]) == ([job], 2, 1, "Pod/work")
    assert pod["run_seconds"] >= 1 and pod["cpu_used"] > 0 and pod["peak_memory"] > 0
    assert pod["core_hours"] == pytest.approx(2 * pod["gpu_hours"], abs=1e-5) != 0
    assert "Pod/work" in cluster.hpk("usage", "--plot", cluster.home / "pods.svg").stdout
    assert f"{cluster.namespace}/work" in cluster.lab.outside(cluster.home / "pods.svg").read_text()


@pytest.mark.slow
def test_pods_that_cannot_run_hold_nothing_and_say_why(make):
    cluster = make.cluster({"pods.release_after": "15s"}, lab=make.lab())
    cluster.apply((ROOT / "tests/e2e/stuck-pods.yaml").read_text())

    def let_go():
        assert {name for _, name in cluster.lab.jobs(columns="%i %j")} <= {"queued", "toobig"}
        shown = {name.partition("-")[0]: reason for name, reason in column(cluster).items() if name != "queued"}
        assert shown == {
            "crash": "CrashLoopBackOff",
            "nodir": "FailedMount",
            "nonroot": "CreateContainerConfigError",
            "nosecret": "CreateContainerConfigError",
            "toobig": "SlurmRefused",
        }
        return True

    eventually(let_go)
