"""Pods that continue past time limits, and pods that give back an allocation in which nothing runs."""

import time
from typing import Any

import pytest

from hpk.base.records import Json
from hpk.base.times import seconds_of
from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

CONTINUE, ENDS_AT, TIME = (f"slurm-job.hpk.io/{name}" for name in ("continue", "ends-at", "time"))
POOL, FLAGS, MPI_FLAGS = (f"slurm-job.hpk.io/{name}" for name in ("pool", "flags", "mpi-flags"))
SERVER = "trap 'kill $!; exit 0' TERM; echo up | tee /tmp/up; httpd -f -p 8080 -h /tmp & wait"
# One line for each request, with its result. They start ten times a second, without waiting for the last.
CLIENT = (
    "until timeout 5 wget -qO /dev/null http://$0:8080/up 2>/dev/null; do sleep 1; done; "
    "while :; do { wget -qO /dev/null http://$0:8080/up 2>&1 && echo ok || echo failed; } & sleep 0.09; done"
)
# It is done at its third start. The init container's file shows that an emptyDir is filled again in each job.
# A preemption signals every process, so the sleep may end before the shell has had its own signal.
TRAINER = (
    "test -e /scratch/ready; echo start >>/data/log; [ $(grep -c start /data/log) -lt 3 ] || exit 0; "
    "trap 'echo term >>/data/log; exit 0' TERM; echo up; while :; do sleep 3600 & wait; done"
)


def web(name: str, annotations: dict[str, str]) -> list[Json]:
    """Two replicas under a disruption budget, and their Service."""
    pod = pod_manifest(name, SERVER, annotations, restartPolicy="Always", terminationGracePeriodSeconds=5)
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 20}
    pod["spec"]["containers"][0]["readinessProbe"] = probe
    about, labels = {"metadata": {"name": name}}, {"app": name}
    selector, template = {"selector": {"matchLabels": labels}}, {key: pod[key] for key in ("metadata", "spec")}
    return [
        about
        | {"apiVersion": "apps/v1", "kind": "Deployment", "spec": selector | {"replicas": 2, "template": template}},
        about | {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": selector | {"minAvailable": 1}},
        about | {"apiVersion": "v1", "kind": "Service", "spec": {"selector": labels, "ports": [{"port": 8080}]}},
    ]


def client_of(cluster: Cluster, name: str) -> Json:
    address = cluster.get("service", name)["spec"]["clusterIP"]
    return pod_manifest(f"{name}-client", CLIENT.replace("$0", address), {TIME: "60"})


def data_of(cluster: Cluster, name: str) -> str:
    return f"~/{cluster.state.parent.name}/{name}"


def trainer(cluster: Cluster, name: str, policy: str) -> Json:
    cluster.run("sh", "-c", f"mkdir -p {data_of(cluster, name)}")
    data = {"name": "data", "hostPath": {"path": data_of(cluster, name), "type": "Directory"}}
    pod = pod_manifest(name, TRAINER, {CONTINUE: "true"}, restartPolicy=policy, terminationGracePeriodSeconds=60)
    mounts = {"volumeMounts": [{"name": each, "mountPath": f"/{each}"} for each in ("data", "scratch")]}
    hook = {"preStop": {"exec": {"command": ["sh", "-c", "echo hook >>/data/log"]}}}
    pod["spec"]["containers"][0] |= mounts | {"lifecycle": hook}
    pod["spec"]["initContainers"] = [
        {"name": "init", "image": BUSYBOX, "command": ["touch", "/scratch/ready"]} | mounts
    ]
    pod["spec"]["volumes"] = [data, {"name": "scratch", "emptyDir": {}}]
    spec = {"backoffLimit": 0, "template": {key: pod[key] for key in ("metadata", "spec")}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def log_of(cluster: Cluster, name: str) -> list[str]:
    return cluster.run("sh", "-c", f"cat {data_of(cluster, name)}/log").stdout.split()


def main_of(pod: Any) -> Any:
    return pod["status"].get("containerStatuses", [{}])[0]


def replicas(cluster: Cluster, name: str, restarts: int = 0) -> dict[str, tuple[str, str]]:
    """The UID and address of each, once both are ready and have restarted that often."""

    def read() -> dict[str, tuple[str, str]]:
        pods = cluster.pods(f"app={name}")
        assert len(pods) == 2
        assert all(main_of(pod).get("ready") and main_of(pod)["restartCount"] >= restarts for pod in pods)
        return {pod["metadata"]["name"]: (pod["metadata"]["uid"], pod["status"]["podIP"]) for pod in pods}

    return eventually(read, timeout=200 * (restarts + 1), what=f"the replicas of {name}")


def requests_of(cluster: Cluster, name: str) -> int:
    lines = cluster.logs(f"{name}-client").splitlines()
    assert set(lines) == {"ok"}
    return len(lines)


def jobs_named(cluster: Cluster, name: str, states: str = "all") -> list[str]:
    """Only this cluster's, since pods of other tests in the same lab have had the same names."""
    listing = cluster.lab.out("timeout", 60, "squeue", "--me", "-h", "-t", states, "-n", name, "-o", "%i %Z")
    return [line.split()[0] for line in listing.splitlines() if f" {cluster.state}/" in line]


def waiting(cluster: Cluster, name: str, text: str) -> Any:
    def shows(pod: Any) -> bool:
        entries = [*pod["status"].get("initContainerStatuses", ()), main_of(pod)]
        return any(text in each.get("state", {}).get("waiting", {}).get("message", "") for each in entries)

    return cluster.wait_for(name, shows)


def status_column(cluster: Cluster, name: str) -> str:
    return cluster.kubectl("get", "pod", name, "--no-headers").stdout.split()[2]


@pytest.fixture(scope="module")
def own(module_make: Factory) -> Cluster:
    """The replicas start here, so that their first limit comes while the other tests run."""
    cluster = module_make.cluster({"pods.release_after": 8, "cluster.lifetime": "3h"}).in_new_namespace()
    cluster.apply(*web("web", {TIME: "2"}))
    cluster.apply(client_of(cluster, "web"))
    return cluster


def test_a_job_goes_on_after_each_limit_and_counts_no_failure(own: Cluster) -> None:
    policies = {"never": "Never", "on-failure": "OnFailure"}
    own.apply(*(trainer(own, name, policy) for name, policy in policies.items()))
    pods = {name: eventually(lambda name=name: own.pods(f"app={name}"))[0]["metadata"]["name"] for name in policies}
    left = set[str]()
    for _ in range(2):
        for pod in pods.values():
            own.wait_for(pod, lambda found: main_of(found).get("ready") and own.job_id(pod) not in left)  # noqa: B023
            eventually(lambda pod=pod: own.logs(pod) == "up\n")
            left.add(job := own.job_id(pod))
            own.run("timeout", 60, "scancel", "--batch", "--signal=USR2", job)  # as Slurm's warning of the limit
    for name, pod in pods.items():
        own.wait_phase(pod, "Succeeded")
        status = eventually(lambda name=name: (found := own.get("job", name)["status"]).get("succeeded") and found)
        assert not status.get("failed") and len(jobs_named(own, pod)) == 3
        assert log_of(own, name) == ["start", "hook", "term", "start", "hook", "term", "start"]
        assert own.logs(pod, "--previous") == "up\n"


def test_stuck_pods_give_their_jobs_back_and_say_why(own: Cluster) -> None:
    def mounting(name: str, path: str) -> Json:
        pod = pod_manifest(name, "true", volumes=[{"name": "d", "hostPath": {"path": path, "type": "Directory"}}])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "d", "mountPath": "/d"}]
        return pod

    crash = pod_manifest("crash", 'echo "mode $MODE"; [ "$MODE" = good ] && sleep 3600', restartPolicy="Always")
    crash["spec"]["containers"][0]["envFrom"] = [{"configMapRef": {"name": "mode"}}]
    init = {"name": "init", "image": BUSYBOX, "command": ["true"], "securityContext": {"runAsUser": 1}}
    root = pod_manifest("root", "true", securityContext={"runAsNonRoot": True}, initContainers=[init])
    mode = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mode"}}
    later = data_of(own, "later")
    own.apply(mode | {"data": {"MODE": "bad"}}, crash, root, mounting("local", "/mnt/no"), mounting("shared", later))

    waiting(own, "shared", "is not a directory")
    waiting(own, "root", "main: container has runAsNonRoot and image will run as root")
    assert not jobs_named(own, "shared,root")
    own.run("sh", "-c", f"mkdir {later}")

    assert waiting(own, "local", "It is tried again at")["status"]["phase"] == "Pending"
    eventually(lambda: status_column(own, "local") == "FailedMount" and not jobs_named(own, "local", "PD,R"))
    own.kubectl("delete", "pod", "local", "--wait=false")

    before = waiting(own, "crash", "It is tried again at")
    assert (before["status"]["phase"], main_of(before)["state"]["waiting"]["reason"]) == ("Running", "CrashLoopBackOff")
    assert main_of(before)["restartCount"] >= 1 and "mode bad" in eventually(lambda: own.logs("crash", "--previous"))
    own.apply(mode | {"data": {"MODE": "good"}})
    eventually(lambda: own.logs("crash") == "mode good\n")
    after = own.wait_ready("crash")
    assert after["status"]["podIP"] == before["status"]["podIP"]
    assert main_of(after)["restartCount"] > main_of(before)["restartCount"]
    own.wait_phase("shared", "Succeeded")


def test_a_pod_can_read_when_its_job_ends_and_is_warned_if_the_cluster_ends_first(own: Cluster) -> None:
    field = {"fieldRef": {"fieldPath": f"metadata.annotations['{ENDS_AT}']"}}
    script = "until [ -s /about/end ]; do sleep 0.2; done; echo $HPK_JOB_END_TIME $END $(cat /about/end); sleep 3600"
    about = {"name": "a", "downwardAPI": {"items": [{"path": "end"} | field]}}
    pod = pod_manifest("end", script, {TIME: "4h"}, volumes=[about])
    pod["spec"]["containers"][0] |= {
        "env": [{"name": "END", "valueFrom": field}],
        "volumeMounts": [{"name": "a", "mountPath": "/about"}],
    }
    own.apply(pod)
    own.wait_ready("end")
    variable, *annotations = eventually(lambda: own.logs("end")).split()
    slurms = own.run(
        "env", "SLURM_TIME_FORMAT=%s", "timeout", 60, "squeue", "-hj", own.job_id("end"), "-o", "%e"
    ).stdout
    assert [int(variable), *map(seconds_of, annotations)] == pytest.approx([int(slurms)] * 3, abs=60, rel=0)
    [warning] = eventually(lambda: [each for each in own.events("end") if each["reason"] == "ClusterEndsFirst"])
    assert warning["type"] == "Warning" and "asks for 4h" in warning["message"]
    eventually(lambda: "cluster.lifetime ends the cluster at" in own.hpk("status").stdout)


def test_replicas_take_turns_at_a_limit_and_no_request_fails(own: Cluster) -> None:
    pods = replicas(own, "web", restarts=1)
    assert requests_of(own, "web") > 10
    for name in pods:
        assert own.logs(name, "--previous") == "up\n"
        assert own.wait_event(name, "SuccessorQueued") and own.wait_event(name, "Continuing")
    own.kubectl("delete", "deployment/web", "pod/web-client")
    eventually(lambda: not jobs_named(own, ",".join(pods), "PD,R"))


@pytest.mark.slow
@pytest.mark.parametrize("pack", ["off", "auto"])
def test_no_request_fails_across_three_time_limits(make: Factory, pack: str) -> None:
    cluster = make.cluster({"slurm.time": 3, "pools.pack": pack})
    cluster.apply(*web("web", {}))
    pods = replicas(cluster, "web")
    assert all(("." in cluster.job_id(name)) == (pack == "auto") for name in pods)
    cluster.apply(client_of(cluster, "web"))
    eventually(lambda: cluster.logs("web-client"))
    began = time.monotonic()
    assert replicas(cluster, "web", restarts=3) == pods
    print(f"{requests_of(cluster, 'web')} requests in {time.monotonic() - began:.0f} s")


@pytest.mark.slow
def test_a_job_continues_at_real_time_limits_in_a_job_in_a_pool_and_with_ranks(make: Factory) -> None:
    cluster = make.cluster({"slurm.time": 1})
    cluster.hpk("pool", "start", "--name", "short", "--", "--cpus-per-task=2", "--mem=1G", "--time=2")
    ways = {"own": {POOL: "none"}, "pooled": {POOL: "short"}, "ranks": {FLAGS: "--ntasks=1", MPI_FLAGS: "--mpi=none"}}
    for name, annotations in ways.items():
        job = trainer(cluster, name, "Never")
        job["spec"]["template"]["metadata"]["annotations"] |= annotations
        job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 10
        cluster.apply(job)
    for name in ways:
        eventually(lambda name=name: cluster.get("job", name)["status"].get("succeeded"), timeout=400)
        assert len(cluster.pods(f"app={name}")) == 1
        assert log_of(cluster, name) == ["start", "hook", "term", "start", "hook", "term", "start"]


@pytest.mark.slow
def test_a_job_continues_after_preemptions(make: Factory) -> None:
    conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=low Nodes=n1 PriorityTier=0"
    cluster = make.cluster({"slurm.partition": "low"}, lab=make.lab(conf))
    cluster.apply(trainer(cluster, "low", "Never"))
    pod = eventually(lambda: cluster.pods("app=low"))[0]["metadata"]["name"]
    for starts in (1, 2):
        eventually(lambda starts=starts: log_of(cluster, "low").count("start") == starts and cluster.logs(pod))
        cluster.run("timeout", 60, "sbatch", "--nodelist=n1", "--exclusive", "--wrap=true")
    cluster.wait_phase(pod, "Succeeded")
    assert [line for line in log_of(cluster, "low") if line != "hook"] == ["start", "term", "start", "term", "start"]
    assert len(cluster.pods("app=low")) == 1 and cluster.wait_event(pod, "Preempted")
